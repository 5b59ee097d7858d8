"""A Numba type for a raw pointer, with loads that widen and stores that round.

``p + n`` moves by elements, ``p[i]`` is one element, and `load` and `store` move
a vector. Nothing needs to be aligned, and nothing is checked.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from portakern_numba.jobs import ITEMSIZE, STEPS
from portakern_numba.simd.compiler import (
    ADDRESS,
    INT32,
    WORD,
    Value,
    call_llvm,
    primitive,
)
from portakern_numba.simd.conversions import STORED, narrow, widen
from portakern_numba.simd.vector import (
    LanesType,
    as_scalar,
    as_vectors,
    constant,
    model_as,
    repeat,
    shuffle,
    vector_like,
)
from portakern_numba.target import TARGET

Pointer: TypeAlias = Any

_INTEGERS = ("int32", "int64")


class PointerType(LanesType):
    """Points at elements of dtype `stored`."""

    def __init__(self, stored: str, acc_dtype: str, lanes: int | None = None) -> None:
        self.stored = stored
        super().__init__(acc_dtype, lanes or TARGET.lanes(acc_dtype), f", {stored}")

    def doubled(self) -> "PointerType":
        return PointerType(self.stored, self.acc_dtype, 2 * self.lanes)


model_as(PointerType, lambda _: ADDRESS)


def advance(builder: Any, pointer: Value, elements: Any) -> Value:
    step = builder.mul(elements, WORD(ITEMSIZE[pointer.type.stored]))
    return Value(pointer.type, builder.gep(pointer.ir, [step]))


def _typed(builder: Any, pointer: Value, count: int) -> Any:
    raw = ir.VectorType(STORED[pointer.type.stored], count)
    return builder.bitcast(pointer.ir, raw.as_pointer()), raw


def emit_load(builder: Any, pointer: Value, count: int) -> Any:
    raw = builder.load(_typed(builder, pointer, count)[0], align=1)
    if pointer.type.stored in _INTEGERS:
        return builder.sext(raw, ir.VectorType(WORD, count))
    return widen(builder, raw, pointer.type.stored, pointer.type.acc_dtype)


def emit_element(builder: Any, pointer: Value) -> Any:
    return builder.extract_element(emit_load(builder, pointer, 1), INT32(0))


def emit_store(builder: Any, pointer: Value, vector: Any) -> None:
    address, raw = _typed(builder, pointer, vector.type.count)
    if pointer.type.stored in _INTEGERS:
        builder.store(builder.trunc(vector, raw), address, align=1)
    else:
        builder.store(narrow(builder, vector, pointer.type.stored), address, align=1)


def emit_prefetch(builder: Any, address: Any) -> None:
    read, into_every_level, data = INT32(0), INT32(3), INT32(1)
    address = builder.inttoptr(address, ADDRESS)
    arguments = address, read, into_every_level, data
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


@primitive(lambda pointer, _: pointer, operator.add, [PointerType, types.Integer])
def _add(builder: Any, pointer: Value, elements: Value) -> Any:
    return advance(builder, pointer, elements.ir).ir


def _element_type(pointer: PointerType, _: Any) -> Any:
    return (
        types.int64
        if pointer.stored in _INTEGERS
        else getattr(types, pointer.acc_dtype)
    )


@primitive(_element_type, operator.getitem, [PointerType, types.Integer])
def _get(builder: Any, pointer: Value, index: Value) -> Any:
    return emit_element(builder, advance(builder, pointer, index.ir))


@primitive(
    lambda *_: types.none, operator.setitem, [PointerType, types.Integer, types.Number]
)
def _set(builder: Any, pointer: Value, index: Value, value: Value) -> None:
    kind = pointer.type
    scalar = (
        value.ir
        if kind.stored in _INTEGERS
        else as_scalar(builder, value, kind.acc_dtype)
    )
    emit_store(builder, advance(builder, pointer, index.ir), repeat(builder, scalar, 1))


def _pieces(
    builder: Any, pointer: Value, count: Any, sizes: Iterable[int]
) -> Iterator[tuple[int, Any]]:
    """Cut fewer elements than a vector into powers of two, the longest first in memory.

    Yields each size with its address, inside the branch that has such a piece. Masked
    moves are slow on some CPUs, and for 16-bit elements most have none.
    """
    for size in sizes:
        present = builder.icmp_signed("!=", builder.and_(count, WORD(size)), WORD(0))
        with builder.if_then(present):
            start = advance(builder, pointer, builder.and_(count, WORD(-2 * size)))
            yield size, _typed(builder, start, size)[0]


def _sizes(lanes: int) -> list[int]:
    return [1 << power for power in range(lanes.bit_length() - 1)]


def load_stored(builder: Any, pointer: Value, count: Value | None) -> Any:
    """Emit a load of a vector as it is stored, or of its first `count` lanes."""
    lanes = pointer.type.lanes
    address, raw = _typed(builder, pointer, lanes)
    if count is None:
        return builder.load(address, align=1)
    loaded = cgutils.alloca_once_value(builder, constant(raw, 0))
    is_whole = builder.icmp_signed(">=", count.ir, WORD(lanes))
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=1), loaded)
        with part:
            for size, place in _pieces(builder, pointer, count.ir, _sizes(lanes)):
                piece = builder.load(place, align=1)
                piece = shuffle(builder, piece, piece, [n % size for n in range(lanes)])
                order = [*range(size), *range(lanes, 2 * lanes - size)]
                builder.store(
                    shuffle(builder, piece, builder.load(loaded), order), loaded
                )
    return builder.load(loaded)


def store_stored(builder: Any, pointer: Value, raw: Any, count: Value | None) -> None:
    """Emit the opposite of `load_stored`."""
    lanes = pointer.type.lanes
    address, _ = _typed(builder, pointer, lanes)
    if count is None:
        builder.store(raw, address, align=1)
        return
    is_whole = builder.icmp_signed(">=", count.ir, WORD(lanes))
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            builder.store(raw, address, align=1)
        with part:
            left, sizes = cgutils.alloca_once_value(builder, raw), _sizes(lanes)[::-1]
            for size, place in _pieces(builder, pointer, count.ir, sizes):
                rest = builder.load(left)
                piece = shuffle(builder, rest, rest, [*range(size)])
                builder.store(piece, place, align=1)
                builder.store(
                    shuffle(builder, rest, rest, [*range(size, lanes + size)]), left
                )


@primitive(vector_like)
def load(builder: Any, pointer: Value, count: Value | None = None) -> Any:
    """Load a vector. Lanes from `count` on are not read, and hold zero bits."""
    raw = load_stored(builder, pointer, count)
    return widen(builder, raw, pointer.type.stored, pointer.type.acc_dtype)


@primitive(lambda *_: types.none)
def store(
    builder: Any, pointer: Value, value: Value, count: Value | None = None
) -> None:
    """Store a vector, or only its first `count` lanes."""
    (vector,) = as_vectors(builder, value, like=pointer.type)
    store_stored(builder, pointer, narrow(builder, vector, pointer.type.stored), count)


@primitive(lambda *_: types.none)
def copy(
    builder: Any, target: Value, source: Value, count: Value | None = None
) -> None:
    """Store the whole vector that `load` gives. Equal dtypes are not converted."""
    raw, kind = load_stored(builder, source, count), source.type
    if target.type.stored != kind.stored:
        wide = widen(builder, raw, kind.stored, kind.acc_dtype)
        raw = narrow(builder, wide, target.type.stored)
    store_stored(builder, target, raw, None)


@primitive(lambda *_: types.none)
def store_steps(builder: Any, words: Value, first: Value, step: Value) -> None:
    """Store ``first, first + step, ...`` in `STEPS` words."""
    counts = ir.Constant(ir.VectorType(WORD, STEPS), list(range(STEPS)))
    steps = builder.mul(repeat(builder, step.ir, STEPS), counts)
    emit_store(builder, words, builder.add(repeat(builder, first.ir, STEPS), steps))


@primitive(lambda like, _: like)
def rebase(builder: Any, like: Value, address: Value) -> Any:
    """Make a pointer like another from an integer address."""
    return builder.inttoptr(address.ir, ADDRESS)


@primitive(lambda _: types.int64)
def address_of(builder: Any, pointer: Value) -> Any:
    return builder.ptrtoint(pointer.ir, WORD)


@primitive(PointerType.doubled)
def doubled(builder: Any, pointer: Value) -> Any:
    """Make a pointer load two registers at a time, whose work then interleaves."""
    return pointer.ir


@cache
def as_dtype(stored: str) -> Callable[[Pointer], Pointer]:
    """Return the primitive that reinterprets what a pointer points at."""
    return primitive(lambda like: PointerType(stored, like.acc_dtype))(
        lambda _, like: like.ir
    )


@primitive(lambda _: types.int64)
def itemsize(builder: Any, pointer: Value) -> Any:
    return WORD(ITEMSIZE[pointer.type.stored])


@primitive(lambda _: types.none)
def prefetch(builder: Any, pointer: Value) -> None:
    """Start to fetch a cache line. Any address is safe."""
    emit_prefetch(builder, builder.ptrtoint(pointer.ir, WORD))


@primitive(lambda _: types.int64)
def bits_of(builder: Any, number: Value) -> Any:
    """Return a float's bits, with its sign in the highest place."""
    width = number.type.bitwidth
    bits = builder.zext(builder.bitcast(number.ir, ir.IntType(width)), WORD)
    return builder.shl(bits, WORD(64 - width))
