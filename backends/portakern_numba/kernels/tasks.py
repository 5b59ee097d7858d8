"""What one task of dense or sparse attention covers: its rows and its keys."""

from math import nan
from typing import Any, NamedTuple

from portakern_numba.jobs import AttentionJob, AttentionScratch
from portakern_numba.kernels.blocks import Block, list_keys
from portakern_numba.kernels.key_range import (
    find_ranges,
    seen_by_all,
    seen_by_any,
    share_of,
)
from portakern_numba.kernels.rows import locate
from portakern_numba.kernels.sorted_indices import sort_indices
from portakern_numba.simd import Pointer, Tensor, inline, routine


class Task(NamedTuple):
    block: Block  # of the first of ``tiling.heads`` key heads
    out_batch: int
    start: int
    stop: int
    common: tuple[int, int]  # a run of keys that are in every row's range
    initial_sum: float  # of each row's weights: NaN after a bad index, else 0


@inline
def plan_task(job: AttentionJob, scratch: AttentionScratch, task: int) -> Task:
    """Decode a task's number, and fill in its rows' key ranges."""
    indices: Any = job.indices
    _, q_heads, q_len, _ = job.q.shape
    kv_heads, size, splits = job.kv.k.shape[1], job.tiling.rows, job.tiling.splits
    group = q_heads // kv_heads
    # A block's rows share their keys, which in sparse attention only a query's do.
    run, runs = (group, q_len) if indices.address else (group * q_len, 1)
    rest, split = divmod(task, splits)
    blocks = (run + size - 1) // size
    index, rest = divmod(rest, job.q.shape[0] * kv_heads // job.tiling.heads * runs)
    rest, run_index = divmod(rest, runs)
    batch, kv_head = divmod(rest * job.tiling.heads, kv_heads)
    # Every head's last rows first: under a causal mask they are the longest tasks.
    offset = (blocks - 1 - index) * size
    first, rows = run_index * run + offset, min(size, run - offset)

    block = Block(batch, kv_head, group, first, rows, 0)
    find_ranges(scratch, job, block)
    start, stop = seen_by_any(scratch, block, 0, job.band.stop)
    start, stop = share_of(start, stop, split, splits)
    common, overshot = seen_by_all(scratch, block, start, stop), False
    if indices.address:
        stop, overshot = sort_indices(job, scratch, block, start, stop)
        start, common = 0, (0, stop)
    initial_sum = nan if overshot else 0.0
    return Task(block, batch * splits + split, start, stop, common, initial_sum)


@inline
def in_out(task: Task, block: Block) -> Block:
    """Find a block's rows in ``out``, which has a batch row for each split."""
    _, kv_head, group, first, rows, scratch_row = block
    return Block(task.out_batch, kv_head, group, first, rows, scratch_row)


@routine
def list_tile(
    addresses: Pointer,
    tensor: Tensor,
    job: AttentionJob,
    scratch: AttentionScratch,
    block: Block,
    keys: tuple[int, int],
) -> int:
    """List and count the rows of k or v in the tile that begins a run of keys."""
    first, stop = keys
    count = max(0, min(job.tiling.keys, stop - first))
    indices: Any = job.indices
    if indices.address:
        sorted_indices, stride = scratch.sorted_indices + first, tensor.strides[2]
        head = locate(tensor, block.batch, block.kv_head, 0)
        for key in range(count):
            addresses[key] = head + sorted_indices[key] * stride
    else:
        list_keys(addresses, tensor, block, first, count)
    return count
