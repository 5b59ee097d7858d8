"""Tiled attention, with a query to each lane.

Scores and results are held transposed, as ``k @ q.T`` and ``v.T @ p.T``. Both
products then repeat scalars of k or v against vectors of queries, and the softmax
needs no shuffles.
"""

from typing import NamedTuple

from portakern_numba.jobs import CLOSE_FOR_ROWS, AttentionJob, AttentionScratch
from portakern_numba.kernels.addends import read_addends, with_marks
from portakern_numba.kernels.blocks import (
    Block,
    Region,
    later_head,
    list_rows,
    padded_rows,
    part_of,
)
from portakern_numba.kernels.dropout import draw, drop, kept_factor
from portakern_numba.kernels.key_range import seen_by_any
from portakern_numba.kernels.operands import (
    begin_tile,
    by_channel,
    early_factor,
    operand,
    pack_rows,
    stage_if_far,
    stage_left,
)
from portakern_numba.kernels.pages import list_stored
from portakern_numba.kernels.rows import holds_vectors, stage_rows, write_rows
from portakern_numba.kernels.scales import OF_K, OF_V, stage_8_bits
from portakern_numba.kernels.scores import only_seen, to_logits
from portakern_numba.kernels.softmax import (
    begin_rows,
    finish_softmax,
    normalise_panel,
    weigh_panel,
)
from portakern_numba.kernels.tasks import Task, in_out, plan_task, tile_at
from portakern_numba.kernels.tile import (
    clear_panel,
    fill,
    is_finite,
    panel_at,
    panel_width,
    prefetching_product,
    rows_of,
    scale_panel,
    transpose,
)
from portakern_numba.simd import (
    Pointer,
    cancelled,
    inline,
    stored_pointer,
)
from portakern_numba.simd.matrices import Matrix, Rows
from portakern_numba.simd.prefetching import Upcoming


class _Tile(NamedTuple):
    """A run of keys, and the addresses of their rows of k and v."""

    first: int
    keys: int
    key_rows: Pointer
    value_rows: Pointer
    in_range: bool  # of every row


def attend(job: AttentionJob, scratch: AttentionScratch, task_number: int) -> None:
    task, tiling = plan_task(job, scratch, task_number), job.tiling
    fill(scratch.zeros, job.kv.v.width, 0.0)
    # Two lists alternate, so that the next tile can be prefetched.
    current, spare = scratch.rows, scratch.upcoming
    tile = _list(current, job, scratch, task, 0, task.start)
    for head in range(tiling.heads):
        block = later_head(task.block, head, 0)
        begin_rows(scratch, block.rows, task.initial_sum)
        _begin(job, scratch, block)
        for first in range(task.start, task.stop, tiling.keys):
            if cancelled(scratch):
                return
            if first + tiling.keys < task.stop:
                upcoming = _list(spare, job, scratch, task, head, first + tiling.keys)
            else:
                resume = task.start if head + 1 < tiling.heads else task.stop
                upcoming = _list(spare, job, scratch, task, head + 1, resume)
                following = later_head(block, min(1, tiling.heads - 1 - head), 0)
                list_rows(scratch.query_rows, job.q, following, 0)
                list_rows(scratch.out_rows, job.out, in_out(task, block), 0)
            _attend_tile(job, scratch, block, tile, upcoming)
            tile, current, spare = upcoming, spare, current
        _finish(job, scratch, in_out(task, block))


@inline
def _begin(job: AttentionJob, scratch: AttentionScratch, block: Block) -> None:
    """Turn a block's rows of q into scaled panels, and clear its sums."""
    q, addresses, tiling = job.q, scratch.addresses, job.tiling
    width, staging = (
        panel_width(scratch.queries),
        Matrix(scratch.staging, tiling.key_pitch),
    )
    for row in range(0, block.rows, width):
        panel = part_of(block, row, width)
        queries = panel_at(scratch.queries, row, tiling.key_pitch)
        list_rows(addresses, q, panel, 0)
        if not holds_vectors(q, queries.data):
            stage_rows(staging, q, addresses, panel.rows)
        transpose(queries, padded_rows(scratch, panel.rows), panel.rows, q.width)
        factor = early_factor(scratch, job.scoring.scale)
        scale_panel(queries, q.width, panel.rows, factor)
        pack_rows(scratch, queries, q.width, panel.rows)
        result = panel_at(scratch.result, row, tiling.value_pitch)
        clear_panel(result, job.kv.v.width, panel.rows)


@inline
def _finish(job: AttentionJob, scratch: AttentionScratch, block: Block) -> None:
    """Divide a block's panels by their row sums, and turn them into rows of out."""
    out, addresses, pitch = job.out, scratch.addresses, job.tiling.value_pitch
    width, staging = panel_width(scratch.result), Matrix(scratch.staging, pitch)
    finish_softmax(job, scratch, block)
    for row in range(0, block.rows, width):
        panel, result = part_of(block, row, width), panel_at(scratch.result, row, pitch)
        normalise_panel(result, scratch, panel, out.width, kept_factor(1.0, job))
        list_rows(addresses, out, panel, 0)
        if holds_vectors(out, result.data):
            transpose(padded_rows(scratch, panel.rows), result, out.width, panel.rows)
        else:
            transpose(staging, result, out.width, panel.rows)
            write_rows(out, addresses, staging, panel.rows)


@inline
def _list(
    addresses: Pointer,
    job: AttentionJob,
    scratch: AttentionScratch,
    task: Task,
    head: int,
    first: int,
) -> _Tile:
    key_rows, value_rows = addresses, addresses + job.tiling.tile_pitch
    keys = tile_at(job, scratch, later_head(task.block, head, 0), first, task.stop)
    list_stored(key_rows, job.kv.k, job.kv, keys)
    list_stored(value_rows, job.kv.v, job.kv, keys)
    in_range = task.common[0] <= first and first + keys.length <= task.common[1]
    return _Tile(first, keys.length, key_rows, value_rows, in_range)


@inline
def _attend_tile(
    job: AttentionJob,
    scratch: AttentionScratch,
    block: Block,
    tile: _Tile,
    upcoming: _Tile,
) -> None:
    tiling, width = job.tiling, panel_width(scratch.queries)
    begin_tile(scratch)
    if not job.in_place:
        kv, run = (
            job.kv,
            tile_at(job, scratch, block, tile.first, tile.first + tile.keys),
        )
        copies = Matrix(scratch.keys, tiling.key_pitch)
        if not stage_8_bits(False, copies, tile.key_rows, kv, scratch, run, OF_K):
            stage_if_far(
                scratch, copies, kv.k, tile.key_rows, tile.keys, CLOSE_FOR_ROWS
            )
        copies = Matrix(scratch.values, tiling.value_pitch)
        if not stage_8_bits(False, copies, tile.value_rows, kv, scratch, run, OF_V):
            stage_left(scratch, copies, kv.v, tile.value_rows, tile.keys)
    # The first panel prefetches the rows of k and v that are read next. In a head's
    # last tile, the second prefetches those of q and out.
    is_last = upcoming.first <= tile.first or upcoming.keys == 0
    finite = False
    for row in range(0, block.rows, width):
        if row == 0:
            keys = rows_of(job.kv.k, upcoming.key_rows, upcoming.keys)
            if job.in_place:
                ahead = rows_of(job.kv.v, tile.value_rows, tile.keys), keys
            else:
                ahead = keys, rows_of(job.kv.v, upcoming.value_rows, upcoming.keys)
        else:
            rows = block.rows if is_last and row == width else 0
            ahead = (
                rows_of(job.q, scratch.query_rows, rows),
                rows_of(job.out, scratch.out_rows, rows),
            )
        panel = part_of(block, row, width)
        finite = _attend_panel(job, scratch, panel, tile, ahead, finite)


@inline
def _attend_panel(
    job: AttentionJob,
    scratch: AttentionScratch,
    panel: Block,
    tile: _Tile,
    ahead: tuple[Upcoming, Upcoming],
    finite: bool,
) -> bool:
    """Add a tile to a panel's sums. `finite`, passed on, says that its values are."""
    first, stop = tile.first, tile.first + tile.keys
    if not tile.in_range:
        first, stop = seen_by_any(scratch, panel, first, stop)
    count, skipped, value_dim = stop - first, first - tile.first, job.kv.v.width
    region = Region(panel, first, count, False, tile.in_range)
    addends = with_marks(read_addends(job, scratch, region), job, scratch, region)
    if addends.hide_all:
        return finite
    scores = Matrix(scratch.scores, panel_width(scratch.scores))
    queries = panel_at(scratch.queries, panel.scratch_row, job.tiling.key_pitch)
    result = panel_at(scratch.result, panel.scratch_row, job.tiling.value_pitch)

    keys = Rows(scores.data, tile.key_rows + skipped)
    shape = count, job.q.width, panel.rows
    scaled = operand(scratch, queries, job.scoring.scale)
    prefetching_product(scores, keys, scaled, shape, False, ahead[0])
    value_rows = tile.value_rows + skipped
    if to_logits(scores, job, scratch, region, addends, Matrix(scores.data, 0)):
        finite = finite or is_finite(
            Rows(stored_pointer(scratch), tile.value_rows), tile.keys, value_dim
        )
        if not finite:
            value_rows = only_seen(scratch, value_rows, scores, region)
    weigh_panel(scores, result, scratch, panel, count, value_dim)
    # Kept weights are scaled at the end, so that a 1 stays exact in bfloat16.
    drop(scores, job, draw(scores, job, scratch, region), region, 1.0)
    pack_rows(scratch, scores, count, panel.rows)
    values = by_channel(scratch, value_rows, count, value_dim, job.tiling.value_pitch)
    weights, shape = operand(scratch, scores, 1.0), (value_dim, count, panel.rows)
    prefetching_product(result, values, weights, shape, True, ahead[1])
    return finite
