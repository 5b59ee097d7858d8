"""Dense or sparse attention: a task for each pair of chunks, merged over the keys."""

import math

import numpy as np

from portakern._contract.calls import AttentionCall, Origin, Results
from portakern._contract.fields import replace
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import plan_grid
from portakern._libraries.dask.merge import merge_parts, out_and_lse
from portakern._libraries.dask.ordering import by_queries, head_by_head
from portakern._libraries.dask.pairs import run_pairs
from portakern._libraries.dask.sums import attend_exactly


def build(call: AttentionCall, backend: str | None) -> Results:
    graph, grid = Graph(call.name, call, backend), plan_grid(call)
    partial = call._replace(sinks=None, return_lse=True, unrounded=True)
    pairs = run_pairs(graph, grid, partial, _attend, call.kv.kv_len, backend)
    out, _ = call.results
    parts = by_queries(graph, pairs, call, math.prod(out.shape))
    results = merge_parts(graph, parts, grid.q_axes, out, call.sinks)
    results = head_by_head(graph, grid, pairs, results)
    return out_and_lse(graph, results, grid.q_axes, out)


def _attend(call: AttentionCall, kv_len: int, backend: str | None) -> Results:
    if call.indices is not None:
        indices, first = call.indices.astype(np.int64), call.scoring.origin.first_key
        # An index past every key is past this chunk too, and so still gives NaN.
        here = (indices < first + call.kv.kv_len) | (indices >= kv_len)
        local = np.where(here & (indices >= first), indices - first, -1)
        call = replace(call, indices=local, **Origin()._asdict())
    return attend_exactly(call, backend)
