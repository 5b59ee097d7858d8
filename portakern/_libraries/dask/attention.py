"""Dense or sparse attention: a task for each pair of chunks, merged over the keys."""

import math

from portakern._contract.calls import AttentionCall, Results
from portakern._libraries.dask.graph import Graph
from portakern._libraries.dask.grid import plan_grid
from portakern._libraries.dask.merge import merge_parts, out_and_lse
from portakern._libraries.dask.ordering import by_queries, head_by_head
from portakern._libraries.dask.pairs import run_pairs
from portakern._libraries.dask.sums import attend_exactly


def build(call: AttentionCall, backend: str | None) -> Results:
    graph, grid = Graph(call.name, call, backend), plan_grid(call)
    partial = call._replace(sinks=None, return_lse=True, unrounded=True)
    pairs = run_pairs(graph, grid, partial, attend_exactly, backend)
    out, _ = call.results
    parts = by_queries(graph, pairs, call, math.prod(out.shape))
    results = merge_parts(graph, parts, grid.q_axes, out, call.sinks)
    results = head_by_head(graph, grid, pairs, results)
    return out_and_lse(graph, results, grid.q_axes, out)
