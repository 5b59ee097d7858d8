"""The lightning indexer: the best keys of each chunk, then the best of those."""

import math
from functools import partial

import numpy as np

from portakern._contract import IndexerCall, Results, dtype_name, sum_dtype
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import plan_grid, shape_of
from portakern._libraries.dask.kernel import run_kernel
from portakern._libraries.dask.key_range import ChunkedRange, within
from portakern._libraries.dask.pairs import by_queries, head_by_head


def lightning_indexer(call: IndexerCall, backend: str | None) -> Results:
    graph = Graph("lightning_indexer", call, backend)
    # A score is a sum over a group of query heads, taken before any selection.
    grid = plan_grid([call.q], [call.k], whole_groups=True)
    q = graph.cut("q", call.q, grid.q_axes)
    k = graph.cut("k", call.k, grid.k_axes)
    weights = graph.cut("weights", call.weights, grid.q_axes)
    ranges = ChunkedRange(graph, grid, call.keys)

    pairs = {}
    for block in grid.blocks():
        for keys, key_range in ranges.pairs(block):
            pair = call._replace(
                q=q[block.q_index],
                k=k[block.k_index(keys)],
                weights=weights[block.q_index],
                keys=key_range,
                return_scores=True,
            )
            pairs[block, keys] = graph.task(
                "kernel", _select, pair, grid.keys[keys], backend
            )
    slots = math.prod(cuts[-1] for cuts in grid.selection_axes) * call.top_k
    parts = by_queries(graph, pairs, [call.q], [call.k], 2 * slots)  # index and score

    dtype = sum_dtype(dtype_name(call.q))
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


def _select(call: IndexerCall, first_key: int, backend: str | None) -> Results:
    call = call._replace(
        keys=within(call.keys, call.q, call.k, first_key),
        top_k=min(call.top_k, call.k.shape[-2]),
    )
    indices, scores = run_kernel(call, backend)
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
