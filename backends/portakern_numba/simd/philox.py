"""Dropout's generator, with a counter in each lane."""

from typing import Any

from llvmlite import ir
from numba import types

from portakern._contract.dropout import KEY_STEPS, MULTIPLIERS, ROUNDS
from portakern_numba.simd.compiler import INT32, WORD, Value, primitive
from portakern_numba.simd.matrices import Operand, members
from portakern_numba.simd.pointer import PointerType, emit_load, emit_store
from portakern_numba.simd.vector import constant, repeat, vector_ir


@primitive(lambda *_: types.none)
def store_draws(builder: Any, target: Value, counter: Value, seed: Value) -> None:
    """Store a vector of each of the eight draws, as floats, in the rows of a matrix.

    Each word of `counter` is an int for all lanes, or points at one for each.
    """
    into = Operand(builder, target)
    lanes = into.lanes
    # A word has 64 bits, the upper half junk, so that products need no shuffles.
    words = [
        emit_load(builder, word, lanes)
        if isinstance(word.type, PointerType)
        else repeat(builder, word.ir, lanes)
        for word in members(builder, counter)
    ]
    kind, key = words[0].type, [seed.ir, builder.lshr(seed.ir, WORD(32))]

    def product(word: Any, factor: int) -> Any:
        word = builder.and_(word, constant(kind, 2**32 - 1))
        return builder.mul(word, constant(kind, factor))

    def mixed(product: Any, word: Any, key: Any) -> Any:
        high = builder.lshr(product, constant(kind, 32))
        return builder.xor(high, builder.xor(word, repeat(builder, key, lanes)))

    for _ in range(ROUNDS):
        first, second = map(product, words[::2], MULTIPLIERS)
        words = [
            mixed(second, words[1], key[0]),
            second,
            mixed(first, words[3], key[1]),
            first,
        ]
        key = [
            builder.add(x, WORD(step)) for x, step in zip(key, KEY_STEPS, strict=True)
        ]

    for index, word in enumerate(words):
        word = builder.trunc(word, ir.VectorType(INT32, lanes))
        low = builder.and_(word, constant(word.type, 0xFFFF))
        high = builder.lshr(word, constant(word.type, 16))
        for row, draws in enumerate((low, high), 2 * index):
            floats = builder.sitofp(draws, vector_ir(into.kind))
            emit_store(builder, into.at(WORD(row), WORD(0)), floats)
