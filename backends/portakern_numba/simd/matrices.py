"""The forms in which a matrix can be given, and how to address their elements."""

from typing import Any, NamedTuple

from numba.core import cgutils

from portakern_numba.simd.compiler import ADDRESS, WORD, Value, primitive
from portakern_numba.simd.pointer import Pointer, advance, emit_element


class Matrix(NamedTuple):
    """Element ``(i, j)`` is ``data[i * pitch + j]``."""

    data: Pointer
    pitch: int


class Transposed(NamedTuple):
    """Element ``(i, j)`` is ``data[j * pitch + i]``."""

    data: Pointer
    pitch: int


class Paired(NamedTuple):
    """A product's right operand, whose row ``i`` holds ``2i`` and ``2i + 1`` as pairs.

    The left operand must hold pairs too, of its columns. The sums get the `factor`.
    """

    data: Pointer
    pitch: int
    factor: float


class Rows(NamedTuple):
    """Row ``i`` is at ``addresses[i]``."""

    like: Pointer
    addresses: Pointer


class Columns(NamedTuple):
    """Column ``j`` is at ``addresses[j]``."""

    like: Pointer
    addresses: Pointer


class Operand:
    """A primitive's argument in any of those forms."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder, self.form = builder, value.type.instance_class
        self.parts = members(builder, value)
        self.kind = self.parts[0].type
        self.lanes = self.kind.lanes

    def at(self, row: Any, column: Any) -> Value:
        builder, (data, layout, *_) = self.builder, self.parts
        by_column = self.form in (Columns, Transposed)
        major, minor = (column, row) if by_column else (row, column)
        if self.form not in (Rows, Columns):
            start = advance(builder, data, builder.mul(major, layout.ir))
        else:
            address = emit_element(builder, advance(builder, layout, major))
            start = Value(self.kind, builder.inttoptr(address, ADDRESS))
        return advance(builder, start, minor)

    def vectors(self, row: Any, column: Any, count: int) -> list[Value]:
        """Point at the next vectors of a row."""
        start = self.at(row, column)
        return [
            advance(self.builder, start, WORD(i * self.lanes)) for i in range(count)
        ]


@primitive(lambda matrix, _: matrix[0])
def row_of(builder: Any, matrix: Value, row: Value) -> Any:
    """Point at a row of a `Matrix` or of `Rows`."""
    return Operand(builder, matrix).at(row.ir, WORD(0)).ir


def members(builder: Any, record: Value) -> list[Value]:
    return list(map(Value, record.type, cgutils.unpack_tuple(builder, record.ir)))


def counting(builder: Any, first: Any, count: int) -> list[Any]:
    return [builder.add(first, WORD(n)) for n in range(count)]
