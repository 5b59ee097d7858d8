"""Causal documents of uneven lengths, packed into one row."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Attend, Step
from benches.harness.workload import Workload
from benches.peers import flex

_DOCUMENTS = 8


def _build(work: Workload, backend: str) -> Sides:
    rng, step = np.random.default_rng(0), Step.of(work)
    cuts = rng.choice(np.arange(1, work.q_len), _DOCUMENTS - 1, replace=False)
    bounds = np.array([0, *sorted(cuts), work.q_len])
    starts, stops = pk.packed_key_range(bounds, causal=True)

    def one_by_one(*qkv: torch.Tensor) -> torch.Tensor:
        documents = ([x[:, :, a:b] for x in qkv] for a, b in pairwise(bounds))
        attend: Attend = partial(scaled_dot_product_attention, is_causal=True)
        return torch.cat([attend(*document) for document in documents], 2)

    ours = partial(pk.attention, key_range=(starts[None], stops[None]), backend=backend)
    return Sides(
        Side.of(partial(step.run, ours)),
        {
            flex.NAME: Side.of(flex.attention(step.arrays, (starts, stops))),
            "SDPA on each document": Side.of(partial(step.run, one_by_one)),
        },
        partial(step.exact, one_by_one),
    )


DUELS = [
    Duel("causal documents", Workload("attention", 1, 8, 8, 4096, 4096, 64), _build)
]
