"""Run a call on each pair of a chunk of queries and a chunk of keys that it sees."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portakern._contract.calls import KeyedCall, Results
from portakern._contract.fields import arrays_of, replace
from portakern._contract.key_range import Band, band_of, bounds_of
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import Block, Grid, run_of
from portakern._libraries.dask.ordering import Pairs
from portakern._portable.blocks import take


def run_pairs(
    graph: Graph, grid: Grid, call: Any, kernel: Callable[..., Results], *others: Any
) -> Pairs:
    """Add ``kernel(part, *others)`` for each pair. A part knows its origin."""
    is_sparse = "indices" in arrays_of(call)
    if call.scoring.keys.q_offset is None and not is_sparse:
        call = replace(call, q_offset=call.kv.kv_len - call.q.shape[-2])
    part_at, known = graph.cut_call(call, grid._asdict()), _known_range(call)
    pairs = {}
    for block in grid.blocks():
        every = range(len(grid.keys) - 1)
        for keys in every if is_sparse else _in_play(grid, block, *known):
            part = replace(
                part_at(block._asdict() | {"keys": keys}),
                first_head=grid.q_heads[block.q_heads],
                first_query=grid.queries[block.queries],
                first_key=grid.keys[keys],
            )
            pairs[block, keys] = graph.task("kernel", kernel, part, *others)
    return pairs


def _known_range(call: KeyedCall) -> tuple[Band, Any, Any]:
    """Leave out bounds in Dask arrays: reading them would compute them."""
    lazy = [n for n, x in arrays_of(call).items() if not isinstance(x, np.ndarray)]
    dropped = {"q_offsets", "starts", "stops"}.intersection(lazy)
    return band_of(call), *bounds_of(replace(call, **dict.fromkeys(dropped)))


def _in_play(
    grid: Grid, block: Block, band: Band, starts: Any, stops: Any
) -> Sequence[int]:
    queries = run_of(grid.queries, block.queries)
    runs = (*map(run_of, grid.batch, block.batch), queries)
    query = np.arange(queries.start, queries.stop)
    start = np.maximum(query + band.band_start, band.start)
    stop = np.minimum(query + band.band_stop, band.stop)
    start = start if starts is None else np.maximum(start, take(starts, *runs))
    stop = stop if stops is None else np.minimum(stop, take(stops, *runs))
    start, stop = np.broadcast_arrays(start, stop)
    seeing = start < stop
    # Each query's range opens at one chunk and closes after another.
    opens = np.searchsorted(grid.keys, start[seeing], side="right") - 1
    closes = np.searchsorted(grid.keys, stop[seeing], side="left")
    opened, closed = (np.bincount(x, minlength=len(grid.keys)) for x in (opens, closes))
    return [int(number) for number in np.flatnonzero(np.cumsum(opened - closed))]
