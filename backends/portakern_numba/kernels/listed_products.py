"""Products in which each row has a list of its own, of rows of the other matrix.

Vectors run along the rows. Nothing is held for a second use, so the speed is that of
the cache: a list is taken a *span* at a time, through all the rows, because those of
a neighbour then lie in the first level.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from portakern_numba.jobs import LIST_STEP
from portakern_numba.kernels.tile import cut
from portakern_numba.simd import (
    Pointer,
    doubled,
    fma,
    inline,
    lanes,
    load,
    routine,
    splat,
    store,
    store_sums,
)
from portakern_numba.simd.matrices import Matrix


class RowLists(NamedTuple):
    """A list is padded to whole `LIST_STEP`s, with an offset that leads to zeros."""

    offsets: Matrix  # of the listed rows, in elements
    counts: Pointer
    rows: int
    longest: int
    span: int


class _Part(NamedTuple):
    """A row, and a span of its list with a number for each slot."""

    row: Pointer
    listed: Pointer
    offsets: Pointer
    numbers: Pointer
    slots: int


def _for_each_part(function: Callable[[_Part, int], None]) -> Callable[..., None]:
    def product(
        rows: Matrix, listed: Pointer, numbers: Matrix, lists: RowLists, width: int
    ) -> None:
        for first in range(0, lists.longest, lists.span):
            for row in range(lists.rows):
                offsets = cut(lists.offsets, row, first).data
                slots = min(lists.span, lists.counts[row] - first)
                of_row, of_slots = cut(rows, row, 0).data, cut(numbers, row, first).data
                function(_Part(of_row, listed, offsets, of_slots, slots), width)

    return routine(product)


def _in_registers(function: Callable[..., None]) -> Callable[[_Part, int], None]:
    """Call ``function(row, listed, part)`` along the width, in 4, 2 and 1 registers."""
    inline(function)

    def across(part: _Part, width: int) -> None:
        row, listed, step = part.row, part.listed, lanes(part.row)
        at = 0
        while width - at > 3 * step:
            function(doubled(doubled(row + at)), doubled(doubled(listed + at)), part)
            at += 4 * step
        if width - at > step:
            function(doubled(row + at), doubled(listed + at), part)
            at += 2 * step
        if width > at:
            function(row + at, listed + at, part)

    return inline(across)


@inline
def _four_rows(listed: Pointer, offsets: Pointer) -> Any:
    return (
        listed + offsets[0],
        listed + offsets[1],
        listed + offsets[2],
        listed + offsets[3],
    )


@inline
def _add_four(sums: Any, row: Pointer, others: Any, at: int) -> Any:
    (a, b, c, d), (first, second, third, fourth), x = sums, others, load(row + at)
    a, b = fma(x, load(first + at), a), fma(x, load(second + at), b)
    return a, b, fma(x, load(third + at), c), fma(x, load(fourth + at), d)


@_for_each_part
@inline
def dot_listed(part: _Part, width: int) -> None:
    """Set each slot's number to the product of its row and the one that it lists."""
    row, listed, offsets, numbers, slots = part
    slot, step, zero = 0, lanes(row), splat(row, 0.0)
    while slots - slot > LIST_STEP:  # Four chains would wait for their own results.
        low = _four_rows(listed, offsets + slot)
        high = _four_rows(listed, offsets + slot + LIST_STEP)
        first = second = zero, zero, zero, zero
        for at in range(0, width, step):
            first = _add_four(first, row, low, at)
            second = _add_four(second, row, high, at)
        store_sums(numbers + slot, *(first + second))
        slot += 2 * LIST_STEP
    if slot < slots:
        last, sums = _four_rows(listed, offsets + slot), (zero, zero, zero, zero)
        for at in range(0, width, step):
            sums = _add_four(sums, row, last, at)
        store_sums(numbers + slot, *sums)


@_for_each_part
@_in_registers
def add_from_listed(row: Pointer, listed: Pointer, part: _Part) -> None:
    """Add to each row those that it lists, times their slots' numbers."""
    offsets, numbers = part.offsets, part.numbers
    even = odd = splat(row, 0.0)  # Two chains hide the latency.
    for slot in range(0, part.slots, 2):
        even = fma(load(listed + offsets[slot]), numbers[slot], even)
        odd = fma(load(listed + offsets[slot + 1]), numbers[slot + 1], odd)
    store(row, load(row) + (even + odd))


@_for_each_part
@_in_registers
def add_to_listed(row: Pointer, listed: Pointer, part: _Part) -> None:
    """Add each row to those that it lists, times their slots' numbers."""
    terms = load(row)
    for slot in range(part.slots):
        sums = listed + part.offsets[slot]
        store(sums, fma(terms, part.numbers[slot], load(sums)))
