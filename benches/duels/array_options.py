"""Steps of batched decoding, in which an option is an array with a value per row."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.harness.workload import Array, Workload
from benches.peers import attention, rope
from benches.peers.base import to_numpy, to_torch

_TABLE_ROWS, _POSITION = 2048, 127


def _offsets(work: Workload, backend: str) -> Sides:
    inputs, offset = work.make_inputs(), work.kv_len - work.q_len
    q, k, v = (inputs[name] for name in "qkv")
    call = partial(pk.attention, q, k, v, causal=True, backend=backend)
    return Sides(
        Side.of(partial(call, q_offset=np.full(work.batch, offset))),
        {"the same with an int": Side.of(partial(call, q_offset=offset))},
        partial(attention.reference, work, inputs),
    )


def _positions(work: Workload, backend: str) -> Sides:
    x, rows = work.make_inputs()["q"], _POSITION + np.arange(work.q_len)
    cos, sin = pk.rope_tables(_TABLE_ROWS, work.dim)
    call = partial(pk.rope, x, cos, sin, backend=backend)
    return Sides(
        Side.of(partial(call, positions=np.tile(rows, (work.batch, 1)))),
        {"the same with an int offset": Side.of(partial(call, offset=_POSITION))},
        partial(rope.reference, work, {"q": x, "cos": cos[rows], "sin": sin[rows]}),
    )


def _padding_mask(work: Workload, backend: str) -> Sides:
    inputs = work.make_inputs()
    q, k, v = (to_torch(inputs[name]) for name in "qkv")
    padding = torch.arange(work.batch) * work.kv_len // (4 * work.batch)
    mask = torch.arange(work.kv_len) >= padding.view(-1, 1, 1, 1)
    folded = q.view(work.batch, work.kv_heads, -1, work.dim)

    def sdpa(mask: torch.Tensor) -> Side:
        call = partial(scaled_dot_product_attention, folded, k, v, mask)
        return Side.of(call)._replace(results=lambda: to_numpy(call().view(q.shape)))

    def reference() -> list[Array]:
        scores = folded.double() @ k.double().mT * work.dim**-0.5
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
        return to_numpy((weights @ v.double()).view(q.shape))

    # SDPA turns a boolean mask into floats at every call; a model can do that once.
    bias = torch.where(mask, 0.0, -torch.inf)
    return Sides(
        Side.of(partial(pk.attention, q, k, v, mask=mask, backend=backend)),
        {"SDPA, heads folded": sdpa(mask), "SDPA, folded, float mask": sdpa(bias)},
        reference,
    )


_STEP = Workload("attention", 2, 9, 3, 1, 128, 64)

DUELS = [
    Duel("q_offset as an array", _STEP, _offsets, 0.7),
    Duel("RoPE with positions", Workload("rope", 2, 9, 9, 1, 1, 64), _positions, 0.5),
    Duel("boolean padding mask, on tensors", _STEP, _padding_mask, 1),
]
