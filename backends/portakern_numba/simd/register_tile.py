"""Emit the two innermost loops, which keep a small block of sums in registers.

They are generated, not written in Numba, because each comes in a dozen sizes.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from portakern_numba.jobs import CACHE_LINE, ITEMSIZE
from portakern_numba.simd.compiler import INT32, WORD, Value, primitive
from portakern_numba.simd.matrices import Matrix, Operand, Paired, Rows, counting
from portakern_numba.simd.pointer import advance, emit_load, emit_prefetch, emit_store
from portakern_numba.simd.prefetching import Prefetcher
from portakern_numba.simd.shuffles import emit_sums
from portakern_numba.simd.sums import (
    BlockSums,
    LaneSums,
    Tile,
    add_outer_product,
    sums_of,
    zeroed_sums,
)
from portakern_numba.simd.vector import as_vectors, repeat, shuffle
from portakern_numba.target import TARGET

TILE_ROWS = 6
SUM_REGISTERS = TILE_ROWS * TARGET.panel_vectors
MOST_VECTORS = 8
DOT_ROWS, DOT_KEYS = 4, 4

# The steps in an iteration of a full tile's loop, and the bytes that it prefetches.
_ITERATION_STEPS, _ITERATION_BYTES = 4, 2 * CACHE_LINE


class Strip(NamedTuple):
    """Tiles of one size, one below the other. Each fits in `SUM_REGISTERS`."""

    first_row: int
    row_stop: int
    column: int
    height: int
    vectors: int  # a power of two


def _switch(
    builder: Any, key: Any, cases: Iterable[tuple[int, Callable[[], None]]]
) -> None:
    after = builder.append_basic_block()
    switch = builder.switch(key, after)
    for value, emit in cases:
        case = builder.append_basic_block()
        switch.add_case(value, case)
        builder.position_at_end(case)
        emit()
        builder.branch(after)
    builder.position_at_end(after)


def _unrolled_loop(
    builder: Any,
    depth: Any,
    step: Callable[[Any], None],
    steps: int,
    prefetch: Callable[[], None] = lambda: None,
) -> None:
    """Emit `depth` steps, unrolled into iterations that each begin with a prefetch."""
    unrolled = builder.and_(depth, WORD(-steps))
    with cgutils.for_range_slice(builder, WORD(0), unrolled, WORD(steps)) as (first, _):
        prefetch()
        for k in counting(builder, first, steps):
            step(k)
    if steps > 1:
        with cgutils.for_range(builder, depth, start=unrolled) as loop:
            step(loop.index)


def _vector_bytes(operand: Operand) -> int:
    size: int = operand.lanes * ITEMSIZE[operand.kind.stored]
    return size


@primitive(lambda *arguments: arguments[-1])
def multiply_strip(builder: Any, *args: Value) -> Any:
    """``multiply_strip(c, a, b, strip, depth, accumulate, upcoming) -> upcoming``

    Set, or add to, a `Strip` of ``c = a @ b``. Each step repeats scalars of `a`
    against a row of `b`. If `b` is `Paired`, they are pairs, and a step counts twice.

    If `b` is `Rows`, it streams from memory, and as much is prefetched as is read.
    """
    c, a, b = (Operand(builder, matrix) for matrix in args[:3])
    first, stop, column, height, width = cgutils.unpack_tuple(builder, args[3].ir)
    depth, accumulate, prefetcher = args[4].ir, args[5].ir, Prefetcher(builder, args[6])

    if b.form is Paired:
        depth = builder.lshr(builder.add(depth, WORD(1)), WORD(1))

    def sum_over_depth(sums: LaneSums | BlockSums, rows: int, vectors: int) -> None:
        count = builder.udiv(depth, WORD(sums.depth))
        repeat_by = partial(_unrolled_loop, builder, count, sums.step)
        steps = _ITERATION_STEPS // sums.depth
        if b.form is Rows:
            read = vectors * _vector_bytes(b)
            steps = 2 if read < _ITERATION_BYTES else 1
            repeat_by(steps, partial(prefetcher.fetch, steps * read))
        elif rows >= TILE_ROWS - 1 and vectors == TARGET.panel_vectors:
            # Most of the time is spent here, so it pays not to ask in every iteration.
            with builder.if_else(prefetcher.has_more()) as (busy, idle):
                with busy:
                    repeat_by(steps, partial(prefetcher.fetch, _ITERATION_BYTES))
                with idle:
                    repeat_by(steps)
        elif rows == TILE_ROWS:
            # With few queries, k is read faster than memory gives it unasked.
            repeat_by(steps, partial(prefetcher.fetch, _ITERATION_BYTES))
        else:
            repeat_by(1)

    def emit_tile(row: Any, rows: int, vectors: int) -> None:
        indices = counting(builder, row, rows)
        sums = sums_of(builder, Tile(a, b, indices, column, vectors))
        if a.form is Matrix and b.form is not Rows:  # dk and dv, which are in no cache
            with builder.if_then(accumulate):
                for i in indices:
                    for place in c.vectors(i, column, vectors):
                        emit_prefetch(builder, builder.ptrtoint(place.ir, WORD))
        sum_over_depth(sums, rows, vectors)
        cells = [
            cell
            for i, totals in zip(indices, sums.finish(depth), strict=True)
            for cell in zip(c.vectors(i, column, vectors), totals, strict=True)
        ]
        if b.form is Paired:
            (factor,) = as_vectors(builder, b.parts[2], like=c.kind)
            for _, total in cells:
                builder.store(builder.fmul(builder.load(total), factor), total)
        # Adding the old value last sums in two levels, which loses fewer digits.
        with builder.if_then(accumulate):
            for place, total in cells:
                old = emit_load(builder, place, c.lanes)
                builder.store(builder.fadd(builder.load(total), old), total)
        for place, total in cells:
            emit_store(builder, place, builder.load(total))

    def emit(rows: int, vectors: int) -> None:
        with cgutils.for_range_slice(builder, first, stop, WORD(rows)) as (row, _):
            emit_tile(row, rows, vectors)

    cases = [
        (vectors * TILE_ROWS + rows, partial(emit, rows, vectors))
        for rows in range(1, TILE_ROWS + 1)
        for vectors in (1, 2, 4, MOST_VECTORS)
        if rows * vectors <= SUM_REGISTERS
    ]
    _switch(builder, builder.add(builder.mul(width, WORD(TILE_ROWS)), height), cases)
    return prefetcher.remaining()


@primitive(lambda *arguments: arguments[-1])
def dot_strip(builder: Any, *args: Value) -> Any:
    """``dot_strip(c, a, b, (height, depth, keys), upcoming) -> upcoming``

    Set ``c = a @ b.T``, where `a` has at most `DOT_ROWS` rows, and those of `b` are
    rounded up to `DOT_KEYS`. Vectors run along `depth`, which must hold a whole one.
    As much is prefetched as is read of `b`.
    """
    c, a, b = (Operand(builder, matrix) for matrix in args[:3])
    height, depth, key_count = cgutils.unpack_tuple(builder, args[3].ir)
    prefetcher = Prefetcher(builder, args[4])
    vectors, rest = (x(depth, WORD(c.lanes)) for x in (builder.udiv, builder.urem))

    def emit_tile(rows: int, first_key: Any, keys: int) -> None:
        sums = zeroed_sums(builder, c.kind, rows, keys)
        a_rows = [a.at(WORD(i), WORD(0)) for i in range(rows)]
        b_rows = [b.at(j, WORD(0)) for j in counting(builder, first_key, keys)]

        def add_products(at: Any, is_new: Any = None) -> None:
            def read(starts: list[Value], n: int) -> Any:
                vector = emit_load(builder, advance(builder, starts[n], at), c.lanes)
                if is_new is None:
                    return vector
                return builder.select(is_new, vector, ir.Constant(vector.type, None))

            add_outer_product(
                builder, sums, partial(read, a_rows), partial(read, b_rows)
            )

        def step(vector: Any) -> None:
            add_products(builder.mul(vector, WORD(c.lanes)))

        prefetch = partial(prefetcher.fetch, 2 * keys * _vector_bytes(b))
        _unrolled_loop(builder, vectors, step, 2, prefetch)
        with builder.if_then(builder.icmp_unsigned("!=", rest, WORD(0)), likely=False):
            # The last vector overlaps the one before it, so as not to pass the end.
            from_end = ir.Constant(
                ir.VectorType(INT32, c.lanes), [*range(c.lanes)][::-1]
            )
            count = repeat(builder, builder.trunc(rest, INT32), c.lanes)
            is_new = builder.icmp_unsigned("<", from_end, count)
            add_products(builder.sub(depth, WORD(c.lanes)), is_new)

        totals = [builder.load(total) for row in sums for total in row]
        spare = (1 << (len(totals) - 1).bit_length()) - len(totals)
        dots = emit_sums(builder, totals + [ir.Constant(totals[0].type, None)] * spare)
        for i in range(rows):
            of_row = shuffle(builder, dots, dots, [*range(i * keys, (i + 1) * keys)])
            emit_store(builder, c.at(WORD(i), first_key), of_row)

    def emit(rows: int) -> None:
        keys = DOT_KEYS if rows * DOT_KEYS <= SUM_REGISTERS else DOT_KEYS // 2
        with cgutils.for_range_slice(builder, WORD(0), key_count, WORD(keys)) as loop:
            emit_tile(rows, loop[0], keys)

    _switch(builder, height, [(n, partial(emit, n)) for n in range(1, DOT_ROWS + 1)])
    return prefetcher.remaining()
