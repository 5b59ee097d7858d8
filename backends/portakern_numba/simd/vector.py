"""A Numba type for one vector register of floats, and arithmetic on it.

Scalars mix with vectors, and are converted and repeated across the lanes. No
fast-math flag is set: masking relies on infinities, and NaN must propagate.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from portakern_numba.simd.compiler import INT32, WORD, Value, call_llvm, primitive

Vector: TypeAlias = Any

FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


class LanesType(types.Type):  # type: ignore[misc]
    """A type that works on `lanes` values of `acc_dtype` at once."""

    def __init__(self, acc_dtype: str, lanes: int, detail: str = "") -> None:
        self.acc_dtype, self.lanes = acc_dtype, lanes
        super().__init__(f"{type(self).__name__}({acc_dtype} x {lanes}{detail})")


class VectorType(LanesType):
    pass


class MaskType(LanesType):
    """The result of comparing vectors."""


def vector_ir(like: LanesType) -> Any:
    return ir.VectorType(FLOATS[like.acc_dtype], like.lanes)


def model_as(kind: type, ir_type: Callable[[Any], Any]) -> None:
    """Tell Numba that values of a type are single LLVM values."""

    def initialise(self: Any, manager: Any, numba_type: Any) -> None:
        models.PrimitiveModel.__init__(self, manager, numba_type, ir_type(numba_type))

    register_model(kind)(
        type("Model", (models.PrimitiveModel,), {"__init__": initialise})
    )


model_as(VectorType, vector_ir)
model_as(MaskType, lambda kind: ir.VectorType(ir.IntType(1), kind.lanes))


def suffix(vector: Any) -> str:
    """Spell a vector type as the names of LLVM's intrinsics do."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(INT32, len(order)), order)
    return builder.shuffle_vector(first, second, mask)


def repeat(builder: Any, scalar: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    single = builder.insert_element(empty, scalar, INT32(0))
    return shuffle(builder, single, empty, [0] * count)


def resize_float(builder: Any, value: Any, wanted: Any) -> Any:
    """Convert a float, or a vector of them, between single and double precision."""
    if value.type == wanted:
        return value
    widens = getattr(wanted, "element", wanted) == FLOATS["float64"]
    return (builder.fpext if widens else builder.fptrunc)(value, wanted)


def as_scalar(builder: Any, value: Value, acc_dtype: str) -> Any:
    if isinstance(value.type, types.Integer):
        return builder.sitofp(value.ir, FLOATS[acc_dtype])
    return resize_float(builder, value.ir, FLOATS[acc_dtype])


def as_vectors(builder: Any, *values: Value, like: Any = None) -> list[Any]:
    like = like or _common_type(*(value.type for value in values))
    return [
        value.ir
        if isinstance(value.type, VectorType)
        else repeat(builder, as_scalar(builder, value, like.acc_dtype), like.lanes)
        for value in values
    ]


def _common_type(*kinds: Any) -> Any:
    return next(kind for kind in kinds if isinstance(kind, VectorType))


def vector_like(like: Any, *_: Any) -> VectorType:
    return VectorType(like.acc_dtype, like.lanes)


def _define_operator(
    keys: list[Any], result_type: Callable[..., Any], emit: Callable[..., Any]
) -> None:
    def emit_on_vectors(builder: Any, *values: Value) -> Any:
        return emit(builder, *as_vectors(builder, *values))

    mixes = (
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
    )
    for key in keys:
        for operands in mixes:
            primitive(result_type, key, operands)(emit_on_vectors)


def _define_comparison(key: Any, symbol: str) -> None:
    def compare(builder: Any, first: Any, second: Any) -> Any:
        method = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return method(symbol, first, second)

    def mask_type(*kinds: Any) -> MaskType:
        like = _common_type(*kinds)
        return MaskType(like.acc_dtype, like.lanes)

    _define_operator([key], mask_type, compare)


_define_operator([operator.add, operator.iadd], _common_type, ir.IRBuilder.fadd)
_define_operator([operator.sub, operator.isub], _common_type, ir.IRBuilder.fsub)
_define_operator([operator.mul, operator.imul], _common_type, ir.IRBuilder.fmul)
_define_operator([operator.truediv], _common_type, ir.IRBuilder.fdiv)
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")


@primitive(vector_like, operator.neg, [VectorType])
def _negate(builder: Any, vector: Value) -> Any:
    return builder.fneg(vector.ir)


@primitive(lambda mask, _: mask, operator.or_, [MaskType, MaskType])
def _either(builder: Any, first: Value, second: Value) -> Any:
    return builder.or_(first.ir, second.ir)


@primitive(lambda mask, _: mask, operator.and_, [MaskType, MaskType])
def _both(builder: Any, first: Value, second: Value) -> Any:
    return builder.and_(first.ir, second.ir)


@primitive(lambda mask: mask, operator.invert, [MaskType])
def _opposite(builder: Any, mask: Value) -> Any:
    return builder.not_(mask.ir)


@primitive(lambda like: types.int64)
def lanes(builder: Any, like: Value) -> Any:
    """Count the lanes of a vector, or of those that a pointer loads."""
    return WORD(like.type.lanes)


@primitive(vector_like)
def splat(builder: Any, like: Value, scalar: Value) -> Any:
    return as_vectors(builder, scalar, like=like.type)[0]


@primitive(vector_like)
def lane_numbers(builder: Any, like: Value) -> Any:
    vector = vector_ir(like.type)
    return ir.Constant(vector, [float(lane) for lane in range(vector.count)])


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    # Unlike llvm.fma, this is not a slow library call on a CPU without FMA.
    return call_llvm(builder, f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)


@primitive(_common_type)
def fma(builder: Any, a: Value, b: Value, c: Value) -> Any:
    """Compute ``a * b + c``."""
    return emit_fma(builder, *as_vectors(builder, a, b, c))


@primitive(vector_like)
def sqrt(builder: Any, x: Value) -> Any:
    return call_llvm(builder, f"llvm.sqrt.{suffix(x.ir.type)}", x.ir.type, x.ir)


def emit_magnitude(builder: Any, x: Any) -> Any:
    return call_llvm(builder, f"llvm.fabs.{suffix(x.type)}", x.type, x)


@primitive(vector_like)
def magnitude(builder: Any, x: Value) -> Any:
    return emit_magnitude(builder, x.ir)


@primitive(vector_like)
def select(builder: Any, mask: Value, chosen: Value, otherwise: Value) -> Any:
    return builder.select(
        mask.ir, *as_vectors(builder, chosen, otherwise, like=mask.type)
    )


def emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@primitive(_common_type)
def maximum(builder: Any, first: Value, second: Value) -> Any:
    """Take the greater in each lane, or `second` if either is NaN."""
    return emit_maximum(builder, *as_vectors(builder, first, second))


@primitive(_common_type)
def minimum(builder: Any, first: Value, second: Value) -> Any:
    """Take the lesser in each lane, or `second` if either is NaN."""
    a, b = as_vectors(builder, first, second)
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@primitive(lambda mask: types.boolean)
def any_lane(builder: Any, mask: Value) -> Any:
    bits = ir.IntType(mask.ir.type.count)
    return builder.icmp_unsigned("!=", builder.bitcast(mask.ir, bits), bits(0))
