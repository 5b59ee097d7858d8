"""A protein model's triangle attention: one bias for all rows, and a mask for each.

SDPA takes one array for both. The bias is new at every step, so their sum is too.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Attend, Step, formula
from benches.harness.workload import Workload

SDPA, SDPA_IN_CHUNKS = "SDPA on their sum", "SDPA on their sum, in chunks"
_VISIBLE = 0.8
_CHUNK_ROWS = 16  # Their sum stays in cache, and needs no fresh pages.


def triangle(n: int, operation: str) -> Workload:
    return Workload(operation, n, 4, 4, n, n, 32)


def prepare(work: Workload) -> tuple[Step, torch.Tensor]:
    """Draw a step, whose fourth array is the bias, and its boolean mask."""
    generator = torch.Generator().manual_seed(0)
    bias = torch.randn(1, work.q_heads, work.q_len, work.kv_len, generator=generator)
    mask = torch.rand(work.batch, 1, 1, work.kv_len, generator=generator) < _VISIBLE
    mask[..., 0] = True
    return Step.of(work, bias), mask


def ours(mask: torch.Tensor, backend: str) -> Attend:
    attend = partial(pk.attention, mask=mask, backend=backend)
    return lambda q, k, v, bias: attend(q, k, v, bias=bias)


def yardsticks(mask: torch.Tensor) -> dict[str, Attend]:
    whole = partial(_on_the_sum, scaled_dot_product_attention)
    # A model can make the mask into floats once, and adding beats `torch.where`.
    floats = torch.where(mask, 0.0, -torch.inf)
    return {
        SDPA: partial(whole, floats),
        SDPA_IN_CHUNKS: partial(_in_chunks, whole, floats),
    }


def _on_the_sum(attend: Attend, *arrays: torch.Tensor) -> torch.Tensor:
    mask, q, k, v, bias = arrays
    return attend(q, k, v, bias + mask)


def _in_chunks(attend: Attend, *arrays: torch.Tensor) -> torch.Tensor:
    *by_row, bias = arrays
    chunks = zip(*(torch.split(x, _CHUNK_ROWS) for x in by_row), strict=True)
    return torch.cat([attend(*chunk, bias) for chunk in chunks])


def _build(work: Workload, backend: str) -> Sides:
    step, mask = prepare(work)
    plain = partial(_in_chunks, partial(_on_the_sum, formula), mask.double().log())
    return Sides(
        Side.of(partial(step.run, ours(mask, backend))),
        {name: Side.of(partial(step.run, f)) for name, f in yardsticks(mask).items()},
        partial(step.exact, plain),
    )


_FORWARD = triangle(192, "attention")
_TRAIN = replace(_FORWARD, operation="attention_backward")

DUELS = [
    Duel("pair bias and mask", _FORWARD, _build, 4),
    Duel("pair bias and mask, train", _TRAIN, _build, 4),
]
