"""What ALiBi adds to a causal call, with its paper's slopes."""

from functools import partial

import torch

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Step, formula
from benches.harness.workload import Array, Workload


def _build(work: Workload, backend: str) -> Sides:
    step, attend = Step.of(work), partial(pk.attention, causal=True, backend=backend)
    slopes = 2 ** (-8 * torch.arange(1, work.q_heads + 1) / work.q_heads)

    def reference(slopes: torch.Tensor) -> list[Array]:
        keys = torch.arange(work.kv_len)
        behind = keys[-work.q_len :, None] - keys
        added = -slopes.double()[:, None, None] * behind
        added.masked_fill_(behind < 0, -torch.inf)
        return step.exact(partial(formula, added=added))

    plain = Side.of(partial(step.run, attend), partial(reference, 0 * slopes))
    return Sides(
        Side.of(partial(step.run, partial(attend, alibi_slopes=slopes))),
        {"our call without ALiBi": plain},
        partial(reference, slopes),
    )


_CAUSAL = Workload("attention", 1, 8, 8, 2048, 2048, 64, causal=True)

DUELS = [Duel("causal ALiBi", _CAUSAL, _build, 0.9)]
