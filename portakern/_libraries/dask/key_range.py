"""Which chunks of keys a chunk of queries sees, and what it sees within each."""

from collections.abc import Iterator

import numpy as np

from portakern._arguments.integers import clamp
from portakern._contract import Array, KeyRange
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import Block, Grid, run_of
from portakern._portable.blocks import take


class ChunkedRange:
    """A call's key range, cut to its grid."""

    def __init__(self, graph: Graph, grid: Grid, keys: KeyRange) -> None:
        self._grid, self._keys = grid, keys
        axes = (*grid.batch, grid.queries)
        self._starts = graph.cut("key_range[0]", keys.starts, axes)
        self._stops = graph.cut("key_range[1]", keys.stops, axes)

    def pairs(self, block: Block) -> Iterator[tuple[int, KeyRange]]:
        """Yield the number of each chunk of keys in play, with the block's range.

        The range counts queries from the block's first. The task moves it to its
        keys with `within`, because the bounds may have no values until then.
        """
        first = self._grid.queries[block.queries]
        index = (*block.batch, block.queries)
        keys = self._keys._replace(
            band_start=self._keys.band_start + first,
            band_stop=self._keys.band_stop + first,
            starts=self._starts[index],
            stops=self._stops[index],
        )
        for number in self._in_play(block):
            yield number, keys

    def _in_play(self, block: Block) -> list[int]:
        grid, keys = self._grid, self._keys
        queries = run_of(grid.queries, block.queries)
        runs = (*map(run_of, grid.batch, block.batch), queries)
        query = np.arange(queries.start, queries.stop)
        start = np.maximum(query + keys.band_start, keys.start)
        stop = np.minimum(query + keys.band_stop, keys.stop)
        # Bounds in a Dask array rule nothing out: reading them would compute them.
        if isinstance(keys.starts, np.ndarray):
            start = np.maximum(start, take(keys.starts, *runs))
        if isinstance(keys.stops, np.ndarray):
            stop = np.minimum(stop, take(keys.stops, *runs))
        start, stop = np.broadcast_arrays(start, stop)
        seeing = start < stop
        # Each query's range opens at one chunk and closes after another.
        opens = np.searchsorted(grid.keys, start[seeing], side="right") - 1
        closes = np.searchsorted(grid.keys, stop[seeing], side="left")
        opened, closed = (
            np.bincount(at, minlength=len(grid.keys)) for at in (opens, closes)
        )
        return [int(number) for number in np.flatnonzero(np.cumsum(opened - closed))]


def within(keys: KeyRange, q: Array, k: Array, first_key: int) -> KeyRange:
    """Count keys from the first of the chunk `k`, inside the contract's limits."""
    q_len, kv_len = q.shape[-2], k.shape[-2]
    starts, stops = (
        None if bounds is None else np.clip(bounds - first_key, 0, kv_len)
        for bounds in (keys.starts, keys.stops)
    )
    return KeyRange(
        clamp(keys.band_start - first_key, -q_len, kv_len),
        clamp(keys.band_stop - first_key, -q_len, kv_len),
        clamp(keys.start - first_key, 0, kv_len),
        clamp(keys.stop - first_key, 0, kv_len),
        starts,
        stops,
    )
