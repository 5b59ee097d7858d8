"""Stacks: a matrix of more than 128 rows, as a list of tiles of 128 and a last one.

Up to four tiles of a stack share an allocation, so one instruction moves them all.
"""

from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import keep_rows
from portakern_nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    DType,
    Tensor,
    Tile,
    blocks,
    copy,
    empty,
    length,
    load,
)


def load_stack(src: Tensor, dtype: DType, flags: Tensor | None = None) -> list[Tile]:
    """Load ``(rows, n)``, and zero the rows whose flag is 0."""
    stack = []
    for run in _runs(src.shape[0]):
        kept = None if flags is None else load(_side_by_side(flags[run]))
        tiles = keep_rows(load(_side_by_side(src[run]), dtype), kept)
        stack += [tiles[:, index] for index in range(tiles.shape[1])]
    return stack


def transpose(stack: Sequence[Tile]) -> list[Tile]:
    """Transpose a stack of up to 512 rows, giving another stack."""
    if len(stack) == 1:
        return _transpose_tile(stack[0])
    rows, dtype = sum(tile.shape[0] for tile in stack), stack[0].dtype
    transposed = []
    for columns in blocks(stack[0].shape[1], PARTITIONS):
        flipped = nl.ndarray((length(columns), rows), dtype, buffer=nl.psum)
        for tile, place in zip(stack, blocks(rows, PARTITIONS), strict=True):
            _flip(flipped[:, place], tile[:, columns])
        transposed.append(copy(flipped, dtype))
    return transposed


def _transpose_tile(tile: Tile) -> list[Tile]:
    rows, transposed = tile.shape[0], []
    for run in _runs(tile.shape[1]):
        parts = blocks(run.stop, PARTITIONS, run.start)
        shape = length(parts[0]), len(parts)
        # A whole pitch keeps each part aligned in PSUM, however few the rows.
        flipped = nl.ndarray((*shape, PARTITIONS), tile.dtype, buffer=nl.psum)
        for index, columns in enumerate(parts):
            _flip(flipped[:, index, :rows], tile[:, columns])
        strips = empty((*shape, rows), tile.dtype)
        nisa.tensor_copy(dst=strips, src=flipped[:, :, :rows])
        transposed += [strips[:, index] for index in range(len(parts))]
    return transposed


def _flip(dst: Tile, data: Tile) -> None:
    nisa.nc_transpose(dst=dst, data=data, engine=nisa.engine.tensor)


def _runs(rows: int) -> list[slice]:
    """Cut rows into runs of up to four whole tiles, and then a ragged tile."""
    whole = rows - rows % PARTITIONS
    return blocks(whole, BANK) + blocks(rows, PARTITIONS, whole)


def _side_by_side(run: Tensor) -> Tensor:
    """View one of the `_runs` as ``(partitions, tiles, n)``."""
    rows = min(run.shape[0], PARTITIONS)
    return run.reshape_dim(0, (run.shape[0] // rows, rows)).permute((1, 0, 2))
