"""Each block of queries sees a random eighth of the blocks of keys, or all of them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Step, formula
from benches.harness.workload import Workload

_ONE_IN = 8


def _build(work: Workload, backend: str) -> Sides:
    step, generator = Step.of(work), torch.Generator().manual_seed(0)
    size = work.block_size
    blocks = work.batch, work.kv_heads, work.q_len // size, work.kv_len // size
    order = torch.rand(blocks, generator=generator).argsort()
    indices = order[..., : blocks[3] // _ONE_IN].contiguous()
    hidden = torch.full(blocks, -torch.inf).scatter(3, indices, 0.0)
    own_block = torch.arange(work.q_len) // size

    def masked(rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        added = hidden[:, :, own_block[rows]].repeat_interleave(size, 3)
        return formula(q, k, v, added)

    ours = partial(pk.sparse_attention, block_size=(size, size), backend=backend)
    dense = Side.of(
        partial(step.run, partial(pk.attention, backend=backend)),
        partial(step.exact_in_chunks, lambda _, *arrays: formula(*arrays)),
    )
    return Sides(
        Side.of(partial(step.run, partial(ours, indices=indices))),
        {"our dense call": dense},
        partial(step.exact_in_chunks, masked),
    )


_FORWARD = Workload("sparse_attention", 1, 4, 4, 4096, 4096, 128, block_size=64)
_TRAIN = replace(_FORWARD, operation="sparse_attention_backward")

DUELS = [
    Duel("an eighth of the blocks", _FORWARD, _build, 6),
    Duel("an eighth of the blocks, train", _TRAIN, _build),
]
