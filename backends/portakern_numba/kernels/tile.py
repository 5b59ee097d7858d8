"""Small matrices in scratch memory, and the one product that multiplies them.

Their rows are padded to whole vectors, and these functions work on the padding too.
"""

from portakern_numba.simd import (
    Pointer,
    Tensor,
    any_lane,
    as_dtype,
    fma,
    inline,
    lanes,
    load,
    rebase,
    routine,
    splat,
    store,
    transpose_square,
)
from portakern_numba.simd.matrices import Columns, Matrix, Paired, Rows, Transposed
from portakern_numba.simd.prefetching import Upcoming, upcoming_runs
from portakern_numba.simd.register_tile import (
    MOST_VECTORS,
    SUM_REGISTERS,
    TILE_ROWS,
    Strip,
    multiply_strip,
)
from portakern_numba.target import TARGET

_PANEL_VECTORS = TARGET.panel_vectors
_as_words = as_dtype("int64")


@inline
def rows_of(tensor: Tensor, addresses: Pointer, rows: int) -> Upcoming:
    return upcoming_runs(addresses, rows, tensor.width * tensor.step)


@inline
def nothing_upcoming(like: Pointer) -> Upcoming:
    return upcoming_runs(_as_words(like), 0, 0)


@inline
def panel_width(like: Pointer) -> int:
    """Count the columns of a *panel*: a matrix one register tile wide."""
    width: int = _PANEL_VECTORS * lanes(like)
    return width


@inline
def cut(matrix: Matrix, row: int, column: int) -> Matrix:
    """Return the part of a matrix that starts at an element."""
    return Matrix(matrix.data + (row * matrix.pitch + column), matrix.pitch)


@inline
def panel_at(panels: Pointer, first_column: int, height: int) -> Matrix:
    """Find a panel in a wide matrix that is stored as one panel after another."""
    return Matrix(panels + first_column * height, panel_width(panels))


@inline
def product(
    c: Matrix,
    a: Matrix | Transposed | Rows | Columns,
    b: Matrix | Paired | Rows,
    shape: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """Set, or add to, ``c = a @ b``. `shape` is ``(rows, depth, columns)``."""
    prefetching_product(c, a, b, shape, accumulate, nothing_upcoming(c.data))


@routine
def prefetching_product(
    c: Matrix,
    a: Matrix | Transposed | Rows | Columns,
    b: Matrix | Paired | Rows,
    shape: tuple[int, int, int],
    accumulate: bool,
    upcoming: Upcoming,
) -> None:
    """Compute a `product`, and spread the prefetching of other rows through it."""
    rows, depth, columns = shape
    # Tiles of nearly equal heights: a low one would leave the FMA units waiting.
    tiles = max(1, (rows + TILE_ROWS - 1) // TILE_ROWS)
    tallest = (rows + tiles - 1) // tiles
    tall_rows = (rows - tiles * (tallest - 1)) * tallest
    column = 0
    while column < columns:
        vectors = MOST_VECTORS
        while (
            vectors * tallest > SUM_REGISTERS
            or column + (vectors - 1) * lanes(c.data) >= columns
        ):
            vectors >>= 1
        strip = Strip(0, tall_rows, column, tallest, vectors)
        while strip.first_row < rows:
            upcoming = multiply_strip(c, a, b, strip, depth, accumulate, upcoming)
            strip = Strip(strip.row_stop, rows, column, tallest - 1, vectors)
        column += vectors * lanes(c.data)


@routine
def transpose(
    target: Matrix | Rows, source: Matrix | Rows, rows: int, columns: int
) -> None:
    """Copy ``rows x columns`` of `source`, rounded up to whole vectors."""
    side = lanes(source[0])
    for row in range(0, rows, side):
        for column in range(0, columns, side):
            transpose_square(target, source, row, column)


@inline
def fill(target: Pointer, count: int, value: float) -> None:
    for at in range(0, count, lanes(target)):
        store(target + at, value)


@inline
def scale(row: Pointer, count: int, factor: float) -> None:
    for at in range(0, count, lanes(row)):
        store(row + at, load(row + at) * factor)


@inline
def clear_panel(panel: Matrix, rows: int, columns: int) -> None:
    for column in range(0, columns, lanes(panel.data)):
        for row in range(rows):
            store(cut(panel, row, column).data, 0.0)


@inline
def scale_panel(panel: Matrix, rows: int, columns: int, factor: float) -> None:
    for column in range(0, columns, lanes(panel.data)):
        for row in range(rows):
            at = cut(panel, row, column).data
            store(at, load(at) * factor)


@routine
def is_finite(matrix: Rows, rows: int, columns: int) -> bool:
    zeros = splat(matrix.like, 0.0)
    for row in range(rows):
        data, sums = rebase(matrix.like, matrix.addresses[row]), splat(zeros, 0.0)
        for at in range(0, columns, lanes(data)):
            sums = fma(load(data + at, columns - at), 0.0, sums)
        zeros += sums
    return not any_lane(zeros != 0.0)
