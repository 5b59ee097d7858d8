"""Let kernels read the records of `jobs` by name, from a block of 64-bit words."""

import typing
from collections.abc import Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate

from portakern_numba.jobs import EXTRAS
from portakern_numba.simd.compiler import ADDRESS, WORD, Value, primitive
from portakern_numba.simd.lowering import LOWERINGS, TYPINGS
from portakern_numba.simd.pointer import PointerType
from portakern_numba.simd.vector import FLOATS, model_as, resize_float

Tensor: TypeAlias = Any
"""An array inside a kernel. Axes that it lacks, and axes of size 1, have stride 0."""

RANK = 4
ABSENT = types.none
WORDS = WORD.as_pointer()


class FieldsType(types.Type):  # type: ignore[misc]
    """A pointer to named, read-only fields."""

    def __init__(self, name: str, fields: dict[str, Any], stored: Any = None) -> None:
        self.fields, self.stored = fields, stored
        self.reads_bfloat16 = stored is not None and stored.stored == "bfloat16"
        self.has_extras = any(
            getattr(kind, "has_extras", False)
            or (field in EXTRAS.split() and kind != ABSENT)
            for field, kind in fields.items()
            if stored is None
        )
        super().__init__(name)

    def layout(self) -> Iterator[tuple[str, Any, int]]:
        """Yield each field's name, type and first word."""
        offset = 0
        for name, kind in self.fields.items():
            yield name, kind, offset
            offset += word_count(kind)


model_as(FieldsType, lambda _: WORDS)

TENSOR = FieldsType(
    "Tensor",
    {
        "address": types.int64,  # zero for None
        "dtype": types.int64,  # the code of dtype.char
        "itemsize": types.int64,
        "shape": types.UniTuple(types.int64, RANK),
        "strides": types.UniTuple(types.int64, RANK),  # in bytes
        "width": types.int64,  # the size of the last axis
        "step": types.int64,  # its stride
    },
)


def word_count(kind: Any) -> int:
    if isinstance(kind, FieldsType):
        return sum(map(word_count, kind.fields.values()))
    return len(kind) if isinstance(kind, types.UniTuple) else int(kind != ABSENT)


def job_type(record: type, acc_dtype: str, extras: bool) -> FieldsType:
    def field_type(hint: Any) -> Any:
        hint = next(iter(typing.get_args(hint)), hint)  # X | None
        if hint is Any:
            return TENSOR
        plain = {
            int: types.int64,
            bool: types.boolean,
            float: getattr(types, acc_dtype),
        }
        return plain[hint] if hint in plain else job_type(hint, acc_dtype, extras)

    hints = typing.get_type_hints(record)
    fields = {
        name: field_type(hint) if extras or name not in EXTRAS.split() else ABSENT
        for name, hint in hints.items()
    }
    # Types of one name are equal, so both builds share the code for other records.
    words = sum(map(word_count, fields.values()))
    return FieldsType(f"{record.__name__}({acc_dtype}, {words})", fields)


def scratch_type(record: type, acc_dtype: str, stored: str) -> FieldsType:
    """Its first word points at the launch's cancel flag."""
    fields = {"cancel_flag": PointerType("int64", acc_dtype)}
    for name, hint in typing.get_type_hints(record, include_extras=True).items():
        (element,) = hint.__metadata__
        fields[name] = PointerType(
            acc_dtype if element == "acc_dtype" else element, acc_dtype
        )
    return FieldsType(
        f"{record.__name__}({acc_dtype}, {stored})",
        fields,
        PointerType(stored, acc_dtype),
    )


@TYPINGS.register_attr
class _FieldTyping(AttributeTemplate):  # type: ignore[misc]
    key = FieldsType

    def generic_resolve(self, record: FieldsType, name: str) -> Any:
        kind = record.fields.get(name)
        return None if kind == ABSENT else kind


def _read_field(context: Any, builder: Any, record: Any, words: Any, name: str) -> Any:
    kind, offset = next((k, at) for field, k, at in record.layout() if field == name)
    if isinstance(kind, FieldsType):
        return builder.gep(words, [WORD(offset)])

    def word(index: int) -> Any:
        value = builder.load(builder.gep(words, [WORD(offset + index)]))
        if record.stored is None:
            # Without this, every store would make loops read the job again.
            value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(kind, types.UniTuple):
        return context.make_tuple(builder, kind, [word(i) for i in range(len(kind))])
    if isinstance(kind, PointerType):
        return builder.inttoptr(word(0), ADDRESS)
    if isinstance(kind, types.Float):
        double = builder.bitcast(word(0), FLOATS["float64"])
        return resize_float(builder, double, FLOATS[kind.name])
    return builder.trunc(word(0), ir.IntType(1)) if kind is types.boolean else word(0)


LOWERINGS.lower_getattr_generic(FieldsType)(_read_field)


@primitive(lambda _: types.boolean)
def cancelled(builder: Any, scratch: Value) -> Any:
    """Say whether the caller has given up. Long loops ask now and then."""
    flag = builder.inttoptr(builder.load(scratch.ir), WORDS)
    return builder.icmp_signed("!=", builder.load_atomic(flag, "monotonic", 8), WORD(0))


@primitive(lambda scratch: scratch.stored)
def stored_pointer(builder: Any, scratch: Value) -> Any:
    """Return a null pointer to the dtype that the kernel is compiled to read."""
    return ir.Constant(ADDRESS, None)
