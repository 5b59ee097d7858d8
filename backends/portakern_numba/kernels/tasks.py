"""What one task of dense or sparse attention covers: its rows and its keys."""

from math import nan
from typing import Any, NamedTuple

from portakern_numba.jobs import AttentionJob, AttentionScratch, Listed
from portakern_numba.kernels.blocks import Block, block_at, count_blocks
from portakern_numba.kernels.key_range import (
    find_ranges,
    seen_by_all,
    seen_by_any,
    share_of,
)
from portakern_numba.kernels.lists import (
    Share,
    Walk,
    chosen_keys,
    follow_list,
    sharing_queries,
)
from portakern_numba.kernels.pages import Keys
from portakern_numba.kernels.rows import locate
from portakern_numba.simd import inline, rebase


class Task(NamedTuple):
    block: Block  # of the first of ``tiling.heads`` key heads
    out_batch: int
    out_first: int
    start: int
    stop: int
    common: tuple[int, int]  # a run of keys that are in every row's range
    initial_sum: float  # of each row's weights: NaN after a bad index, else 0


@inline
def plan_task(job: AttentionJob, scratch: AttentionScratch, task: int) -> Task:
    """Decode a task's number, and fill in its rows' key ranges."""
    kv_heads, splits = job.kv.k.shape[1], job.tiling.splits
    rest, split = divmod(task, splits)
    kv_head, (batch, first, rows, out_batch, out_first) = _find_block(
        job, scratch, rest
    )
    block = Block(batch, kv_head, job.q.shape[1] // kv_heads, first, rows, 0)
    find_ranges(scratch, job, block)
    start, stop = seen_by_any(scratch, block, 0, job.band.stop)
    start, stop = share_of(start, stop, split, splits)
    start, stop, overshot = follow_list(
        Walk(start, stop, False), job, scratch, block, Share(split, splits), Share(0, 1)
    )
    common = seen_by_all(scratch, block, start, stop)
    initial_sum = nan if overshot else 0.0
    out_batch = out_batch * splits + split
    return Task(block, out_batch, out_first, start, stop, common, initial_sum)


@inline
def _find_block(
    job: AttentionJob, scratch: AttentionScratch, number: int
) -> tuple[int, Listed]:
    """Return a task's first key head, and its rows."""
    listed: Any = job.blocks
    batch_size, q_heads, q_len, _ = job.q.shape
    kv_heads, heads, size = job.kv.k.shape[1], job.tiling.heads, job.tiling.rows
    if listed.address:
        index, kv_head = divmod(number * heads, kv_heads)
        at = rebase(scratch.starts, locate(listed, index, 0, 0))
        return kv_head, Listed(at[0], at[1], at[2], at[3], at[4])

    group = q_heads // kv_heads
    rows, run = group * q_len, group * sharing_queries(q_len, job)
    blocks = count_blocks(rows, run, size)
    if run < rows:  # A head at a time, so that its lists find their keys in the cache.
        chain, index = divmod(number, blocks)
    else:
        index, chain = divmod(number, batch_size * kv_heads // heads)
    batch, kv_head = divmod(chain * heads, kv_heads)
    # The last rows first: under a causal mask they are the longest tasks.
    first, length = block_at(blocks - 1 - index, rows, run, size)
    return kv_head, Listed(batch, first, length, batch, first)


@inline
def in_out(task: Task, block: Block) -> Block:
    """Find a task's rows in ``out``, which has a batch row for each split."""
    _, kv_head, group, _, rows, scratch_row = block
    return Block(task.out_batch, kv_head, group, task.out_first, rows, scratch_row)


@inline
def tile_at(job: Any, scratch: Any, block: Block, first: int, stop: int) -> Keys:
    """Return the tile that begins a run of keys, or of places in a list."""
    count = max(0, min(job.tiling.keys, stop - first))
    return Keys(block, first, count, chosen_keys(job, scratch))
