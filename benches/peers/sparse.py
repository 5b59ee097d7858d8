"""Sparse attention in PyTorch: gather each query's keys, then the fused kernel."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benches.harness.workload import Array, Inputs, Workload
from benches.peers.base import Peer, to_numpy, to_torch

_BLOCK = 8  # queries whose keys are gathered at once, so that they stay in the cache


def reference(work: Workload, inputs: Inputs) -> list[Array]:
    wide = {name: inputs[name].astype(work.sum_dtype) for name in "qkv"}
    return to_numpy(_attend(work, inputs | wide))


def peers(work: Workload, inputs: Inputs) -> dict[str, Peer]:
    return {"PyTorch": Peer(partial(_attend, work, inputs))}


def _attend(work: Workload, inputs: Inputs) -> torch.Tensor:
    q, k, v, indices = (to_torch(inputs[name]) for name in ("q", "k", "v", "indices"))
    out = torch.empty_like(q)
    for row in range(work.batch):
        for head in range(work.kv_heads):
            group = slice(head * work.group, (head + 1) * work.group)
            for first in range(0, work.q_len, _BLOCK):
                queries = slice(first, first + _BLOCK)
                picks = indices[row, head, queries].flatten()
                keys, values = (
                    x[row, head]
                    .index_select(0, picks)
                    .view(-1, 1, work.top_k, work.dim)
                    for x in (k, v)
                )
                rows = q[row, group, queries].transpose(0, 1)[:, None]
                result = scaled_dot_product_attention(rows, keys, values)
                out[row, group, queries] = result[:, 0].transpose(0, 1)
    return out
