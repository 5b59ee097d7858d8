"""Emit conversions between vectors as arrays store them and as kernels sum them."""

from math import inf
from typing import Any

from llvmlite import ir

from portakern_numba.simd import bfloat16
from portakern_numba.simd.bfloat16 import HALF_BITS
from portakern_numba.simd.compiler import BYTE, INT32, WORD
from portakern_numba.simd.vector import (
    FLOATS,
    constant,
    emit_magnitude,
    emit_maximum,
    resize_float,
    shuffle,
)
from portakern_numba.target import TARGET

STORED = {
    **FLOATS,
    "float16": HALF_BITS,
    "bfloat16": HALF_BITS,
    "saturating float64": FLOATS["float64"],  # What is finite stays so in float32.
    "bool": BYTE,
    "int8": BYTE,
    "float8_e4m3fn": BYTE,
    "int32": INT32,
    "int64": WORD,
}

# float16 has 13 fewer bits of fraction than float32, and a bias that is less by 112.
_FRACTION_GAP, _BIAS_GAP = 13, 112
_FLOAT8_BIAS_GAP = 8  # from float16
_FLOAT16_OVERFLOW, _FLOAT16_NORMAL = 2.0**16, 2.0**-14
_FLOAT32_MAX = 2.0**128 - 2.0**104
_FLOAT16_NAN, _UPPER = 0x7E00, -1 << 16
_EXPONENT_BITS, _MAGNITUDE_BITS = 0x7F800000, 0x7FFFFFFF


def widen(builder: Any, raw: Any, stored: str, acc_dtype: str) -> Any:
    """A bool becomes what a mask adds to a score: 0 if True, else minus infinity."""
    result = _like(raw, FLOATS[acc_dtype])
    if stored == "bool":
        attends = builder.icmp_unsigned("!=", raw, constant(raw.type, 0))
        return builder.select(attends, constant(result, 0.0), constant(result, -inf))
    if stored == "int8":
        return builder.sitofp(raw, result)
    if stored == "float8_e4m3fn":
        floats = widen(builder, _float8_as_float16(builder, raw), "float16", acc_dtype)
        return _apply(builder.fmul, floats, 2.0**_FLOAT8_BIAS_GAP)
    if stored == "bfloat16":
        raw = _floats(
            builder, _apply(builder.shl, builder.zext(raw, _like(raw, INT32)), 16)
        )
    elif stored == "float16" and TARGET.converts_float16:
        halves = builder.bitcast(raw, _like(raw, ir.HalfType()))
        raw = builder.fpext(halves, _like(raw, FLOATS["float32"]))
    elif stored == "float16":
        raw = _widen_float16(builder, builder.zext(raw, _like(raw, INT32)))
    elif (stored, acc_dtype) == ("saturating float64", "float32"):
        raw = _saturate(builder, raw)
    return resize_float(builder, raw, result)


def _float8_as_float16(builder: Any, raw: Any) -> Any:
    """Move the fields into place, which leaves the bias to be made up for."""
    bits = _apply(builder.shl, builder.sext(raw, _like(raw, HALF_BITS)), 7)
    # The exponent's top bit is now a copy of the sign, and must be set only in a NaN.
    # Only a NaN, whose lower seven bits are all set, carries into it.
    carried = _apply(builder.and_, _apply(builder.add, bits, 1 << 7), 1 << 14)
    return builder.xor(bits, carried)


def _saturate(builder: Any, doubles: Any) -> Any:
    size, limit = emit_magnitude(builder, doubles), constant(doubles.type, _FLOAT32_MAX)
    overflows = builder.and_(
        builder.fcmp_ordered(">", size, limit),
        builder.fcmp_ordered("<", size, constant(doubles.type, inf)),
    )
    is_negative = builder.fcmp_ordered("<", doubles, constant(doubles.type, 0.0))
    limit = builder.select(is_negative, builder.fneg(limit), limit)
    return builder.select(overflows, limit, doubles)


def narrow(builder: Any, vector: Any, stored: str) -> Any:
    """Round to nearest, ties to even."""
    if stored in FLOATS:
        return resize_float(builder, vector, _like(vector, FLOATS[stored]))
    vector = resize_float(builder, vector, _like(vector, FLOATS["float32"]))
    if stored == "float16" and TARGET.converts_float16:
        halves = builder.fptrunc(vector, _like(vector, ir.HalfType()))
        return builder.bitcast(halves, _like(vector, HALF_BITS))
    if stored == "float16":
        return builder.trunc(_round_float16(builder, vector), _like(vector, HALF_BITS))
    if not bfloat16.can_round(vector):
        return _narrow_bfloat16(builder, vector)
    rounded, usual = bfloat16.emit_round(builder, vector), builder.block
    with builder.if_then(bfloat16.emit_would_flush(builder, vector), likely=False):
        # A NaN's bits must not depend on the other lanes, which may be stale padding.
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        kept = builder.select(is_nan, rounded, _narrow_bfloat16(builder, vector))
        rare = builder.block
    result = builder.phi(rounded.type)
    result.add_incoming(rounded, usual)
    result.add_incoming(kept, rare)
    return result


def narrow_operand(builder: Any, vector: Any) -> Any:
    """Round to bfloat16 for a product of pairs, to which subnormal numbers are zero."""
    if bfloat16.can_round(vector):
        return bfloat16.emit_round(builder, vector)
    return _narrow_bfloat16(builder, vector)


def widen_pairs(builder: Any, raw: Any, stored: str, acc_dtype: str) -> list[Any]:
    """Widen the even lanes, and the odd ones."""
    count = raw.type.count
    if (stored, acc_dtype) == ("bfloat16", "float32"):
        # A pair is one word, and needs no shuffle.
        words = builder.bitcast(raw, ir.VectorType(INT32, count // 2))
        halves = _apply(builder.shl, words, 16), _apply(builder.and_, words, _UPPER)
        return [_floats(builder, half) for half in halves]
    both = widen(builder, raw, stored, acc_dtype)
    return [shuffle(builder, both, both, [*range(n, count, 2)]) for n in (0, 1)]


def narrow_pairs(
    builder: Any, evens: Any, odds: Any, stored: str, may_flush: bool = False
) -> Any:
    """Do the opposite of `widen_pairs`. `may_flush` is as in `narrow_operand`."""
    count = evens.type.count
    order = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
    if stored != "bfloat16" or evens.type.element != FLOATS["float32"]:
        return narrow(builder, shuffle(builder, evens, odds, order), stored)
    if bfloat16.can_round(evens):
        both = shuffle(builder, evens, odds, [*range(2 * count)])
        both = (
            narrow_operand(builder, both)
            if may_flush
            else narrow(builder, both, stored)
        )
        return shuffle(builder, both, both, order)
    low = _apply(builder.lshr, _round_bfloat16(builder, evens), 16)
    high = _apply(builder.and_, _round_bfloat16(builder, odds), _UPPER)
    return builder.bitcast(builder.or_(low, high), ir.VectorType(HALF_BITS, 2 * count))


def _narrow_bfloat16(builder: Any, vector: Any) -> Any:
    bits = _apply(builder.lshr, _round_bfloat16(builder, vector), 16)
    return builder.trunc(bits, _like(vector, HALF_BITS))


def _round_bfloat16(builder: Any, vector: Any) -> Any:
    """The result is in the upper half of each word."""
    bits = _bits(builder, vector)
    is_odd = _apply(builder.and_, _apply(builder.lshr, bits, 16), 1)
    rounded = builder.add(_apply(builder.add, bits, 0x7FFF), is_odd)
    # Rounding can carry a NaN's payload away.
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.or_(rounded, builder.sext(is_nan, bits.type))


def _widen_float16(builder: Any, bits: Any) -> Any:
    shifted = _apply(builder.shl, _apply(builder.and_, bits, 0x7FFF), _FRACTION_GAP)
    size = _apply(builder.fmul, _floats(builder, shifted), 2.0**_BIAS_GAP)
    special = builder.fcmp_ordered(">=", size, constant(size.type, _FLOAT16_OVERFLOW))
    magnitude = builder.select(
        special, _apply(builder.or_, shifted, _EXPONENT_BITS), _bits(builder, size)
    )
    sign = _apply(builder.shl, _apply(builder.and_, bits, 0x8000), 16)
    return _floats(builder, builder.or_(magnitude, sign))


def _round_float16(builder: Any, vector: Any) -> Any:
    bits = _bits(builder, vector)
    size = _floats(builder, _apply(builder.and_, bits, _MAGNITUDE_BITS))
    overflow = constant(size.type, _FLOAT16_OVERFLOW)
    size = builder.select(builder.fcmp_ordered("<", size, overflow), size, overflow)
    # Adding a number whose last place is float16's makes the hardware round.
    power = _floats(builder, _apply(builder.and_, _bits(builder, size), _EXPONENT_BITS))
    power = emit_maximum(builder, power, constant(size.type, _FLOAT16_NORMAL))
    lever = _apply(builder.fmul, power, 2.0**_FRACTION_GAP)
    rounded = builder.fsub(builder.fadd(size, lever), lever)
    rebiased = _bits(builder, _apply(builder.fmul, rounded, 2.0**-_BIAS_GAP))
    sign = _apply(builder.and_, _apply(builder.lshr, bits, 16), 0x8000)
    rounded = builder.or_(_apply(builder.lshr, rebiased, _FRACTION_GAP), sign)
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.select(is_nan, constant(bits.type, _FLOAT16_NAN), rounded)


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _apply(instruction: Any, vector: Any, operand: float) -> Any:
    return instruction(vector, constant(vector.type, operand))


def _bits(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, _like(floats, INT32))


def _floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _like(bits, FLOATS["float32"]))
