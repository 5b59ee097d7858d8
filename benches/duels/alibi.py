"""A causal call with the slopes of ALiBi's paper: its cost, and beside PyTorch."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Step, formula
from benches.harness.workload import Array, Workload
from benches.peers import flex


def _build(work: Workload, backend: str, beside_pytorch: bool = False) -> Sides:
    step, attend = Step.of(work), partial(pk.attention, causal=True, backend=backend)
    slopes = 2 ** (-8 * torch.arange(1, work.q_heads + 1) / work.q_heads)

    def bias(slopes: torch.Tensor) -> torch.Tensor:
        keys = torch.arange(work.kv_len)
        behind = keys[-work.q_len :, None] - keys
        added = -slopes.double()[:, None, None] * behind
        return added.masked_fill_(behind < 0, -torch.inf)

    def reference(slopes: torch.Tensor) -> list[Array]:
        return step.exact(partial(formula, added=bias(slopes)))

    def add_bias(score: Any, _: Any, head: Any, query: Any, key: Any) -> Any:
        return score + slopes[head] * (key - query - (work.kv_len - work.q_len))

    if beside_pytorch:
        sdpa = partial(
            scaled_dot_product_attention, attn_mask=bias(slopes).float()[None]
        )
        yardsticks = {
            flex.NAME: Side.of(flex.attention(step.arrays, work.key_range(), add_bias)),
            "SDPA, with a float mask": Side.of(partial(step.run, sdpa)),
        }
    else:
        plain = Side.of(partial(step.run, attend), partial(reference, 0 * slopes))
        yardsticks = {"our call without ALiBi": plain}
    ours = Side.of(partial(step.run, partial(attend, alibi_slopes=slopes)))
    return Sides(ours, yardsticks, partial(reference, slopes))


_CAUSAL = Workload("attention", 1, 8, 8, 2048, 2048, 64, causal=True)

DUELS = [
    Duel("causal ALiBi", _CAUSAL, _build, 0.9),
    Duel("causal ALiBi, beside PyTorch", _CAUSAL, partial(_build, beside_pytorch=True)),
]
