"""Turn products into logits: cap them, add ALiBi, the mask and bias, and hide keys.

`to_logits` is that rule for every attention kernel. Each of its *steps* is a function
of a vector of scores and its coordinates, and gets a loop of its own: one loop that
tested for every option took twice as long.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from portakern_numba.kernels.addends import ADDS, Addend, Addends
from portakern_numba.kernels.blocks import Region, next_row
from portakern_numba.kernels.key_range import may_leave_gaps, seen_by_all
from portakern_numba.kernels.rows import locate, read_position
from portakern_numba.simd import (
    Pointer,
    Vector,
    address_of,
    doubled,
    extra,
    fma,
    inline,
    lane_numbers,
    lanes,
    load,
    magnitude,
    rebase,
    routine,
    select,
    splat,
    store,
    tanh,
)
from portakern_numba.simd.matrices import Matrix


@routine
def to_logits(
    scores: Matrix,
    job: Any,
    scratch: Any,
    region: Region,
    addends: Addends,
    cap_gradients: Matrix,
) -> bool:
    """Score a region in place. Say whether it may have keys that no row sees.

    The cap's derivatives are kept if `cap_gradients` has a pitch. With keys in the
    lanes, each row is padded with minus infinity to whole pairs of vectors.
    """
    _apply_softcap(scores, job, region, cap_gradients)
    _apply_alibi(scores, job, scratch, region)
    _clear_marked(scores, job.kv, region, addends.marks)
    if addends.mask.effect == ADDS:
        _add_mask(
            scores, region, 0, region.keys, (addends.mask.values, job.tiling.mask_floor)
        )
    _apply_bias(scores, job, region, addends.bias)
    _apply_bias(scores, job.kv, region, addends.marks)
    has_gaps = not region.in_range and _apply_ranges(scores, job, scratch, region)
    has_gaps |= addends.marks.effect == ADDS
    return has_gaps | (addends.mask.effect == ADDS) | (addends.bias.effect == ADDS)


def _step(function: Callable[..., Vector]) -> Callable[..., None]:
    """Make ``function(vector, region, row, key, given)`` apply to a run of keys.

    The first lane is the block's `row` against key ``region.first + key``. The others
    follow along the keys or along the rows, as the region says.
    """
    inline(function)

    def apply(
        scores: Matrix, region: Region, first: int, stop: int, given: Any
    ) -> None:
        width = lanes(doubled(scores.data))
        row_step, key_step = (1, width) if region.keys_in_lanes else (width, 1)
        row = 0
        while row < region.block.rows:
            key = first
            while key < stop:
                at = _element(scores, region, row, key)
                store(at, function(load(at), region, row, key, given))
                key += key_step
            row += row_step

    return inline(apply)


@inline
def _element(matrix: Matrix, region: Region, row: int, key: int) -> Pointer:
    """Point at two registers of a region's matrix, which halves the tests in a loop."""
    data, pitch = doubled(matrix.data), matrix.pitch
    return data + (row * pitch + key if region.keys_in_lanes else key * pitch + row)


@inline
def _of_rows(values: Pointer, region: Region, row: int) -> Vector:
    return splat(values, values[row]) if region.keys_in_lanes else load(values + row)


@inline
def _key_numbers(like: Vector, region: Region, key: int) -> Vector:
    return lane_numbers(like) + key if region.keys_in_lanes else splat(like, key)


@extra
def _apply_softcap(scores: Matrix, job: Any, region: Region, gradients: Matrix) -> None:
    if job.scoring.softcap:
        _cap(scores, region, 0, region.keys, (job.scoring.softcap, gradients))


@_step
def _cap(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    softcap, gradients = given
    ratio = tanh(scores * (1.0 / softcap))
    if gradients.pitch:
        store(_element(gradients, region, row, key), fma(-ratio, ratio, 1.0))
    return ratio * softcap


@extra
def _apply_alibi(scores: Matrix, job: Any, scratch: Any, region: Region) -> None:
    block, given = region.block, job.scoring.alibi_slopes
    if not given.address:
        return
    offsets, slopes = job.scoring.keys.q_offsets, doubled(scratch.alibi)
    places = slopes + block.rows
    query, member = divmod(block.first, block.group)
    for row in range(block.rows):
        # Counted from the first key, a position that is near it is exact as a float.
        place = query + job.band.diagonal - region.first
        if offsets.address:
            place += read_position(offsets, block.batch, query, places)
        head = block.kv_head * block.group + member
        slopes[row], places[row] = -rebase(slopes, locate(given, head, 0, 0))[0], place
        query, member = next_row(block, query, member)
    _slope(scores, region, 0, region.keys, (slopes, places))


@_step
def _slope(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    slopes, places = given
    distances = _of_rows(places, region, row) - _key_numbers(scores, region, key)
    return fma(magnitude(distances), _of_rows(slopes, region, row), scores)


@inline
def _addend(values: Matrix, region: Region, row: int, key: int) -> Vector:
    if values.pitch or region.keys_in_lanes:
        return load(_element(values, region, row, key))
    return splat(doubled(values.data), values.data[key])


@_step
def _add_mask(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    mask, floor = _addend(given[0], region, row, key), given[1]
    return select(mask <= floor, -inf, scores + mask)  # A sum would not hide a NaN.


@extra
def _apply_bias(scores: Matrix, record: Any, region: Region, bias: Addend) -> None:
    """It is compiled only if `record` has extras."""
    if bias.effect == ADDS:
        _add_bias(scores, region, 0, region.keys, bias.values)


@_step
def _add_bias(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    bias = _addend(given, region, row, key)
    return select((scores == -inf) | (bias == -inf), -inf, scores + bias)


@extra
def _clear_marked(scores: Matrix, kv: Any, region: Region, marks: Addend) -> None:
    """What stood in for a bad page must not hide its keys by scoring minus infinity."""
    if marks.effect == ADDS:
        _clear(scores, region, 0, region.keys, marks.values)


@_step
def _clear(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    return select(_addend(given, region, row, key) == 0.0, scores, 0.0)


@inline
def _apply_ranges(scores: Matrix, job: Any, scratch: Any, region: Region) -> bool:
    """Say whether there may be keys outside every row's range."""
    block, first, count, keys_in_lanes, _ = region
    low, high = seen_by_all(scratch, block, first, first + count)
    has_gaps = high - low < count and may_leave_gaps(job.scoring.keys)
    # The whole steps of keys that every row sees are skipped.
    step = lanes(doubled(scores.data)) if keys_in_lanes else 1
    low, high = (low - first + step - 1) & -step, (high - first) & -step
    if high - low == count:
        return False
    # Counted from the first key, the ends that matter are exact as floats.
    starts = doubled(scratch.staging)
    stops = starts + block.rows
    for row in range(block.rows):
        starts[row] = scratch.starts[block.scratch_row + row] - first
        stops[row] = min(scratch.stops[block.scratch_row + row] - first, count)
    _hide(scores, region, 0, low, (starts, stops))
    _hide(scores, region, max(low, high), count, (starts, stops))
    return has_gaps


@_step
def _hide(scores: Vector, region: Region, row: int, key: int, given: Any) -> Vector:
    starts, stops = _of_rows(given[0], region, row), _of_rows(given[1], region, row)
    keys = _key_numbers(scores, region, key)
    return select((keys < starts) | (keys >= stops), -inf, scores)


@routine
def only_seen(
    scratch: Any, addresses: Pointer, logits: Matrix, region: Region
) -> Pointer:
    """List keys again, with ``scratch.zeros`` in place of those that no row sees.

    Their weights of zero would not cancel a NaN.
    """
    rows, listed, zeros = (
        region.block.rows,
        scratch.addresses,
        address_of(scratch.zeros),
    )
    for key in range(region.keys):
        row = 0
        while row < rows and _element(logits, region, row, key)[0] == -inf:
            row += 1
        listed[key] = addresses[key] if row < rows else zeros
    return listed
