"""The lightning indexer: the best keys of each chunk, then the best of those."""

import math
from functools import partial

import numpy as np

from portakern._contract.calls import IndexerCall, Results
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import plan_grid, shape_of
from portakern._libraries.dask.ordering import by_queries, head_by_head
from portakern._libraries.dask.pairs import run_pairs


def build(call: IndexerCall, backend: str | None) -> Results:
    # A score is a sum over a group of query heads, taken before any selection.
    graph, grid = Graph(call.name, call, backend), plan_grid(call, whole_groups=True)
    pairs = run_pairs(graph, grid, call._replace(return_scores=True), _select, backend)
    whole, dtype, _ = call.results[1]
    parts = by_queries(graph, pairs, call, 2 * math.prod(whole))  # index and score
    results = {}
    for block in grid.blocks():
        best = None
        if block.q_index in parts:
            best = graph.combine(
                "merge", partial(_best, call.top_k), parts[block.q_index]
            )
        shape = (*shape_of(grid.selection_axes, block.selection_index), call.top_k)
        results[block.selection_index] = graph.task("pad", _pad, best, shape, dtype)
    selected = head_by_head(graph, grid, pairs, results)
    return graph.arrays(
        Output("indices", selected, grid.selection_axes, (call.top_k,), "int32", 0),
        Output("scores", selected, grid.selection_axes, (call.top_k,), dtype, 1),
    )


def _select(call: IndexerCall, backend: str | None) -> Results:
    first_key, top_k = call.scoring.origin.first_key, min(call.top_k, call.kv.kv_len)
    indices, scores = run_on_host(call._replace(top_k=top_k), backend)
    return np.where(indices < 0, indices, indices + first_key), scores


def _best(top_k: int, *parts: Results) -> Results:
    """Merge selections that come in the order of their keys."""
    indices, scores = (np.concatenate(x, axis=-1) for x in zip(*parts, strict=True))
    # The sort is stable and puts NaN last, so ties still go to the lower index.
    order = np.lexsort((-scores, indices < 0), axis=-1)[..., :top_k]
    return tuple(np.take_along_axis(x, order, axis=-1) for x in (indices, scores))


def _pad(best: Results | None, shape: tuple[int, ...], dtype: str) -> Results:
    padded = np.full(shape, -1, np.int32), np.full(shape, -np.inf, dtype)
    for slots, found in zip(padded, best or (), strict=False):
        slots[..., : found.shape[-1]] = found
    return padded
