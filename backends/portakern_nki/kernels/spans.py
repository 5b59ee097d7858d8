"""The keys that a tile of queries visits. They are compiled in."""

from typing import NamedTuple

from portakern_nki.kernels.tiles import BANK, PARTITIONS

KEY_TILE = BANK

Spans = tuple[tuple[int, int, int, int], ...]
"""A `Span` for each tile of queries. Entry points take only plain tuples."""


class Span(NamedTuple):
    """The keys worth visiting, and the inner ones, which are in every query's range.

    Each run starts at a multiple of 128, and ends at one or with the keys.
    """

    start: int
    stop: int
    inner_start: int
    inner_stop: int

    def clip(self, keys: slice) -> slice:
        return slice(max(self.start, keys.start), min(self.stop, keys.stop))

    def visits(self, keys: slice) -> bool:
        return bool(max(self.start, keys.start) < min(self.stop, keys.stop))

    def is_inner(self, keys: slice) -> bool:
        return bool(self.inner_start <= keys.start and keys.stop <= self.inner_stop)


def span_of(spans: Spans, rows: slice) -> Span:
    return Span(*spans[rows.start // PARTITIONS])
