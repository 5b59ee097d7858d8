"""The sums of a register tile, and the instructions that add products to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from portakern_numba.simd.bfloat16 import emit_block_product, emit_dot
from portakern_numba.simd.compiler import INT32, WORD
from portakern_numba.simd.matrices import Operand, Paired
from portakern_numba.simd.pointer import emit_element, emit_load
from portakern_numba.simd.vector import constant, emit_fma, repeat, shuffle, vector_ir
from portakern_numba.target import TARGET


class Tile(NamedTuple):
    """A part of ``a @ b``."""

    a: Operand
    b: Operand
    rows: list[Any]
    column: Any
    vectors: int


def zeroed_sums(builder: Any, like: Any, rows: int, columns: int) -> list[list[Any]]:
    zero = constant(vector_ir(like), 0.0)
    return [
        [cgutils.alloca_once_value(builder, zero) for _ in range(columns)]
        for _ in range(rows)
    ]


def add_outer_product(
    builder: Any,
    sums: list[list[Any]],
    left: Callable[[int], Any],
    right: Callable[[int], Any],
    multiply_add: Callable[..., Any] = emit_fma,
) -> None:
    """Add ``left(i) * right(j)`` to ``sums[i][j]``, loading each operand once."""

    def add(a: Any, b: Any, total: Any) -> None:
        builder.store(multiply_add(builder, a, b, builder.load(total)), total)

    # Only the shorter side fits in the registers that the sums leave free.
    if len(sums) < len(sums[0]):
        held = [left(i) for i in range(len(sums))]
        for j, totals in enumerate(zip(*sums, strict=True)):
            passing = right(j)
            for total, vector in zip(totals, held, strict=True):
                add(vector, passing, total)
    else:
        held = [right(j) for j in range(len(sums[0]))]
        for i, row in enumerate(sums):
            passing = left(i)
            for total, vector in zip(row, held, strict=True):
                add(passing, vector, total)


class LaneSums:
    """A step repeats elements of `a` against a row of `b`: floats, or pairs."""

    depth = 1  # of a step, in rows of `b`

    def __init__(self, builder: Any, tile: Tile) -> None:
        self.builder, self.tile = builder, tile
        self.sums = zeroed_sums(builder, tile.b.kind, len(tile.rows), tile.vectors)

    def step(self, k: Any) -> None:
        builder, (a, b, rows, column, vectors) = self.builder, self.tile
        b_row = b.vectors(k, column, vectors)
        add_outer_product(
            builder,
            self.sums,
            lambda i: repeat(builder, emit_element(builder, a.at(rows[i], k)), b.lanes),
            lambda j: emit_load(builder, b_row[j], b.lanes),
            emit_dot if b.form is Paired else emit_fma,
        )

    def finish(self, depth: Any) -> list[list[Any]]:
        """Return the variables that hold each row's vectors."""
        return self.sums


class BlockSums:
    """A register holds 2 x 2 sums, and a step takes two rows of pairs: for Arm."""

    depth = 2

    def __init__(self, builder: Any, tile: Tile) -> None:
        self.builder, self.tile = builder, tile
        height = (len(tile.rows) + 1) // 2
        self.sums = zeroed_sums(builder, tile.b.kind, height, 2 * tile.vectors)

    def step(self, index: Any, depth: int = 2) -> None:
        builder, (a, b, rows, column, vectors) = self.builder, self.tile
        first = builder.shl(index, WORD(1))
        ks = [builder.add(first, WORD(n)) for n in range(depth)]
        b_rows = [b.vectors(k, column, vectors) for k in ks]
        zeros = constant(vector_ir(b.kind), 0.0)

        def two_rows(i: int) -> Any:
            block = zeros
            for place, row in enumerate(rows[2 * i : 2 * i + 2]):
                for lane, k in enumerate(ks, 2 * place):
                    pair = emit_element(builder, a.at(row, k))
                    block = builder.insert_element(block, pair, INT32(lane))
            return block

        def two_columns(j: int) -> Any:
            upper = emit_load(builder, b_rows[0][j // 2], 4)
            lower = emit_load(builder, b_rows[1][j // 2], 4) if depth == 2 else zeros
            return shuffle(builder, upper, lower, [j % 2 * 2 + n for n in (0, 4, 1, 5)])

        add_outer_product(builder, self.sums, two_rows, two_columns, emit_block_product)

    def finish(self, depth: Any) -> list[list[Any]]:
        builder, tile = self.builder, self.tile
        with builder.if_then(builder.trunc(depth, ir.IntType(1))):
            self.step(builder.lshr(depth, WORD(1)), depth=1)
        by_row = zeroed_sums(builder, tile.b.kind, len(tile.rows), tile.vectors)
        for i, totals in enumerate(by_row):
            order = [i % 2 * 2 + n for n in (0, 1, 4, 5)]
            for j, total in enumerate(totals):
                left, right = map(builder.load, self.sums[i // 2][2 * j : 2 * j + 2])
                builder.store(shuffle(builder, left, right, order), total)
        return by_row


def sums_of(builder: Any, tile: Tile) -> LaneSums | BlockSums:
    in_blocks = tile.b.form is Paired and TARGET.pair_product == "bfmmla"
    return (BlockSums if in_blocks else LaneSums)(builder, tile)
