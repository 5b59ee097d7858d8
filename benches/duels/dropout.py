"""A training step with dropout. Each side is checked with the weights that it drops."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Step, formula
from benches.harness.workload import Array, Workload
from benches.peers.base import to_numpy

_RATE, _SEED = 0.1, 0


def _our_pattern(work: Workload) -> torch.Tensor:
    """Only the pattern is portakern's: array code makes it, and tests pin it."""
    q = torch.zeros(work.batch, work.q_heads, work.q_len, 1)
    k = torch.zeros(work.batch, work.q_heads, work.kv_len, 1)
    weights: torch.Tensor = pk.attention_weights(q, k, dropout=_RATE, seed=_SEED)
    return weights > 0


def _sdpa_pattern(work: Workload) -> torch.Tensor:
    ones = torch.ones(work.batch, work.q_heads, work.q_len, work.kv_len)
    torch.manual_seed(_SEED)
    return torch.dropout(ones, _RATE, train=True) > 0


def _build(work: Workload, backend: str, beside_sdpa: bool) -> Sides:
    step, attend = Step.of(work), partial(pk.attention, backend=backend)
    sdpa = partial(step.run, partial(scaled_dot_product_attention, dropout_p=_RATE))

    def seeded_sdpa() -> list[Array]:
        torch.manual_seed(_SEED)
        return to_numpy(sdpa())

    def reference(pattern: Callable[[Workload], torch.Tensor]) -> list[Array]:
        factors = pattern(work).double() / (1 - _RATE)
        return step.exact(partial(formula, factors=factors))

    if beside_sdpa:
        side = Side.of(sdpa, partial(reference, _sdpa_pattern))
        other = {"SDPA": side._replace(results=seeded_sdpa)}
    else:
        side = Side.of(partial(step.run, attend), partial(step.exact, formula))
        other = {"our call without dropout": side}
    ours = partial(step.run, partial(attend, dropout=_RATE, seed=_SEED))
    return Sides(Side.of(ours), other, partial(reference, _our_pattern))


_BERT = Workload("attention_backward", 4, 12, 12, 512, 512, 64)

DUELS = [
    Duel("dropout 0.1, train", _BERT, partial(_build, beside_sdpa=True), 2),
    Duel("dropout 0.1, its cost", _BERT, partial(_build, beside_sdpa=False), 0.75),
]
