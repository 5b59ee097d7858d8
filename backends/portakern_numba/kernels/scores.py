"""Turn products into logits: cap them, add the mask, and hide keys."""

from math import inf
from typing import Any

from portakern._contract import Scoring
from portakern_numba.kernels.blocks import Block, list_rows, part_of
from portakern_numba.kernels.key_range import seen_by_all
from portakern_numba.kernels.rows import read_rows
from portakern_numba.kernels.tile import (
    cut,
    panel_at,
    panel_width,
    prefetching_product,
    transpose,
)
from portakern_numba.simd import (
    Pointer,
    Tensor,
    Vector,
    address_of,
    any_lane,
    doubled,
    inline,
    lane_numbers,
    lanes,
    load,
    routine,
    select,
    splat,
    store,
    tanh,
)
from portakern_numba.simd.matrices import Matrix, Rows
from portakern_numba.simd.prefetching import Upcoming

# What a mask does to a panel. Most panels of a padding mask have no bias.
NO_BIAS, BIASED, ALL_HIDDEN = range(3)


@inline
def add_bias(scores: Vector, bias: Vector, floor: float) -> Vector:
    # Adding minus infinity would not hide a NaN.
    return select(bias <= floor, -inf, scores + bias)


@inline
def hide_outside(scores: Vector, key: Vector, start: Vector, stop: Vector) -> Vector:
    return select((key < start) | (key >= stop), -inf, scores)


@routine
def cap_scores(scores: Matrix, rows: int, columns: int, softcap: float) -> None:
    inverse = splat(scores.data, 1.0 / softcap)
    for row in range(rows):
        for column in range(0, columns, lanes(scores.data)):
            at = cut(scores, row, column).data
            store(at, tanh(load(at) * inverse) * softcap)


@inline
def read_mask(
    target: Matrix, job: Any, scratch: Any, block: Block, first: int, count: int
) -> None:
    list_rows(scratch.addresses, job.scoring.mask, block, first)
    read_rows(target, job.scoring.mask, scratch.addresses, block.rows, count)


@inline
def multiply_panel(
    scores: Matrix,
    keys: Rows,
    job: Any,
    scratch: Any,
    panel: Block,
    count: int,
    upcoming: Upcoming,
) -> None:
    """Compute capped ``keys @ queries``: a key to each row, a query to each lane."""
    queries = panel_at(scratch.queries, panel.scratch_row, job.tiling.key_pitch)
    prefetching_product(
        scores, keys, queries, (count, job.q.width, panel.rows), False, upcoming
    )
    if job.scoring.softcap:
        cap_scores(scores, count, panel.rows, job.scoring.softcap)


@inline
def _effect_of(mask: Matrix, rows: int, count: int, floor: float) -> int:
    shows = changes = False
    for key in range(0, count, lanes(mask.data)):
        inside = lane_numbers(mask.data) < count - key
        for row in range(rows):
            values = load(cut(mask, row, key).data)
            shows |= any_lane(inside & ~(values <= floor))  # NaN does not hide.
            changes |= any_lane(inside & (values != 0.0))
            if shows and changes:
                return BIASED
    return NO_BIAS if shows else ALL_HIDDEN


@routine
def prepare_bias(job: Any, scratch: Any, panel: Block, first: int, count: int) -> int:
    """Say what the mask does to a panel, and put any bias in ``scratch.bias``."""
    mask: Tensor = job.scoring.mask
    if not mask.address:
        return NO_BIAS
    rows = Matrix(scratch.staging, job.tiling.tile_pitch)
    varies = mask.strides[2] or (mask.strides[1] and panel.group > 1)
    distinct = panel if varies else part_of(panel, 0, 1)
    read_mask(rows, job, scratch, distinct, first, count)
    effect: int = _effect_of(rows, distinct.rows, count, job.tiling.mask_floor)
    if effect == BIASED:
        bias = Matrix(scratch.bias, panel_width(scratch.bias))
        transpose(bias, rows if varies else Matrix(rows.data, 0), panel.rows, count)
    return effect


@routine
def mask_panel(
    scores: Matrix,
    job: Any,
    scratch: Any,
    panel: Block,
    keys: tuple[int, int],
    effect: int,
) -> None:
    """Apply the prepared bias, and the key ranges if they end within these keys."""
    width, (first, count) = lanes(scores.data), keys
    if effect == BIASED:
        bias, floor = (
            Matrix(scratch.bias, panel_width(scratch.bias)),
            job.tiling.mask_floor,
        )
        for lane in range(0, panel.rows, lanes(doubled(scores.data))):
            for key in range(count):
                at = doubled(cut(scores, key, lane).data)
                added = load(doubled(cut(bias, key, lane).data))
                store(at, add_bias(load(at), added, floor))
    low, high = seen_by_all(scratch, panel, first, first + count)
    if high - low == count:
        return
    # Counted from the first key, the ends that matter are exact as floats.
    starts, stops = scratch.staging, scratch.staging + panel_width(scores.data)
    for lane in range(panel.rows):
        starts[lane] = scratch.starts[panel.scratch_row + lane] - first
        stops[lane] = scratch.stops[panel.scratch_row + lane] - first
    for lane in range(0, panel.rows, width):
        start, stop = load(starts + lane), load(stops + lane)
        for edge in ((0, low - first), (high - first, count)):
            for key in range(edge[0], edge[1]):
                at = cut(scores, key, lane).data
                store(at, hide_outside(load(at), splat(at, key), start, stop))


@inline
def may_skip_keys(scoring: Scoring) -> bool:
    """Say whether a key between two that are seen can be hidden from every row."""
    arrays: Any = scoring.mask, scoring.keys.starts, scoring.keys.stops
    return bool(arrays[0].address | arrays[1].address | arrays[2].address)


@routine
def only_seen(
    scratch: Any,
    addresses: Pointer,
    scores: Pointer,
    shape: tuple[int, int],
    steps: tuple[int, int],
) -> Pointer:
    """List keys again, with ``scratch.zeros`` in place of those that no row sees.

    Their weights of zero would not cancel a NaN. `shape` and `steps` describe the
    scores' keys and rows, in that order.
    """
    for key in range(shape[0]):
        row = 0
        while row < shape[1] and scores[key * steps[0] + row * steps[1]] == -inf:
            row += 1
        seen = row < shape[1]
        scratch.addresses[key] = addresses[key] if seen else address_of(scratch.zeros)
    return scratch.addresses
