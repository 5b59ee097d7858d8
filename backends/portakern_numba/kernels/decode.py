"""Attention for too few rows to fill the lanes, as when decoding.

Vectors run along the head instead, and k and v are read where they lie, once for
the whole group. Memory is the limit, so each product prefetches for the next.
Where the heads of a token or of a small page lie together, a task takes several, to
read in sequence.
"""

from portakern_numba.jobs import AttentionJob, AttentionScratch
from portakern_numba.kernels.addends import read_addends, with_marks
from portakern_numba.kernels.blocks import Block, Region, later_head, read_block
from portakern_numba.kernels.key_range import share_of
from portakern_numba.kernels.pages import Keys, by_page, is_strided, list_stored
from portakern_numba.kernels.scales import OF_K, OF_V, scale_columns, stage_stored
from portakern_numba.kernels.scores import only_seen, to_logits
from portakern_numba.kernels.softmax import begin_rows, finish_rows, weigh_row
from portakern_numba.kernels.tasks import in_out, plan_task, tile_at
from portakern_numba.kernels.tile import cut, fill, prefetching_product, product
from portakern_numba.simd import (
    Pointer,
    Tensor,
    cancelled,
    doubled,
    inline,
    itemsize,
    lanes,
    load,
    routine,
    store,
    stored_pointer,
)
from portakern_numba.simd.matrices import Matrix, Rows
from portakern_numba.simd.prefetching import Upcoming, upcoming_runs
from portakern_numba.simd.register_tile import DOT_KEYS, DOT_ROWS, dot_strip


def attend(job: AttentionJob, scratch: AttentionScratch, task_number: int) -> None:
    tiling, task = job.tiling, plan_task(job, scratch, task_number)
    rows = task.block.rows
    begin_rows(scratch, tiling.heads * rows, task.initial_sum)
    fill(scratch.result, tiling.heads * rows * tiling.value_pitch, 0.0)
    fill(scratch.zeros, 2 * job.kv.v.width, 0.0)  # Enough for float64 rows, too.
    for head in range(tiling.heads):
        block = later_head(task.block, head, head * rows)
        queries = _rows_of(block, scratch.queries, tiling.key_pitch)
        read_block(queries, job.q, block, scratch.addresses, job.scoring.scale)

    for first in range(task.start, task.stop, tiling.keys):
        if cancelled(scratch):
            return
        tile = tile_at(job, scratch, task.block, first, task.stop)
        following = tile_at(job, scratch, task.block, first + tile.length, task.stop)
        for head in range(tiling.heads):
            upcoming = _share_of_tile(job.kv.v, job, scratch, tile, head)
            _multiply(job, scratch, _of_head(tile, head), upcoming)
        for head in range(tiling.heads):
            upcoming = _share_of_tile(job.kv.k, job, scratch, following, head)
            _gather(job, scratch, _of_head(tile, head), upcoming)

    for head in range(tiling.heads):
        block = later_head(task.block, head, head * rows)
        result = _rows_of(block, scratch.result, tiling.value_pitch)
        _drop_overlap(result, rows, job.kv.v.width, _overhang(job, scratch))
        finish_rows(result, job, scratch, in_out(task, block))


@inline
def _rows_of(block: Block, data: Pointer, pitch: int) -> Matrix:
    return Matrix(data + block.scratch_row * pitch, pitch)


@inline
def _of_head(tile: Keys, head: int) -> Keys:
    block, first, count, chosen = tile
    return Keys(later_head(block, head, head * block.rows), first, count, chosen)


@routine
def _share_of_tile(
    tensor: Tensor, job: AttentionJob, scratch: AttentionScratch, tile: Keys, part: int
) -> Upcoming:
    """Give each head of a task its part of a tile to prefetch, in memory order."""
    heads, (_, head_stride, key_stride, step) = job.tiling.heads, tensor.strides
    if not 0 < head_stride < abs(key_stride):  # A token's heads lie apart.
        tile, heads, part = _of_head(tile, part), 1, 0
    block, first, count, chosen = tile
    first, stop = share_of(first, first + count, part, heads)
    size, count = (heads - 1) * head_stride + tensor.width * step, stop - first
    if size == key_stride and is_strided(tile, job.kv):
        count, size = min(count, 1), count * size
    share = Keys(block, first, count, chosen)
    list_stored(scratch.upcoming, tensor, job.kv, share)
    rows = upcoming_runs(scratch.upcoming, count, size)
    return by_page(rows, job.kv, share) if size == key_stride else rows


@routine
def _multiply(
    job: AttentionJob, scratch: AttentionScratch, tile: Keys, upcoming: Upcoming
) -> None:
    kv, tiling, addresses = job.kv, job.tiling, scratch.rows
    block, count = tile.block, tile.length
    list_stored(addresses, kv.k, kv, tile)
    if not job.in_place:
        copies = Matrix(scratch.keys, tiling.key_pitch)
        stage_stored(copies, addresses, kv, scratch, tile, OF_K)
    for spare in range(count, count + -count % DOT_KEYS):
        addresses[spare] = addresses[0]
    depth = max(kv.k.width, lanes(scratch.keys))  # Shorter rows are staged, and padded.
    rows = Rows(stored_pointer(scratch), addresses)
    queries = _rows_of(block, scratch.queries, tiling.key_pitch)
    scores = _rows_of(block, scratch.scores, tiling.tile_pitch)
    for row in range(0, block.rows, DOT_ROWS):
        shape = min(DOT_ROWS, block.rows - row), depth, count
        upcoming = dot_strip(
            cut(scores, row, 0), cut(queries, row, 0), rows, shape, upcoming
        )
    if job.in_place:
        scale_columns(scores, addresses, kv, scratch, tile, OF_K)


@routine
def _gather(
    job: AttentionJob, scratch: AttentionScratch, tile: Keys, upcoming: Upcoming
) -> None:
    """Weigh a tile's values by the scores, and add them to the result."""
    kv, tiling, addresses = job.kv, job.tiling, scratch.rows
    block, count, value_dim = tile.block, tile.length, kv.v.width
    # All of a task's heads share the key ranges of its first.
    region = Region(later_head(block, 0, 0), tile.first, count, True, False)
    addends = with_marks(read_addends(job, scratch, region), job, scratch, region)
    if addends.hide_all:
        return
    list_stored(addresses, kv.v, kv, tile)
    if not job.in_place:
        copies = Matrix(scratch.values, tiling.value_pitch)
        stage_stored(copies, addresses, kv, scratch, tile, OF_V)
    scores = _rows_of(block, scratch.scores, tiling.tile_pitch)
    result = _rows_of(block, scratch.result, tiling.value_pitch)
    if to_logits(scores, job, scratch, region, addends, Matrix(scores.data, 0)):
        addresses = only_seen(scratch, addresses, scores, region)
    for row in range(block.rows):
        logits, sums = doubled(cut(scores, row, 0).data), cut(result, row, 0).data
        weigh_row(logits, count, sums, value_dim, scratch, block.scratch_row + row)
    if job.in_place:
        scale_columns(scores, addresses, kv, scratch, tile, OF_V)
    values = Rows(stored_pointer(scratch), addresses)
    whole = value_dim - _overhang(job, scratch)
    prefetching_product(
        result, scores, values, (block.rows, count, whole), True, upcoming
    )
    if whole < value_dim:
        # A last vector that ends with the head has sums of its own, after the others.
        for key in range(count):
            addresses[key] += (value_dim - lanes(result.data)) * itemsize(values.like)
        product(cut(result, 0, whole), scores, values, (block.rows, count, 1), True)


@inline
def _overhang(job: AttentionJob, scratch: AttentionScratch) -> int:
    """Count the channels of v that are read in place, and fill no whole vector."""
    channels: int = job.kv.v.width % lanes(scratch.result)
    return channels if job.in_place else 0


@inline
def _drop_overlap(result: Matrix, rows: int, width: int, overhang: int) -> None:
    for row in range(rows if overhang else 0):
        last = cut(result, row, width - overhang).data
        store(last, load(last + (lanes(last) - overhang), overhang))
