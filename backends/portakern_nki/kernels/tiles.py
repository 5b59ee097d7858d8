"""Tiles: cutting tensors into them, moving them, and multiplying them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import nki.isa as nisa
import nki.language as nl

Tensor: TypeAlias = Any
"""An NKI tensor in HBM, or a view of one."""
Tile: TypeAlias = Any
"""An NKI tensor on the chip. A *column* is a tile of shape ``(partitions, 1)``."""
DType: TypeAlias = Any
Operator: TypeAlias = Any

PARTITIONS = 128
BANK = 512  # float32 values in a PSUM bank, and so the width of one product


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    """Cut a range into runs of `size`, of which the last may be shorter."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def length(block: slice) -> int:
    return int(block.stop - block.start)


def within(part: slice, whole: slice) -> slice:
    """Count a block from the start of one that holds it."""
    return slice(part.start - whole.start, part.stop - whole.start)


def heads_first(x: Tensor, seq_major: bool) -> Tensor:
    """View a main array as ``(batch, heads, seq, dim)``."""
    return x.permute((0, 2, 1, 3)) if seq_major else x


def plane(x: Tensor, batch: int, head: int) -> Tensor:
    """Index the first two axes, either of which may broadcast."""
    return x[min(batch, x.shape[0] - 1), min(head, x.shape[1] - 1)]


def stretch(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast axes of size 1. On the chip, axis 0 cannot be one of them."""
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = x.broadcast(axis, size)
    return x


def empty(shape: Sequence[int], dtype: DType = nl.float32) -> Tile:
    return nl.ndarray(tuple(shape), dtype, buffer=nl.sbuf)


def full(shape: Sequence[int], value: float, dtype: DType = nl.float32) -> Tile:
    tile = empty(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def load(src: Tensor, dtype: DType = nl.float32) -> Tile:
    tile = empty(src.shape, dtype)
    nisa.dma_copy(dst=tile, src=src)
    return tile


def copy(src: Tile, dtype: DType = nl.float32) -> Tile:
    tile = empty(src.shape, dtype)
    nisa.tensor_copy(dst=tile, src=src)
    return tile


def combine(left: Tile, op: Operator, right: Tile | float, dst: Tile = None) -> Tile:
    """Compute ``left op right``, where `right` is a tile, a column or a constant."""
    dst = empty(left.shape) if dst is None else dst
    if isinstance(right, int | float) or right.shape[1:] == (1,):
        nisa.tensor_scalar(dst=dst, data=left, op0=op, operand0=right)
    else:
        nisa.tensor_tensor(dst=dst, data1=left, data2=right, op=op)
    return dst


def update(tile: Tile, op: Operator, operand: Tile | float) -> None:
    combine(tile, op, operand, dst=tile)


def scale_add(dst: Tile, data: Tile, factor: Tile | float, addend: Tile) -> None:
    """Write ``data * factor + addend``, where `factor` is a column or a constant."""
    nisa.scalar_tensor_tensor(
        dst=dst,
        data=data,
        op0=nl.multiply,
        operand0=factor,
        op1=nl.add,
        operand1=addend,
    )


def reduce_last(data: Tile, op: Operator, dst: Tile = None) -> Tile:
    """Reduce the last axis of a tile, to a column if it is the only free one."""
    if dst is None:
        dst = empty(data.shape[:-1] if len(data.shape) > 2 else (data.shape[0], 1))
    nisa.tensor_reduce(dst=dst, op=op, data=data, axis=len(data.shape) - 1)
    return dst


def reciprocal(data: Tile) -> Tile:
    dst = empty(data.shape)
    nisa.reciprocal(dst=dst, data=data)
    return dst


def product(left: Sequence[Tile], right: Sequence[Tile]) -> Tile:
    """Compute ``left.T @ right`` of two stacks, into one bank of PSUM."""
    dst = nl.ndarray((left[0].shape[1], right[0].shape[1]), nl.float32, buffer=nl.psum)
    for step, (stationary, moving) in enumerate(zip(left, right, strict=True)):
        nisa.nc_matmul(
            dst=dst, stationary=stationary, moving=moving, accumulate=step > 0
        )
    return dst


def add_product(
    acc: Tile, left: Sequence[Tile], right: Sequence[Tile], factor: Tile | float = 1.0
) -> None:
    """Set `acc`, which may have any width, to ``acc * factor + left.T @ right``.

    It stays in SBUF: before Trn3, a matmul cannot add to PSUM that was rescaled.
    """
    for columns in blocks(acc.shape[1], BANK):
        part = acc[:, columns]
        addend = product(left, [tile[:, columns] for tile in right])
        scale_add(part, part, factor, addend)


def operand_dtype(*tensors: Tensor) -> DType:
    """Choose the dtype in which tensors enter products, so that none is rounded."""
    dtype = tensors[0].dtype
    return dtype if all(tensor.dtype == dtype for tensor in tensors) else nl.float32
