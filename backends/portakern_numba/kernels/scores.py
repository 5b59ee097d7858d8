"""Turn products into logits: cap them, add the mask, bias and ALiBi, and hide keys.

`_score` is that rule for every attention kernel. The loop around it, in `to_logits`,
serves both ways of laying scores across the lanes.
"""

from math import inf
from typing import Any

from portakern_numba.kernels.addends import ADDS, Addends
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


@inline
def _score(
    scores: Vector,
    job: Any,
    region: Region,
    row: int,
    key: int,
    addends: Addends,
    ranges: Matrix,
    alibi: Matrix,
) -> tuple[Vector, Vector]:
    """Return the logits of a vector of products, and their derivative.

    The first lane is the block's `row` against key ``region.first + key``. The others
    follow along the keys or along the rows, as the region says.
    """
    softcap, derivative = job.scoring.softcap, splat(scores, 1.0)
    if softcap:
        ratio = tanh(scores * (1.0 / softcap))
        scores, derivative = ratio * softcap, fma(-ratio, ratio, 1.0)
    if addends.mask.effect == ADDS:
        mask = load(_element(addends.mask.values, region.keys_in_lanes, row, key))
        # Adding minus infinity would not hide a NaN.
        scores = select(mask <= job.tiling.mask_floor, -inf, scores + mask)
    scores = _biased(scores, job, region, row, key, addends, alibi)
    if not region.in_range:
        starts, stops = ranges.data + row, ranges.data + (ranges.pitch + row)
        if region.keys_in_lanes:
            keys = lane_numbers(scores) + key
            hidden = (keys < starts[0]) | (keys >= stops[0])
        else:
            hidden = (key < load(starts)) | (key >= load(stops))
        scores = select(hidden, -inf, scores)
    return scores, derivative


@extra
def _biased(
    scores: Vector,
    job: Any,
    region: Region,
    row: int,
    key: int,
    addends: Addends,
    alibi: Matrix,
) -> Vector:
    """The steps of `_score` that are extras. A key that is hidden stays so."""
    biased, hidden = scores, scores == -inf
    if addends.bias.effect == ADDS:
        bias = load(_element(addends.bias.values, region.keys_in_lanes, row, key))
        biased, hidden = biased + bias, hidden | (bias == -inf)
    if alibi.pitch:
        slopes, places = alibi.data + row, alibi.data + (alibi.pitch + row)
        if region.keys_in_lanes:
            distances = lane_numbers(scores) + key - places[0]
            biased = fma(magnitude(distances), slopes[0], biased)
        else:
            biased = fma(magnitude(load(places) - key), load(slopes), biased)
    return select(hidden, -inf, biased)


@extra
def _place_rows(alibi: Matrix, job: Any, region: Region) -> Matrix:
    """List the rows' negated slopes, and their positions counted from the first key.

    So the difference is taken in integers. Without ALiBi, the result has no pitch.
    """
    block, slopes, offsets = (
        region.block,
        job.scoring.alibi_slopes,
        job.scoring.keys.q_offsets,
    )
    if not slopes.address:
        return alibi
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
    alibi = _place_rows(Matrix(doubled(scratch.alibi), 0), job, region)
    adds = (addends.mask.effect == ADDS) | (addends.bias.effect == ADDS)
    # Unless an option changes visible scores, `_score` skips those keys.
    if low > high or adds or alibi.pitch or job.scoring.softcap:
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
            logits, derivative = _score(
                load(at), job, region, row, key, addends, ranges, alibi
            )
            store(at, logits)
            if derivatives.pitch:
                store(_element(derivatives, keys_in_lanes, row, key), derivative)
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
