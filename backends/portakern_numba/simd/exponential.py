"""The exponential and tanh of a vector, from one polynomial."""

from math import factorial, log
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from portakern_numba.simd.compiler import Value, inline, primitive
from portakern_numba.simd.vector import (
    Vector,
    constant,
    emit_fma,
    fma,
    maximum,
    minimum,
    select,
)


class _Format(NamedTuple):
    bits: int
    fraction_bits: int
    bias: int
    series: tuple[float, ...]  # (2**r - 1) / r for |r| <= 1/2, lowest power first
    floor: float  # Below this the result is zero, well clear of slow denormals.


_FORMATS = {
    # A minimax fit, within 6e-7 of the quotient.
    "float32": _Format(
        32,
        23,
        127,
        (0.693147144, 0.240223513, 0.0555050021, 0.00966624576, 0.00133335388),
        -69.0,
    ),
    "float64": _Format(
        64, 52, 1023, tuple(log(2) ** n / factorial(n) for n in range(1, 13)), -660.0
    ),
}


@primitive(lambda x: types.UniTuple(x, 2))
def _split(builder: Any, x: Value) -> Any:
    """Return ``(power, excess)``, such that ``exp(x) = power * (1 + excess)``."""
    form, kind = _FORMATS[x.type.acc_dtype], x.ir.type
    log2_e = constant(kind, 1 / log(2))
    # Adding this rounds to a whole number, and leaves its exponent in the low bits.
    lever = constant(kind, 1.5 * 2**form.fraction_bits + form.bias)
    levered = emit_fma(builder, x.ir, log2_e, lever)
    rest = emit_fma(builder, x.ir, log2_e, builder.fsub(lever, levered))
    series = constant(kind, form.series[-1])
    for coefficient in reversed(form.series[:-1]):
        series = emit_fma(builder, series, rest, constant(kind, coefficient))
    bits = builder.bitcast(levered, ir.VectorType(ir.IntType(form.bits), kind.count))
    power = builder.bitcast(
        builder.shl(bits, constant(bits.type, form.fraction_bits)), kind
    )
    parts = ir.Constant(ir.ArrayType(kind, 2), ir.Undefined)
    parts = builder.insert_value(parts, power, 0)
    return builder.insert_value(parts, builder.fmul(series, rest), 1)


@primitive(lambda x: x)
def _floor(builder: Any, x: Value) -> Any:
    return constant(x.ir.type, _FORMATS[x.type.acc_dtype].floor)


@inline
def exp(x: Vector) -> Vector:
    """For ``x < 80``. Exactly 1 at zero and 0 at minus infinity; NaN stays NaN."""
    power, excess = _split(x)
    return select(x < _floor(x), 0.0, fma(power, excess, power))


@inline
def tanh(x: Vector) -> Vector:
    """Keeps its relative accuracy near zero, which a large softcap magnifies."""
    power, excess = _split(maximum(_floor(x), minimum(x, -x) * 2.0))
    expm1 = fma(power, excess, power - 1.0)
    size = expm1 / (-2.0 - expm1)
    return select(x < 0.0, -size, size)
