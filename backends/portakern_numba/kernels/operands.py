"""Lay out the operands of a product: as floats, or as pairs of bfloat16.

A pair holds two numbers that are neighbours along the product's depth. A kernel that
calls these functions, and is compiled to read bfloat16, gets the second form of each
and so multiplies pairs. The first does little or nothing.
"""

from typing import Any

from portakern_numba.kernels.rows import holds_vectors, stage_halves, stage_rows
from portakern_numba.kernels.tile import cut
from portakern_numba.simd import (
    Pointer,
    Tensor,
    address_of,
    doubled,
    for_pairs,
    inline,
    lanes,
    load,
    pair_lanes,
    pair_vectors,
    routine,
    splat,
    store,
    stored_pointer,
)
from portakern_numba.simd.matrices import (
    Columns,
    Matrix,
    Paired,
    Rows,
    Transposed,
    row_of,
)


@inline
def early_factor(scratch: Any, factor: float) -> float:
    """Return what to multiply an operand by. Pairs would have to be rounded again."""
    return factor


@for_pairs(early_factor)
def _leave_factor(scratch: Any, factor: float) -> float:
    return 1.0


@inline
def operand(scratch: Any, matrix: Matrix, factor: float) -> Matrix:
    """Name a right operand that has had its `early_factor` and `pack_rows`."""
    return matrix


@for_pairs(operand)
def _paired_operand(scratch: Any, matrix: Matrix, factor: float) -> Paired:
    return Paired(matrix.data, matrix.pitch, factor)


@inline
def pack_rows(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    """Make a right operand ready, in place."""


@for_pairs(pack_rows)
def _pack_rows(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    _pair_rows(matrix, matrix, rows, columns + -columns % lanes(matrix.data))


@inline
def round_as_packed(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    """Give floats the values that packing would leave them."""


@for_pairs(round_as_packed)
def _round_to_bfloat16(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, lanes(matrix.data)):
            at = cut(matrix, row, column).data
            # As a float, a pair whose first is zero equals its second.
            store(at, pair_vectors(splat(at, 0.0), load(at)))


@inline
def packed_row(scratch: Any, row: int) -> int:
    """Say where `pack_rows` leaves an even row."""
    return row


@for_pairs(packed_row)
def _halved_row(scratch: Any, row: int) -> int:
    return row >> 1


@inline
def packed_copy(scratch: Any, matrix: Matrix, rows: int, columns: int) -> Matrix:
    """Return a panel as a right operand, and leave it as it is."""
    return matrix


@for_pairs(packed_copy)
def _packed_copy(scratch: Any, matrix: Matrix, rows: int, columns: int) -> Paired:
    columns += -columns % lanes(matrix.data)
    _pair_rows(Matrix(scratch.staging, columns), matrix, rows, columns)
    return Paired(scratch.staging, columns, 1.0)


@inline
def pack_columns(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    """Make a left operand ready, in place."""


@for_pairs(pack_columns)
def _pack_columns(scratch: Any, matrix: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        data = cut(matrix, row, 0).data
        for at in range(0, columns, lanes(doubled(data))):
            store(data + (at >> 1), pair_lanes(load(doubled(data + at), columns - at)))


@inline
def stage_left(
    scratch: Any, target: Matrix, tensor: Tensor, addresses: Pointer, rows: int
) -> None:
    """Copy rows of a left operand, and list the copies in their place."""
    stage_rows(target, tensor, addresses, rows)


@inline
def stage_if_far(
    scratch: Any,
    target: Matrix,
    tensor: Tensor,
    addresses: Pointer,
    rows: int,
    reach: int,
) -> None:
    """Like `stage_left`, but leave rows that need no converting, if they lie close."""
    is_close = abs(tensor.strides[2]) <= reach
    if not (is_close and holds_vectors(tensor, stored_pointer(scratch))):
        stage_left(scratch, target, tensor, addresses, rows)


@for_pairs(stage_left)
def _stage_pairs(
    scratch: Any, target: Matrix, tensor: Tensor, addresses: Pointer, rows: int
) -> None:
    stage_halves(target, tensor, addresses, rows)


@inline
def begin_tile(scratch: Any) -> None:
    """Say that the lists which `by_channel` is given now name other rows."""


@for_pairs(begin_tile)
def _forget_pairs(scratch: Any) -> None:
    scratch.pairs_of[0] = 0


@inline
def by_channel(
    scratch: Any, addresses: Pointer, keys: int, width: int, pitch: int
) -> Columns:
    """Return listed rows of k or v as the columns of a left operand."""
    return Columns(stored_pointer(scratch), addresses)


@for_pairs(by_channel)
def _paired_by_channel(
    scratch: Any, addresses: Pointer, keys: int, width: int, pitch: int
) -> Transposed:
    # The panels of a block mostly ask for the same keys. `only_seen` lists anew.
    asked, last = address_of(addresses), scratch.pairs_of
    if last[0] != asked or last[1] != keys or asked == address_of(scratch.addresses):
        rows = Rows(stored_pointer(scratch), addresses)
        _pair_rows(Matrix(scratch.pairs, pitch), rows, keys, width)
        last[0], last[1] = asked, keys
    return Transposed(scratch.pairs, pitch)


@routine
def _pair_rows(target: Matrix, source: Matrix | Rows, rows: int, columns: int) -> None:
    """Join each two rows into one. A row that is left over is joined with zeros."""
    step = lanes(target.data)
    whole = columns - columns % step
    for pair in range(rows >> 1):
        into = cut(target, pair, 0).data
        first, second = row_of(source, 2 * pair), row_of(source, 2 * pair + 1)
        for at in range(0, whole, step):
            store(into + at, pair_vectors(load(first + at), load(second + at)))
        if whole < columns:
            left = columns - whole
            tails = load(first + whole, left), load(second + whole, left)
            store(into + whole, pair_vectors(tails[0], tails[1]))
    for at in range(0, columns if rows & 1 else 0, step):
        last = load(row_of(source, rows - 1) + at, columns - at)
        store(cut(target, rows >> 1, at).data, pair_vectors(last, splat(last, 0.0)))
