"""Emit the CPU's instructions for bfloat16: rounding, and sums of products.

They work on *pairs*: two bfloat16 numbers in a lane, the first in its lower half. A
vector of pairs has the type of a float32 vector, so that it moves as one does.
"""

from typing import Any

from llvmlite import ir

from portakern_numba.simd.compiler import INT32, call_llvm
from portakern_numba.simd.vector import (
    FLOATS,
    constant,
    emit_fma,
    emit_magnitude,
    shuffle,
    suffix,
)
from portakern_numba.target import TARGET

HALF_BITS = ir.IntType(16)
_X86_LANES = 16
_SMALLEST_NORMAL, _SIGN, _UPPER = 2.0**-126, -1 << 31, -1 << 16
_SUBNORMAL_CLASS = 0x20  # for vfpclassps


class _BrainFloat(ir.Type):  # type: ignore[misc]
    """LLVM's ``bfloat``, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BrainFloat()


def can_round(floats: Any) -> bool:
    fits = TARGET.is_arm or floats.type.count % _X86_LANES == 0
    return TARGET.has_bfloat16 and fits


def emit_round(builder: Any, floats: Any) -> Any:
    """Round to nearest, ties to even. On x86, subnormal numbers become zero."""
    count = floats.type.count
    halves = ir.VectorType(_BFLOAT, count)
    if TARGET.is_arm:
        rounded = builder.fptrunc(floats, halves)
    elif count == _X86_LANES:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        rounded = call_llvm(builder, name, halves, floats)
    elif count == 2 * _X86_LANES:
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        rounded = call_llvm(builder, name, halves, *_split(builder, floats)[::-1])
    else:
        low, high = (emit_round(builder, part) for part in _split(builder, floats))
        return shuffle(builder, low, high, [*range(count)])
    return builder.bitcast(rounded, ir.VectorType(HALF_BITS, count))


def emit_would_flush(builder: Any, floats: Any) -> Any:
    """Say whether `emit_round` would lose a subnormal number."""
    if TARGET.is_arm:
        return ir.IntType(1)(0)
    if floats.type.count > _X86_LANES:
        parts = _split(builder, floats)
        return builder.or_(*(emit_would_flush(builder, part) for part in parts))
    flags = ir.VectorType(ir.IntType(1), _X86_LANES)
    name = "llvm.x86.avx512.fpclass.ps.512"
    found = call_llvm(builder, name, flags, floats, INT32(_SUBNORMAL_CLASS))
    return builder.icmp_unsigned("!=", builder.bitcast(found, HALF_BITS), HALF_BITS(0))


def emit_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add the two products of each lane's pairs to its sum: x86's ``vdpbf16ps``."""
    if TARGET.pair_product == "emulated":
        return builder.call(_emulated_dot(builder.module, sums.type), [a, b, sums])
    return _call_on_pairs(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums, a, b)


def emit_block_product(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add ``a @ b.T`` to 2 x 2 sums, for 2 x 4 numbers in each: Arm's ``bfmmla``."""
    return _call_on_pairs(builder, "llvm.aarch64.neon.bfmmla", sums, a, b)


def _call_on_pairs(builder: Any, name: str, sums: Any, *pairs: Any) -> Any:
    halves = ir.VectorType(_BFLOAT, 2 * sums.type.count)
    operands = (builder.bitcast(vector, halves) for vector in pairs)
    return call_llvm(builder, name, sums.type, sums, *operands)


def _split(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, [*range(n, n + half)]) for n in (0, half)]


def _emulated_dot(module: Any, floats: Any) -> Any:
    """Define ``vdpbf16ps`` in software, so that any CPU can test the kernels for it.

    It is two FMAs, the upper halves' first, that take subnormal numbers as zero.
    """
    name = f"emulated_dot.{suffix(floats)}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(floats, [floats] * 3), name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")  # A product has hundreds of calls.
    builder = ir.IRBuilder(function.append_basic_block())
    words = ir.VectorType(INT32, floats.count)
    doubles = ir.VectorType(FLOATS["float64"], floats.count)

    def bitwise(instruction: Any, vector: Any, operand: int) -> Any:
        bits = instruction(builder.bitcast(vector, words), constant(words, operand))
        return builder.bitcast(bits, floats)

    def flush(x: Any) -> Any:
        size, limit = emit_magnitude(builder, x), constant(floats, _SMALLEST_NORMAL)
        is_tiny = builder.fcmp_ordered("<", size, limit)
        return builder.select(is_tiny, bitwise(builder.and_, x, _SIGN), x)

    a, b, sums = function.args
    for half in ((builder.and_, _UPPER), (builder.shl, 16)):
        terms = bitwise(half[0], a, half[1]), bitwise(half[0], b, half[1]), sums
        # In float64 the product is exact even where the CPU has no FMA.
        wide = (builder.fpext(flush(term), doubles) for term in terms)
        sums = builder.fptrunc(emit_fma(builder, *wide), floats)
    builder.ret(flush(sums))
    return function
