"""Blocks of rows, where a *row* is one query of one head.

The rows of a key head are numbered query by query, so that all the heads of a
group share each read of their keys, and neighbouring rows see nearly the same keys.
"""

from typing import Any, NamedTuple

from portakern_numba import jobs
from portakern_numba.jobs import STEPS
from portakern_numba.kernels.rows import locate, read_rows
from portakern_numba.kernels.tile import scale
from portakern_numba.simd import (
    Pointer,
    Tensor,
    address_of,
    inline,
    itemsize,
    lanes,
    routine,
    store_steps,
)
from portakern_numba.simd.matrices import Matrix, Rows


class Block(NamedTuple):
    batch: int
    kv_head: int
    group: int  # query heads per key head
    first: int
    rows: int
    scratch_row: int  # where its first row is in the task's per-row scratch arrays


class Region(NamedTuple):
    """A block of rows against a run of keys: the coordinates of a matrix of scores."""

    block: Block
    first: int
    keys: int
    keys_in_lanes: bool  # The matrix is rows by keys. Else it is keys by rows.
    in_range: bool  # Every row's range is known to hold all of these keys.


@inline
def part_of(block: Block, row: int, most: int) -> Block:
    batch, kv_head, group, first, rows, scratch_row = block
    return Block(
        batch, kv_head, group, first + row, min(most, rows - row), scratch_row + row
    )


@inline
def later_head(block: Block, heads: int, scratch_row: int) -> Block:
    """Return the same rows of another key head."""
    batch, kv_head, group, first, rows, _ = block
    return Block(batch, kv_head + heads, group, first, rows, scratch_row)


count_blocks = inline(jobs.count_blocks)


@inline
def block_at(number: int, rows: int, run: int, size: int) -> tuple[int, int]:
    """Return the first row of one of `count_blocks`, and its length."""
    whole_runs, in_run = divmod(number, (run + size - 1) // size)
    first = whole_runs * run + in_run * size
    return first, min(size, run - in_run * size, rows - first)


@inline
def head_of(block: Block, row: int) -> int:
    return block.kv_head * block.group + (block.first + row) % block.group


@inline
def query_of(block: Block, row: int) -> int:
    return (block.first + row) // block.group


@inline
def next_row(block: Block, query: int, member: int) -> tuple[int, int]:
    """Step to the next row's query and place in its group, without dividing."""
    return (query + 1, 0) if member + 1 == block.group else (query, member + 1)


@routine
def list_rows(addresses: Pointer, tensor: Tensor, block: Block, column: int) -> None:
    """List where a block's rows of a ``(batch, q_heads, q_len, ...)`` array start."""
    query, member = divmod(block.first, block.group)
    _, head_stride, query_stride, _ = tensor.strides
    start = locate(tensor, block.batch, block.kv_head * block.group, query)
    start += column * tensor.step
    if block.group == 1:
        list_evenly(addresses, start, query_stride, block.rows)
        return
    for row in range(block.rows):
        addresses[row] = start + member * head_stride
        member += 1
        if member == block.group:
            start, member = start + query_stride, 0


@inline
def listed(addresses: Pointer, matrix: Matrix, rows: int) -> Rows:
    size = matrix.pitch * itemsize(matrix.data)
    list_evenly(addresses, address_of(matrix.data), size, rows)
    return Rows(matrix.data, addresses)


@inline
def padded_rows(scratch: Any, rows: int) -> Rows:
    """Fill up the listed rows to whole vectors, with a row of scratch."""
    for row in range(rows, rows + -rows % lanes(scratch.staging)):
        scratch.addresses[row] = address_of(scratch.staging)
    return Rows(scratch.staging, scratch.addresses)


@inline
def read_block(
    target: Matrix, tensor: Tensor, block: Block, addresses: Pointer, factor: float
) -> None:
    """Read and scale a block's rows of an array shaped like q."""
    list_rows(addresses, tensor, block, 0)
    read_rows(target, tensor, addresses, block.rows, tensor.width)
    for row in range(block.rows):
        scale(target.data + row * target.pitch, tensor.width, factor)


@inline
def list_keys(
    addresses: Pointer, tensor: Tensor, block: Block, first: int, count: int
) -> None:
    """List where a run of keys or values start."""
    start, stride = locate(tensor, block.batch, block.kv_head, first), tensor.strides[2]
    list_evenly(addresses, start, stride, count)


@inline
def list_evenly(addresses: Pointer, start: int, stride: int, count: int) -> None:
    """The list is rounded up to `STEPS`, which its padding must allow for."""
    for at in range(0, count, STEPS):
        store_steps(addresses + at, start + at * stride, stride)
