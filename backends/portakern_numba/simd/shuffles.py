"""Operations that move data between the lanes of vectors."""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from portakern_numba.simd.compiler import INT32, Value, primitive
from portakern_numba.simd.conversions import narrow_operand, narrow_pairs, widen_pairs
from portakern_numba.simd.matrices import Operand, counting
from portakern_numba.simd.pointer import (
    emit_load,
    emit_store,
    load_stored,
    store_stored,
)
from portakern_numba.simd.vector import (
    FLOATS,
    VectorType,
    emit_maximum,
    shuffle,
    vector_ir,
    vector_like,
)


def _scalar_like(vector: Any) -> Any:
    return getattr(types, vector.acc_dtype)


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low = shuffle(builder, vector, vector, list(range(half)))
        high = shuffle(builder, vector, vector, list(range(half, 2 * half)))
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


@primitive(_scalar_like)
def lane_sum(builder: Any, vector: Value) -> Any:
    return _reduce(builder, vector.ir, builder.fadd)


@primitive(_scalar_like)
def lane_max(builder: Any, vector: Value) -> Any:
    return _reduce(builder, vector.ir, lambda a, b: emit_maximum(builder, a, b))


def _two_registers(pointer: Value) -> Value:
    return Value(pointer.type.doubled(), pointer.ir)


@primitive(lambda like, _: types.UniTuple(vector_like(like), 2))
def load_pairs(builder: Any, pointer: Value, count: Value) -> Any:
    """Load ``a0 b0 a1 b1 ...``, up to `count` elements, as the vectors a and b."""
    raw = load_stored(builder, _two_registers(pointer), count)
    kind = pointer.type
    return cgutils.pack_array(
        builder, widen_pairs(builder, raw, kind.stored, kind.acc_dtype)
    )


@primitive(lambda *_: types.none)
def store_pairs(builder: Any, pointer: Value, a: Value, b: Value, count: Value) -> None:
    """Do the opposite of `load_pairs`."""
    raw = narrow_pairs(builder, a.ir, b.ir, pointer.type.stored)
    store_stored(builder, _two_registers(pointer), raw, count)


@primitive(vector_like)
def pair_vectors(builder: Any, first: Value, second: Value) -> Any:
    """Round two vectors to one of bfloat16 pairs, lane by lane."""
    halves = narrow_pairs(builder, first.ir, second.ir, "bfloat16", may_flush=True)
    return builder.bitcast(halves, first.ir.type)


def _halved(vector: VectorType) -> VectorType:
    return VectorType(vector.acc_dtype, vector.lanes // 2)


@primitive(_halved)
def pair_lanes(builder: Any, vector: Value) -> Any:
    """Round neighbouring lanes to bfloat16 pairs, which fill half as many."""
    halves = narrow_operand(builder, vector.ir)
    return builder.bitcast(halves, vector_ir(_halved(vector.type)))


def _trade(builder: Any, upper: Any, lower: Any, size: int) -> tuple[Any, Any]:
    """Swap `upper`'s odd runs of `size` lanes with `lower`'s even ones."""
    count = upper.type.count
    evens = [lane - size + count if lane & size else lane for lane in range(count)]
    odds = [lane + size for lane in evens]
    return shuffle(builder, upper, lower, evens), shuffle(builder, upper, lower, odds)


def _group_size(vector: Any) -> int:
    """Count the lanes in 16 bytes, within which shuffles take one instruction."""
    return 2 if vector.type.element == FLOATS["float64"] else 4


def _zip_groups(builder: Any, first: Any, second: Any) -> list[Any]:
    """Interleave two vectors' groups: their lower halves, and their upper ones."""
    count, size = first.type.count, _group_size(first)
    lower = [
        lane - lane % size + lane % size // 2 + lane % 2 * count
        for lane in range(count)
    ]
    upper = [lane + size // 2 for lane in lower]
    return [shuffle(builder, first, second, order) for order in (lower, upper)]


def _transpose_groups(builder: Any, rows: list[Any]) -> list[Any]:
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [row for pair in pairs for row in _zip_groups(builder, *pair)]
    return rows


@primitive(lambda *_: types.none)
def transpose_square(
    builder: Any, target: Value, source: Value, row: Value, column: Value
) -> None:
    """Copy ``lanes x lanes`` elements of a matrix, from ``(row, column)`` on."""
    into, out_of = Operand(builder, target), Operand(builder, source)
    count = out_of.lanes
    rows = [
        emit_load(builder, out_of.at(i, column.ir), count)
        for i in counting(builder, row.ir, count)
    ]
    size, group = count, _group_size(rows[0])
    while (size := size // 2) >= group:
        for i in range(count):
            if not i & size:
                rows[i], rows[i + size] = _trade(builder, rows[i], rows[i + size], size)
    for i in range(0, count, group):
        rows[i : i + group] = _transpose_groups(builder, rows[i : i + group])
    places = [into.at(j, row.ir) for j in counting(builder, column.ir, count)]
    for place, vector in zip(places, rows, strict=True):
        emit_store(builder, place, vector)


def emit_sums(builder: Any, vectors: list[Any]) -> Any:
    """Sum each of 4, 8 or 16 vectors, into one lane of the result."""
    wanted, size = len(vectors), 1

    def halves(first: Any, second: Any) -> Sequence[Any]:
        # Adding neighbours would become x86's horizontal add, which is slow.
        if size == 1:
            return _zip_groups(builder, first, second)
        return _trade(builder, first, second, size)

    while len(vectors) > 1 and size < vectors[0].type.count:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(*halves(*pair)) for pair in pairs]
        size *= 2
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            shuffle(builder, a, b, list(range(2 * a.type.count))) for a, b in pairs
        ]
    (sums,) = vectors
    while (half := sums.type.count // 2) >= wanted:
        low = shuffle(builder, sums, sums, list(range(half)))
        sums = builder.fadd(
            low, shuffle(builder, sums, sums, list(range(half, 2 * half)))
        )
    return sums


@primitive(lambda *_: types.none)
def store_sums(builder: Any, pointer: Value, *vectors: Value) -> None:
    """Store the sum of each vector's lanes. See `emit_sums`."""
    emit_store(builder, pointer, emit_sums(builder, [x.ir for x in vectors]))
