"""Join the parts that ``merge_attention`` is given, where they lie.

A job has room for only so many arrays, so this reads them from NumPy's own objects.
"""

from portakern_numba.jobs import (
    ARRAY_DATA,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    TUPLE_ITEMS,
    PartsJob,
    PartsScratch,
)
from portakern_numba.kernels.blocks import Block, list_rows, next_row
from portakern_numba.kernels.merge import sum_parts, weigh_parts
from portakern_numba.kernels.rows import BLANK
from portakern_numba.kernels.softmax import finish_softmax
from portakern_numba.simd import (
    Pointer,
    address_of,
    doubled,
    inline,
    itemsize,
    rebase,
    stored_pointer,
)


@inline
def _describe(
    into: Pointer, array: int, batch: int, batch_axes: int, axes: int
) -> None:
    """Note where a batch row of an array starts, and its last `axes` strides."""
    shape = rebase(into, rebase(into, array + ARRAY_SHAPE)[0])
    strides = rebase(into, rebase(into, array + ARRAY_STRIDES)[0])
    into[0] = rebase(into, array + ARRAY_DATA)[0]
    for axis in range(batch_axes - 1, -1, -1):
        batch, index = divmod(batch, shape[axis])
        into[0] += index * strides[axis]
    for axis in range(axes):
        into[1 + axis] = strides[batch_axes + axis]


@inline
def _list_part(job: PartsJob, scratch: PartsScratch, block: Block, part: int) -> None:
    """Fill in a part's `values` and `weights` for each row, as `weigh_parts` wants."""
    out, lse = scratch.out_place, scratch.lse_place
    arrays = rebase(out, job.arrays + TUPLE_ITEMS)
    _describe(out, arrays[part], block.batch, job.batch_axes, 3)
    _describe(lse, arrays[job.parts + part], block.batch, job.batch_axes, 2)
    scratch.steps[part], scratch.rests[part] = out[3], 0.0
    query, member = divmod(block.first, block.group)
    for at in range(part, block.rows * job.parts, job.parts):
        head = block.kv_head * block.group + member
        scratch.values[at] = out[0] + head * out[1] + query * out[2]
        address = lse[0] + head * lse[1] + query * lse[2]
        scratch.weights[at] = rebase(scratch.weights, address)[0]
        query, member = next_row(block, query, member)


@inline
def _close_gaps(job: PartsJob, scratch: PartsScratch, row: int) -> None:
    """Copy the values of a row that are not contiguous, and list the copies."""
    values, like = scratch.values + row * job.parts, stored_pointer(scratch)
    for part in range(job.parts):
        address, step = values[part], scratch.steps[part]
        if step != itemsize(like) and address != BLANK:
            values[part] = address_of(scratch.staging + part * job.out.width)
            for at in range(job.out.width):
                rebase(like, values[part])[at] = rebase(like, address + at * step)[0]


def merge(job: PartsJob, scratch: PartsScratch, task: int) -> None:
    _, heads, q_len, width = job.out.shape
    unit, index = divmod(task, job.blocks)
    batch, kv_head = divmod(unit, heads // job.group)
    first = index * job.rows
    rows = min(job.rows, job.group * q_len - first)
    block = Block(batch, kv_head, job.group, first, rows, 0)
    for part in range(job.parts):
        _list_part(job, scratch, block, part)
    for row in range(rows):
        weigh_parts(scratch, row, job.parts)
    finish_softmax(job, scratch, block)
    list_rows(scratch.addresses, job.out, block, 0)
    for row in range(rows):
        _close_gaps(job, scratch, row)
        out = doubled(rebase(stored_pointer(scratch), scratch.addresses[row]))
        sum_parts(out, scratch, row, job.parts, width)
