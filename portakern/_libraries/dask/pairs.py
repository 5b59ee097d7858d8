"""Run a call on each pair of a chunk of queries and a chunk of keys that it sees."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portakern._contract.calls import KeyedCall, Results
from portakern._contract.fields import arrays_of, replace
from portakern._contract.key_range import Band, band_of, bounds_of, ranges_on_host
from portakern._contract.lists import is_sparse
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import Block, Cuts, Grid, run_of
from portakern._libraries.dask.lists import Lists
from portakern._libraries.dask.ordering import Pairs
from portakern._portable.blocks import take

# Building a graph of more would take hours, and tens of gigabytes.
_MOST_PAIRS = 2**25


def run_pairs(
    graph: Graph, grid: Grid, call: Any, kernel: Callable[..., Results], *others: Any
) -> Pairs:
    """Add ``kernel(part, *others)`` for each pair."""
    parts = cut_pairs(graph, grid, call).items()
    return {pair: graph.task("kernel", kernel, part, *others) for pair, part in parts}


def cut_pairs(graph: Graph, grid: Grid, call: Any) -> dict[tuple[Block, int], Any]:
    """Give each pair its part of the call, which knows its origin."""
    if call.scoring.keys.q_offset is None:
        call = replace(call, q_offset=call.kv.kv_len - call.q.shape[-2])
    lists = Lists(grid, call) if is_sparse(call) else None
    in_play, cuts = _keys_by_block(grid, call, lists), grid._asdict()
    part_at, parts = graph.cut_call(call, cuts | {"lists": lists and lists.rows}), {}
    for block, numbers in in_play.items():
        for keys in map(int, numbers):
            part = part_at(block._asdict() | {"keys": keys, "lists": block.queries})
            if lists is not None:
                part = part._replace(indices=lists.for_keys(part.indices, keys))
            parts[block, keys] = replace(
                part,
                first_head=grid.q_heads[block.q_heads],
                first_query=grid.queries[block.queries],
                first_key=grid.keys[keys],
            )
    return parts


def _keys_by_block(
    grid: Grid, call: KeyedCall, lists: Lists | None
) -> dict[Block, Any]:
    """List the chunks of keys that each block meets, before any task is made."""
    count = math.prod(len(cuts) - 1 for cuts in grid.q_axes)
    known, in_play = _known_range(call), {}
    for block in grid.blocks():
        if count > _MOST_PAIRS:
            break
        in_range = _in_play(grid, block, *known)
        in_play[block] = in_range if lists is None else lists.in_play(block, in_range)
        count += max(len(in_play[block]) - 1, 0)
    if count > _MOST_PAIRS:
        raise ValueError(
            "q and k must have at most 2**25 pairs of chunks in range, got more; "
            "rechunk them into larger chunks"
        )
    return in_play


def check_chunks(name: str, axes: Sequence[Cuts]) -> None:
    """A result that spans queries and keys has tasks even for pairs out of range."""
    if math.prod(len(cuts) - 1 for cuts in axes) > _MOST_PAIRS:
        raise ValueError(
            f"{name} must have at most 2**25 chunks, got more; "
            "rechunk q and k into larger chunks"
        )


def _known_range(call: KeyedCall) -> tuple[Band, Any, Any]:
    """Leave out bounds in Dask arrays: reading them would compute them."""
    lazy = [n for n, x in arrays_of(call).items() if not isinstance(x, np.ndarray)]
    dropped = {"q_offsets", "starts", "stops"}.intersection(lazy)
    return band_of(call), *bounds_of(replace(call, **dict.fromkeys(dropped)))


def _in_play(grid: Grid, block: Block, band: Band, starts: Any, stops: Any) -> Any:
    queries = run_of(grid.queries, block.queries)
    runs = (*map(run_of, grid.batch, block.batch), queries)
    start, stop = ranges_on_host(band, queries, take(starts, *runs), take(stops, *runs))
    seeing = start < stop
    # Each query's range opens at one chunk and closes after another.
    opens = np.searchsorted(grid.keys, start[seeing], side="right") - 1
    closes = np.searchsorted(grid.keys, stop[seeing], side="left")
    opened, closed = (np.bincount(x, minlength=len(grid.keys)) for x in (opens, closes))
    return np.flatnonzero(np.cumsum(opened - closed))
