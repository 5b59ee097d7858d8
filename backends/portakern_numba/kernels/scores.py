"""Turn products into logits: cap them, add the mask, bias and ALiBi, and hide keys.

`_score` is that rule for every attention kernel. The loop around it, in `to_logits`,
serves both ways of laying scores across the lanes.
"""

from math import inf
from typing import Any, NamedTuple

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


class _Tables(NamedTuple):
    """What `_score` reads and writes for a region, beside the scores."""

    mask: Addend
    bias: Addend
    ranges: Matrix  # the rows' starts, and their stops
    alibi: Matrix  # their negated slopes, and their positions, if it has a pitch
    cap_gradients: Matrix  # written if it has a pitch


@inline
def _score(
    scores: Vector, job: Any, region: Region, row: int, key: int, tables: _Tables
) -> Vector:
    """Return the logits of a vector of products.

    The first lane is the block's `row` against key ``region.first + key``. The others
    follow along the keys or along the rows, as the region says.
    """
    scores = _cap_and_slope(scores, job, region, row, key, tables)
    if tables.mask.effect == ADDS:
        mask = _addend(tables.mask.values, region, row, key)
        # Adding minus infinity would not hide a NaN.
        scores = select(mask <= job.tiling.mask_floor, -inf, scores + mask)
    scores = _add_bias(scores, job, region, row, key, tables.bias)
    if not region.in_range:
        starts = tables.ranges.data + row
        stops = starts + tables.ranges.pitch
        if region.keys_in_lanes:
            keys = lane_numbers(scores) + key
            scores = select((keys < starts[0]) | (keys >= stops[0]), -inf, scores)
        else:
            scores = select((key < load(starts)) | (key >= load(stops)), -inf, scores)
    return scores


@extra
def _cap_and_slope(
    scores: Vector, job: Any, region: Region, row: int, key: int, tables: _Tables
) -> Vector:
    softcap, keys_in_lanes = job.scoring.softcap, region.keys_in_lanes
    if softcap:
        ratio = tanh(scores * (1.0 / softcap))
        scores = ratio * softcap
        if tables.cap_gradients.pitch:
            at = _element(tables.cap_gradients, keys_in_lanes, row, key)
            store(at, fma(-ratio, ratio, 1.0))
    if tables.alibi.pitch:
        slopes = tables.alibi.data + row
        places = slopes + tables.alibi.pitch
        if keys_in_lanes:
            distances = lane_numbers(scores) + key - places[0]
            scores = fma(magnitude(distances), slopes[0], scores)
        else:
            scores = fma(magnitude(load(places) - key), load(slopes), scores)
    return scores


@extra
def _add_bias(
    scores: Vector, job: Any, region: Region, row: int, key: int, addend: Addend
) -> Vector:
    if addend.effect != ADDS:
        return scores
    bias = _addend(addend.values, region, row, key)
    return select((scores == -inf) | (bias == -inf), -inf, scores + bias)


@extra
def _changes_all(otherwise: bool, job: Any) -> bool:
    """Say whether an option changes every score, even of a key that all rows see."""
    return otherwise or bool(job.scoring.softcap or job.scoring.alibi_slopes.address)


@extra
def _place_rows(alibi: Matrix, job: Any, region: Region) -> Matrix:
    """Fill ALiBi's table. Positions count from the first key, so they stay exact."""
    block, slopes = region.block, job.scoring.alibi_slopes
    if not slopes.address:
        return alibi
    offsets = job.scoring.keys.q_offsets
    query, member = divmod(block.first, block.group)
    for row in range(block.rows):
        place = query + job.band.diagonal - region.first
        if offsets.address:
            place += read_position(offsets, block.batch, query, alibi.data)
        head = block.kv_head * block.group + member
        alibi.data[row] = -rebase(alibi.data, locate(slopes, head, 0, 0))[0]
        alibi.data[block.rows + row] = place
        query, member = next_row(block, query, member)
    return Matrix(alibi.data, block.rows)


@inline
def _addend(values: Matrix, region: Region, row: int, key: int) -> Vector:
    if values.pitch or region.keys_in_lanes:
        return load(_element(values, region.keys_in_lanes, row, key))
    return splat(doubled(values.data), values.data[key])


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
    addends: Addends,
    cap_gradients: Matrix,
) -> bool:
    """Score a region in place. Say whether it may have keys that no row sees.

    The cap's derivatives are kept if `cap_gradients` has a pitch. With keys in the
    lanes, each row is padded with minus infinity to whole pairs of vectors.
    """
    block, first, count, keys_in_lanes, in_range = region
    width = lanes(doubled(scores.data))
    row_step, key_step = (1, width) if keys_in_lanes else (width, 1)
    low, high = first, first + count
    if not in_range:
        low, high = seen_by_all(scratch, block, low, high)
    has_gaps = high - low < count and may_leave_gaps(job.scoring.keys)
    # The whole steps of keys that every row sees, which may need no scoring.
    low, high = (low - first + key_step - 1) & -key_step, (high - first) & -key_step
    region = Region(block, first, count, keys_in_lanes, high - low == count)
    adds = (addends.mask.effect == ADDS) | (addends.bias.effect == ADDS)
    if _changes_all(adds | (low > high), job):
        low = high = 0

    # Counted from the first key, the ends that matter are exact as floats.
    ranges = Matrix(doubled(scratch.staging), block.rows)
    for row in range(0 if region.in_range else block.rows):
        start = scratch.starts[block.scratch_row + row] - first
        stop = scratch.stops[block.scratch_row + row] - first
        ranges.data[row], ranges.data[ranges.pitch + row] = start, min(stop, count)
    alibi = _place_rows(Matrix(doubled(scratch.alibi), 0), job, region)
    tables = _Tables(addends.mask, addends.bias, ranges, alibi, cap_gradients)

    for row in range(0, block.rows, row_step):
        key = 0 if low else high
        while key < count:
            at = _element(scores, keys_in_lanes, row, key)
            store(at, _score(load(at), job, region, row, key, tables))
            key += key_step
            if key == low:
                key = high
    return has_gaps or adds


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
