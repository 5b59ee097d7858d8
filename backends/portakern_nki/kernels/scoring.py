"""From ``q . k`` to logits: the rules that forward, backward and indexer share."""

from collections.abc import Sequence
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import FMIN, NAN, keep, where_above, where_number
from portakern_nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    combine,
    empty,
    length,
    load,
    plane,
    product,
    reciprocal,
    stretch,
    update,
)

KEY_TILE = BANK

Spans = tuple[tuple[int, int], ...]
"""For each tile of queries, the keys worth visiting, from the start of a key tile."""


class Settings(NamedTuple):
    """Attention's compile-time constants. Entry points take them as a plain tuple."""

    spans: Spans
    scale: float
    softcap: float | None
    mask_floor: float  # a mask hides a key at this value and below
    seq_major: bool
    unrounded: bool


class Queries(NamedTuple):
    """A tile of one head's queries, and what decides which keys they see."""

    rows: slice
    bounds: Tensor  # (rows, 2): the first key, and the one after the last
    mask: Tensor | None  # (q_len|1, kv_len|1)


class Logits(NamedTuple):
    values: Tile  # FMIN where hidden
    row_max: Tile
    tanh: Tile | None  # of the capped scores, for the backward pass


def require_trn2() -> None:
    generation = nisa.get_nc_version()
    assert generation != nisa.nc_version.gen2, "this kernel needs Trn2 or later"


def visits(spans: Spans, rows: slice, keys: slice) -> bool:
    start, stop = spans[rows.start // PARTITIONS]
    return bool(start < keys.stop and keys.start < stop)


def key_blocks(keys: slice) -> list[slice]:
    """Cut a key tile into the runs that fit the partitions."""
    return blocks(keys.stop, PARTITIONS, keys.start)


def locate(
    bounds: Tensor, mask: Tensor | None, batch: int, head: int, rows: slice
) -> Queries:
    return Queries(
        rows,
        plane(bounds, batch, head)[rows],
        None if mask is None else plane(mask, batch, head),
    )


def logits(
    q_t: Sequence[Tile],
    k_t: Sequence[Tile],
    queries: Queries,
    keys: slice,
    settings: Settings,
) -> Logits:
    """Score a tile of queries against a tile of keys, both given transposed."""
    dots, tanh = product(q_t, k_t), None
    if settings.softcap is None:
        scores = combine(dots, nl.multiply, settings.scale)
    else:
        tanh = scaled_tanh(dots, settings.scale / settings.softcap)
        scores = combine(tanh, nl.multiply, settings.softcap)
    if queries.mask is not None:
        mask = load_mask(queries.mask, queries.rows, keys)
        if queries.mask.dtype != nl.bool_:
            update(scores, nl.add, mask)
        hide_masked(scores, mask, settings.mask_floor)
    return Logits(scores, hide_out_of_range(scores, queries.bounds, keys), tanh)


def load_mask(mask: Tensor, rows: slice, keys: slice) -> Tile:
    shape = length(rows), length(keys)
    part = mask[
        rows if mask.shape[0] > 1 else slice(0, 1),
        keys if mask.shape[1] > 1 else slice(0, 1),
    ]
    return load(stretch(part, shape))


def hide_masked(scores: Tile, mask: Tile, floor: float) -> None:
    keep(scores, where_above(mask, floor), otherwise=FMIN)


def hide_out_of_range(scores: Tile, bounds: Tensor, keys: slice) -> Tile:
    """Fill with FMIN outside each query's range, and return each row's maximum."""
    edges, row_max = load(bounds), empty((scores.shape[0], 1))
    nisa.range_select(
        dst=scores,
        on_true_tile=scores,
        comp_op0=nl.greater_equal,
        bound0=edges[:, 0:1],
        comp_op1=nl.less,
        bound1=edges[:, 1:2],
        range_start=keys.start,
        on_false_value=FMIN,
        reduce_res=row_max,
    )
    return row_max


def scaled_tanh(x: Tile, scale: float) -> Tile:
    """Compute ``tanh(scale * x)`` to float32 rounding.

    Built from the Scalar engine's exp, tanh would be off by 3e-5, and a cap of 50
    would multiply that past the error bound. So take the [7/6] Pade approximant p/q at
    half the argument, and apply the double-angle formula: 2pq / (p^2 + q^2).
    """
    half = combine(x, nl.multiply, scale / 2)
    numbers = where_number(half)
    nisa.tensor_scalar(
        dst=half, data=half, op0=nl.maximum, operand0=-5.0, op1=nl.minimum, operand1=5.0
    )
    square = combine(half, nl.multiply, half)
    p = _polynomial(square, (1.0, 378.0, 17325.0, 135135.0))
    update(p, nl.multiply, half)
    q = _polynomial(square, (28.0, 3150.0, 62370.0, 135135.0))
    tanh = combine(p, nl.multiply, q)
    update(p, nl.multiply, p)
    update(q, nl.multiply, q)
    update(p, nl.add, q)
    update(tanh, nl.multiply, reciprocal(p))
    update(tanh, nl.multiply, 2.0)
    keep(tanh, numbers, otherwise=NAN)
    return tanh


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Apply Horner's rule, from the highest power down."""
    first, *middle, last = coefficients
    value = combine(x, nl.multiply, first)
    for coefficient in middle:
        nisa.scalar_tensor_tensor(
            dst=value,
            data=value,
            op0=nl.add,
            operand0=coefficient,
            op1=nl.multiply,
            operand1=x,
        )
    update(value, nl.add, last)
    return value
