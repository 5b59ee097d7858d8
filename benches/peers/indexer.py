"""The lightning indexer's formula in PyTorch, a few queries at a time."""

from functools import partial

import torch

from benches.harness.workload import Array, Inputs, Workload
from benches.peers.base import Peer, to_numpy, to_torch

_BLOCK = 8


def reference(work: Workload, inputs: Inputs) -> list[Array]:
    return to_numpy(_select(work, inputs))


def peers(work: Workload, inputs: Inputs) -> dict[str, Peer]:
    return {"PyTorch": Peer(partial(_select, work, inputs))}


def _select(work: Workload, inputs: Inputs) -> torch.Tensor:
    # Half-precision scores would tie, and select other keys.
    dtype = getattr(torch, work.sum_dtype)
    q, k, weights = (to_torch(inputs[name]).to(dtype) for name in ("q", "k", "weights"))
    q, weights = (
        torch.unflatten(x, 1, (work.kv_heads, -1)).transpose(2, 3).contiguous()
        for x in (q, weights)
    )
    winners = []
    for first in range(0, work.q_len, _BLOCK):
        block, gains = (x[:, :, first : first + _BLOCK] for x in (q, weights))
        products = (block.flatten(2, 3) @ k.mT).relu_().view(*gains.shape, -1)
        scores = (gains[..., None, :] @ products)[..., 0, :]
        winners.append(scores.topk(work.top_k).indices)
    return torch.cat(winners, 2)
