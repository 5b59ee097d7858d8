"""Which keys each row may see: the one rule of forward, backward and indexer."""

from typing import Any

from portakern._contract.calls import KeyRange
from portakern_numba.kernels.blocks import Block
from portakern_numba.kernels.rows import read_position
from portakern_numba.simd import inline, routine


@routine
def find_ranges(scratch: Any, job: Any, block: Block) -> None:
    """Fill ``scratch.starts`` and ``scratch.stops``, by the rule of `Band`.

    An empty range is ``[0, 0)``.
    """
    band, keys, batch, like = job.band, job.scoring.keys, block.batch, scratch.starts
    query, member = divmod(block.first, block.group)
    for row in range(block.rows):
        start = max(query + band.band_start, band.start)
        stop = min(query + band.band_stop, band.stop)
        if keys.q_offsets.address:
            position = query + read_position(keys.q_offsets, batch, query, like)
            start = max(start, position + band.reach_start)
            stop = min(stop, position + band.reach_stop)
        if keys.starts.address:
            given = read_position(keys.starts, batch, query, like)
            start = max(start, given - band.first_key)
        if keys.stops.address:
            given = read_position(keys.stops, batch, query, like)
            stop = min(stop, given - band.first_key)
        if start >= stop:
            start = stop = 0
        scratch.starts[row], scratch.stops[row] = start, stop
        member += 1
        if member == block.group:
            query, member = query + 1, 0


@inline
def may_leave_gaps(keys: KeyRange) -> bool:
    """Say whether a key between two that a block sees can be outside every range."""
    by_query = keys.q_offsets.strides[1] | keys.starts.strides[1]
    return bool(by_query | keys.stops.strides[1])


@routine
def seen_by_any(scratch: Any, block: Block, first: int, last: int) -> tuple[int, int]:
    """Narrow ``[first, last)`` to a run that holds all that the block's rows see."""
    low, high = last, first
    for row in range(block.scratch_row, block.scratch_row + block.rows):
        start, stop = max(scratch.starts[row], first), min(scratch.stops[row], last)
        if start < stop:
            low, high = min(low, start), max(high, stop)
    return low, max(low, high)


@inline
def seen_by_all(scratch: Any, block: Block, first: int, last: int) -> tuple[int, int]:
    """Narrow ``[first, last)`` to the keys that every row of the block sees."""
    low, high = first, last
    for row in range(block.scratch_row, block.scratch_row + block.rows):
        low, high = max(low, scratch.starts[row]), min(high, scratch.stops[row])
    return (low, high) if low < high else (first, first)


@inline
def overlapping(scratch: Any, row: int, rows: int) -> int:
    """Count the rows from `row` on that see no key, or one that the last did."""
    starts, stops, last = scratch.starts, scratch.stops, row
    for other in range(row + 1, rows):
        if starts[other] < stops[other]:
            if max(starts[last], starts[other]) >= min(stops[last], stops[other]):
                return other - row
            last = other
    return rows - row


@inline
def share_of(first: int, last: int, part: int, parts: int) -> tuple[int, int]:
    """Cut a run of keys into nearly equal parts."""
    length = last - first
    return first + length * part // parts, first + length * (part + 1) // parts
