"""Turn products into logits: cap them, add the mask, and hide keys.

`_score` is that rule for every attention kernel. The loop around it, in `to_logits`,
serves both ways of laying scores across the lanes.
"""

from math import inf
from typing import Any, NamedTuple

from portakern_numba.kernels.blocks import Block, list_rows, part_of
from portakern_numba.kernels.key_range import may_leave_gaps, seen_by_all
from portakern_numba.kernels.rows import read_rows
from portakern_numba.kernels.tile import cut, panel_width, transpose
from portakern_numba.simd import (
    Pointer,
    Tensor,
    Vector,
    address_of,
    any_lane,
    doubled,
    fma,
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
from portakern_numba.simd.matrices import Matrix

# What a mask does to a region. Most regions of a padding mask have no bias.
NO_BIAS, BIASED, ALL_HIDDEN = range(3)


class Region(NamedTuple):
    """A block of rows against a run of keys: the coordinates of a matrix of scores."""

    block: Block
    first: int
    keys: int
    keys_in_lanes: bool  # The matrix is rows by keys. Else it is keys by rows.
    in_range: bool  # Every row's range is known to hold all of these keys.


class RegionMask(NamedTuple):
    effect: int
    bias: Matrix  # laid out as the scores are, if the effect is `BIASED`
    floor: float  # the bias that hides a key


@inline
def _score(
    scores: Vector,
    job: Any,
    region: Region,
    row: int,
    key: int,
    mask: RegionMask,
    ranges: Matrix,
) -> tuple[Vector, Vector]:
    """Return the logits of a vector of products, and their derivative.

    The first lane is the block's `row` against key ``region.first + key``. The others
    follow along the keys or along the rows, as the region says.
    """
    softcap, derivative = job.scoring.softcap, splat(scores, 1.0)
    if softcap:
        ratio = tanh(scores * (1.0 / softcap))
        scores, derivative = ratio * softcap, fma(-ratio, ratio, 1.0)
    if mask.effect == BIASED:
        bias = load(_element(mask.bias, region.keys_in_lanes, row, key))
        # Adding minus infinity would not hide a NaN.
        scores = select(bias <= mask.floor, -inf, scores + bias)
    if not region.in_range:
        starts, stops = ranges.data + row, ranges.data + (ranges.pitch + row)
        if region.keys_in_lanes:
            keys = lane_numbers(scores) + key
            hidden = (keys < starts[0]) | (keys >= stops[0])
        else:
            hidden = (key < load(starts)) | (key >= load(stops))
        scores = select(hidden, -inf, scores)
    return scores, derivative


@inline
def _changes_visible_scores(job: Any, mask: RegionMask) -> bool:
    """If not, `_score` is skipped for the keys that every row sees."""
    return bool(job.scoring.softcap) or mask.effect == BIASED


@inline
def _element(matrix: Matrix, keys_in_lanes: bool, row: int, key: int) -> Pointer:
    """Point at two registers of a region's matrix, which halves the tests in a loop."""
    data, pitch = doubled(matrix.data), matrix.pitch
    return data + (row * pitch + key if keys_in_lanes else key * pitch + row)


@routine
def to_logits(
    scores: Matrix,
    job: Any,
    scratch: Any,
    region: Region,
    mask: RegionMask,
    derivatives: Matrix,
) -> bool:
    """Score a region in place. Say whether it may have keys that no row sees.

    The logits' derivatives are kept if `derivatives` has a pitch. With keys in the
    lanes, each row is padded with minus infinity to whole pairs of vectors.
    """
    block, first, count, keys_in_lanes, in_range = region
    width = lanes(doubled(scores.data))
    row_step, key_step = (1, width) if keys_in_lanes else (width, 1)
    low, high = first, first + count
    if not in_range:
        low, high = seen_by_all(scratch, block, low, high)
    has_gaps = high - low < count and may_leave_gaps(job.scoring.keys)
    # The whole steps of keys that every row sees.
    low, high = (low - first + key_step - 1) & -key_step, (high - first) & -key_step
    region = Region(block, first, count, keys_in_lanes, high - low == count)
    if low > high or _changes_visible_scores(job, mask):
        low = high = 0

    # Counted from the first key, the ends that matter are exact as floats.
    ranges = Matrix(doubled(scratch.staging), block.rows)
    for row in range(0 if region.in_range else block.rows):
        start = scratch.starts[block.scratch_row + row] - first
        stop = scratch.stops[block.scratch_row + row] - first
        ranges.data[row], ranges.data[ranges.pitch + row] = start, min(stop, count)

    for row in range(0, block.rows, row_step):
        key = 0 if low else high
        while key < count:
            at = _element(scores, keys_in_lanes, row, key)
            logits, derivative = _score(load(at), job, region, row, key, mask, ranges)
            store(at, logits)
            if derivatives.pitch:
                store(_element(derivatives, keys_in_lanes, row, key), derivative)
            key += key_step
            if key == low:
                key = high
    return has_gaps or mask.effect == BIASED


@routine
def read_mask(job: Any, scratch: Any, region: Region) -> RegionMask:
    """Find what the mask does to a region. Rows that it repeats are read once."""
    mask: Tensor = job.scoring.mask
    block, first, count, keys_in_lanes, _ = region
    floor, pitch = job.tiling.mask_floor, job.tiling.tile_pitch
    bias = Matrix(scratch.bias, panel_width(scratch.bias))
    if not (mask.address and count):
        return RegionMask(NO_BIAS if count else ALL_HIDDEN, bias, floor)
    if not (mask.strides[2] or (mask.strides[1] and block.group > 1)):
        block, pitch = part_of(block, 0, 1), 0
    rows = Matrix(scratch.bias if keys_in_lanes else scratch.staging, pitch)
    list_rows(scratch.addresses, mask, block, first)
    read_rows(rows, mask, scratch.addresses, block.rows, count)
    effect = _effect_of(rows, block.rows, count, floor)
    if keys_in_lanes:
        bias = rows
    elif effect == BIASED:
        transpose(bias, rows, region.block.rows, count)
    return RegionMask(effect, bias, floor)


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
def only_seen(
    scratch: Any, addresses: Pointer, logits: Matrix, region: Region
) -> Pointer:
    """List keys again, with ``scratch.zeros`` in place of those that no row sees.

    Their weights of zero would not cancel a NaN.
    """
    rows, keys_in_lanes = region.block.rows, region.keys_in_lanes
    listed, zeros = scratch.addresses, address_of(scratch.zeros)
    for key in range(region.keys):
        row = 0
        while row < rows and _element(logits, keys_in_lanes, row, key)[0] == -inf:
            row += 1
        listed[key] = addresses[key] if row < rows else zeros
    return listed
