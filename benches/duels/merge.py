"""Join attention over a shared prefix with attention over each request's own keys."""

from functools import partial

import numpy as np
import torch

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.harness.workload import Array, Workload
from benches.peers.base import to_torch


def _in_numpy(outs: list[Array], lses: list[Array]) -> list[Array]:
    lse = np.logaddexp(*lses)
    out = outs[0] - outs[1]
    out *= np.exp(lses[0] - lse)[..., None]
    out += outs[1]
    return [out, lse]


def _in_pytorch(
    outs: list[torch.Tensor], lses: list[torch.Tensor]
) -> list[torch.Tensor]:
    share = torch.sigmoid(lses[1] - lses[0])[..., None]
    return [torch.lerp(outs[0], outs[1], share), torch.logaddexp(lses[0], lses[1])]


def _build(work: Workload, _: str) -> Sides:
    """The yardsticks are the shortest for two parts, neither of which may be empty."""
    rng, rows = np.random.default_rng(0), (work.batch, work.q_heads, work.q_len)
    outs = [*rng.standard_normal((2, *rows, work.dim), np.float32)]
    lses = [*rng.standard_normal((2, *rows), np.float32) + 5]
    tensors = [[*map(to_torch, parts)] for parts in (outs, lses)]

    def reference() -> list[Array]:
        sums = np.exp(np.array(lses, np.float64))
        return [
            (sums[..., None] * outs).sum(0) / sums.sum(0)[..., None],
            np.log(sum(sums)),
        ]

    return Sides(
        Side.of(partial(pk.merge_attention, outs, lses)),
        {
            "array code in NumPy": Side.of(partial(_in_numpy, outs, lses)),
            "array code in PyTorch": Side.of(partial(_in_pytorch, *tensors)),
        },
        reference,
    )


DUELS = [
    Duel("merge, steps", Workload("merge_attention", 16, 32, 32, 1, 1, 128), _build),
    Duel("merge, prompt", Workload("merge_attention", 1, 32, 32, 1024, 1, 128), _build),
]
