"""The online softmax.

Each row keeps `row_max`, which is near its highest logit so far. Its weights are
``exp(logit - row_max)``, and `row_sum` is their sum.
"""

import math
from math import inf
from typing import Any

from portakern_numba.kernels.blocks import Block, head_of, list_rows, query_of
from portakern_numba.kernels.rows import locate, write_rows
from portakern_numba.kernels.tile import cut, fill, scale
from portakern_numba.simd import (
    Pointer,
    Vector,
    any_lane,
    doubled,
    exp,
    inline,
    lane_max,
    lane_sum,
    lanes,
    load,
    maximum,
    rebase,
    routine,
    select,
    splat,
    store,
)
from portakern_numba.simd.matrices import Matrix

# `row_max` may lag this far behind the true maximum, so most tiles need no rescaling.
_SLACK = 4.0


@inline
def highest(scores: Pointer, count: int, step: int, row_max: Vector) -> Vector:
    """Raise `row_max` to the highest of `count` vectors that lie `step` apart."""
    # Two chains, because a maximum takes longer to finish than to start.
    other = maximum(load(scores + (count - 1) * step), row_max)
    for index in range(0, count - 1, 2):
        row_max = maximum(load(scores + index * step), row_max)
        other = maximum(load(scores + (index + 1) * step), other)
    return maximum(row_max, other)


@inline
def exponentiate(
    scores: Pointer, count: int, step: int, old_max: Vector, row_max: Vector
) -> tuple[Vector, Vector]:
    """Turn logits into weights. Return their sum, and the factor for earlier sums."""
    origin = select(row_max == -inf, 0.0, row_max)
    row_sum = splat(row_max, 0.0)
    for index in range(count):
        weights = exp(load(scores + index * step) - origin)
        store(scores + index * step, weights)
        row_sum += weights
    return row_sum, exp(old_max - origin)


@routine
def weigh_panel(
    scores: Matrix, result: Matrix, scratch: Any, panel: Block, count: int, width: int
) -> None:
    """Take in `count` keys. Each lane is a row, so nothing is reduced across lanes."""
    for lane in range(0, panel.rows, lanes(doubled(scores.data))):
        row, logits = panel.scratch_row + lane, doubled(scores.data + lane)
        maxima, sums = doubled(scratch.row_max + row), doubled(scratch.row_sum + row)
        row_max = highest(logits, count, scores.pitch, load(maxima))
        row_max = select(row_max > load(maxima) + _SLACK, row_max, load(maxima))
        row_sum, decay = exponentiate(
            logits, count, scores.pitch, load(maxima), row_max
        )
        if any_lane(load(sums) * decay != load(sums)):
            for channel in range(width):
                at = doubled(cut(result, channel, lane).data)
                store(at, load(at) * decay)
        store(maxima, row_max)
        store(sums, load(sums) * decay + row_sum)


@inline
def weigh_row(
    logits: Pointer, count: int, result: Pointer, width: int, scratch: Any, row: int
) -> None:
    """Take in `count` keys that lie across the lanes, padded with minus infinity."""
    step, old_max = lanes(logits), scratch.row_max[row]
    vectors, old = (count + step - 1) // step, splat(logits, old_max)
    row_max = lane_max(highest(logits, vectors, step, old))
    row_sum, decays = exponentiate(logits, vectors, step, old, splat(logits, row_max))
    if row_max != old_max and old_max != -inf:
        decay = lane_max(decays)
        scale(result, width, decay)
        scratch.row_sum[row] *= decay
    scratch.row_max[row] = row_max
    scratch.row_sum[row] += lane_sum(row_sum)


@inline
def begin_rows(scratch: Any, rows: int, row_sum: float) -> None:
    fill(doubled(scratch.row_max), rows, -inf)
    fill(doubled(scratch.row_sum), rows, row_sum)


@routine
def finish_softmax(job: Any, scratch: Any, block: Block) -> None:
    """Add the sinks, write ``lse``, and turn each `row_sum` into its row's divisor."""
    if not (job.sinks.address or job.lse.address):
        return
    maxima = scratch.row_max + block.scratch_row
    sums = scratch.row_sum + block.scratch_row
    for row in range(block.rows):
        head, query = head_of(block, row), query_of(block, row)
        row_max, row_sum = maxima[row], sums[row]
        total = row_sum * 1.0  # with the sink, in float64
        if job.sinks.address:
            sink = rebase(maxima, locate(job.sinks, head, 0, 0))[0]
            if sink != -inf and row_sum != 0:
                sums[row] = row_sum + math.exp(sink - row_max)
            if sink > row_max:
                row_max, total = sink, row_sum * math.exp(row_max - sink) + 1
            elif sink != -inf:
                total = row_sum + math.exp(sink - row_max)
        if job.lse.address:
            lse = rebase(maxima, locate(job.lse, block.batch, head, query))
            log_sum = math.log(total)
            lse[0] = row_max + log_sum
            if job.lse.strides[3]:
                lse[1] = (row_max - lse[0]) + log_sum if total else 0.0


@inline
def _normalise(
    results: Pointer, count: int, step: int, divisors: Vector, factor: float
) -> None:
    # A row that saw no key may have met a NaN that its neighbours saw.
    factors, saw_nothing = factor / divisors, divisors == 0.0
    for index in range(count):
        at = results + index * step
        store(at, select(saw_nothing, 0.0, load(at) * factors))


@inline
def normalise_panel(
    result: Matrix, scratch: Any, panel: Block, width: int, factor: float
) -> None:
    for lane in range(0, panel.rows, lanes(result.data)):
        divisors = load(scratch.row_sum + (panel.scratch_row + lane))
        _normalise(result.data + lane, width, result.pitch, divisors, factor)


@routine
def finish_rows(result: Matrix, job: Any, scratch: Any, block: Block) -> None:
    """Finish the softmax of sums that lie row by row, and write them to ``out``."""
    finish_softmax(job, scratch, block)
    width = lanes(result.data)
    for row in range(block.rows):
        results = cut(result, row, 0).data
        divisor = splat(results, scratch.row_sum[block.scratch_row + row])
        _normalise(results, (job.out.width + width - 1) // width, width, divisor, 1.0)
    list_rows(scratch.addresses, job.out, block, 0)
    write_rows(job.out, scratch.addresses, result, block.rows)
