"""Prefetch what will be read next, a little at a time from inside a product.

Asking for it all at once would stall: a core has few misses in flight.
"""

from typing import Any, NamedTuple

from numba.core import cgutils

from portakern_numba.jobs import CACHE_LINE
from portakern_numba.simd.compiler import WORD, Value, inline
from portakern_numba.simd.matrices import members
from portakern_numba.simd.pointer import Pointer, advance, emit_element, emit_prefetch

_LINES_AT_ONCE = 2


class Upcoming(NamedTuple):
    """Runs of memory, and how far the prefetching of them has come."""

    addresses: Pointer
    runs: int
    size: int  # of each, in bytes
    begun: int  # runs
    at: int  # the next address in the last run begun
    end: int


@inline
def upcoming_runs(addresses: Pointer, runs: int, size: int) -> Upcoming:
    return Upcoming(addresses, runs, size, 0, 0, 0)


class Prefetcher:
    """Emits the code that works through an `Upcoming`."""

    def __init__(self, builder: Any, upcoming: Value) -> None:
        self.builder, self.given = builder, upcoming.ir
        self.addresses, self.runs, self.size, *progress = members(builder, upcoming)
        self.progress = [cgutils.alloca_once_value(builder, x.ir) for x in progress]

    def fetch(self, size: int) -> None:
        """Prefetch this many more bytes, if any are left."""
        lines = -(-size // CACHE_LINE)
        for first in range(0, lines, _LINES_AT_ONCE):
            self._fetch_lines(min(_LINES_AT_ONCE, lines - first))

    def has_more(self) -> Any:
        builder, (begun, at, end) = self.builder, map(self.builder.load, self.progress)
        unbegun = builder.icmp_signed("<", begun, self.runs.ir)
        return builder.or_(unbegun, builder.icmp_signed("<", at, end))

    def remaining(self) -> Any:
        """Return the `Upcoming` to go on with."""
        record, fixed = self.given, Upcoming._fields.index("begun")
        for index, variable in enumerate(self.progress, fixed):
            record = self.builder.insert_value(
                record, self.builder.load(variable), index
            )
        return record

    def _fetch_lines(self, lines: int) -> None:
        builder, (begun, at, end) = self.builder, self.progress
        ended, begin, fetch, after = (builder.append_basic_block() for _ in range(4))
        in_run = builder.icmp_signed("<", builder.load(at), builder.load(end))
        builder.cbranch(in_run, fetch, ended)

        builder.position_at_end(ended)
        run = builder.load(begun)
        builder.cbranch(builder.icmp_signed("<", run, self.runs.ir), begin, after)

        builder.position_at_end(begin)
        start = emit_element(builder, advance(builder, self.addresses, run))
        stop = builder.add(start, self.size.ir)
        # A run that is not aligned reaches into one more line.
        emit_prefetch(builder, builder.sub(stop, WORD(1)))
        builder.store(builder.add(run, WORD(1)), begun)
        builder.store(start, at)
        builder.store(stop, end)
        builder.branch(fetch)

        builder.position_at_end(fetch)
        for _ in range(lines):
            emit_prefetch(builder, builder.load(at))
            builder.store(builder.add(builder.load(at), WORD(CACHE_LINE)), at)
        builder.branch(after)
        builder.position_at_end(after)
