"""Sparse attention: each chunk of keys serves the indices that fall in it."""

import numpy as np

from portakern._contract import Results, SparseCall
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import plan_grid
from portakern._libraries.dask.kernel import run_kernel
from portakern._libraries.dask.merge import merge_over_keys


def sparse_attention(call: SparseCall, backend: str | None) -> Results:
    graph = Graph("sparse_attention", call, backend)
    grid = plan_grid([call.q], [call.k, call.v], indices=call.indices)
    q = graph.cut("q", call.q, grid.q_axes)
    k, v = graph.cut("k", call.k, grid.k_axes), graph.cut("v", call.v, grid.k_axes)
    indices = graph.cut("indices", call.indices, grid.selection_axes)
    kv_len = grid.keys[-1]

    pairs = {}
    for block in grid.blocks():
        for keys, first_key in enumerate(grid.keys[:-1]):
            pair = call._replace(
                q=q[block.q_index],
                k=k[block.k_index(keys)],
                v=v[block.k_index(keys)],
                indices=indices[block.selection_index],
                sinks=None,
                return_lse=True,
                unrounded=True,
            )
            pairs[block, keys] = graph.task(
                "kernel", _attend, pair, first_key, kv_len, backend
            )
    return merge_over_keys(graph, call, grid, pairs)


def _attend(
    call: SparseCall, first_key: int, kv_len: int, backend: str | None
) -> Results:
    indices = call.indices.astype(np.int64, copy=False)
    # An index past every key is past this chunk too, and so still gives NaN.
    here = (indices < first_key + call.k.shape[-2]) | (indices >= kv_len)
    local = np.where(here & (indices >= first_key), indices - first_key, -1)
    return run_kernel(call._replace(indices=local), backend)
