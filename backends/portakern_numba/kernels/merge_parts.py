"""Join the parts that ``merge_attention`` is given, where they lie.

A job has room for only so many arrays, so this reads them from NumPy's own objects.
"""

import numpy as np

from portakern_numba.jobs import (
    ARRAY_DATA,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    PART_WORDS,
    TUPLE_ITEMS,
    PartsJob,
    PartsScratch,
)
from portakern_numba.kernels.blocks import Block, head_of, query_of
from portakern_numba.kernels.merge import Place, joining
from portakern_numba.kernels.softmax import finish_rows
from portakern_numba.simd import (
    Pointer,
    address_of,
    inline,
    itemsize,
    rebase,
    stored_pointer,
)
from portakern_numba.simd.matrices import Matrix, row_of

# A part's words in `places`: for out and for lse, an address and then the strides.
_OUT, _OUT_STEP, _LSE = 0, 3, 4
_NO_REST = np.float32(0)  # Python's zero would widen the sum.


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
def _locate(described: Pointer, place: Place) -> int:
    address: int = described[0] + place[1] * described[1] + place[2] * described[2]
    return address


@inline
def _read_part(
    job: PartsJob, scratch: PartsScratch, part: int, place: Place
) -> tuple[float, float, Pointer]:
    words, like = scratch.places + part * PART_WORDS, stored_pointer(scratch)
    lse = rebase(scratch.result, _locate(words + _LSE, place))
    address, step = _locate(words + _OUT, place), words[_OUT_STEP]
    values = rebase(like, address)
    if step != itemsize(like):
        values = rebase(like, address_of(scratch.staging))
        for at in range(job.out.width):
            values[at] = rebase(like, address + at * step)[0]
    return lse[0], _NO_REST, values


_join_row = joining(_read_part)


def merge(job: PartsJob, scratch: PartsScratch, task: int) -> None:
    _, heads, q_len, _ = job.out.shape
    unit, index = divmod(task, job.blocks)
    batch, kv_head = divmod(unit, heads // job.group)
    first = index * job.rows
    rows = min(job.rows, job.group * q_len - first)
    block = Block(batch, kv_head, job.group, first, rows, 0)

    arrays = rebase(scratch.places, job.arrays + TUPLE_ITEMS)
    for part in range(job.parts):
        words = scratch.places + part * PART_WORDS
        _describe(words + _OUT, arrays[part], batch, job.batch_axes, 3)
        _describe(words + _LSE, arrays[job.parts + part], batch, job.batch_axes, 2)

    result = Matrix(scratch.result, job.pitch)
    for row in range(rows):
        place = batch, head_of(block, row), query_of(block, row)
        _join_row(row_of(result, row), job, scratch, row, place, job.parts)
    finish_rows(result, job, scratch, block)
