"""Attention: one task for each pair of chunks in play, merged over the keys."""

from typing import Any

from portakern._contract import AttentionCall, BackwardCall, Results
from portakern._libraries.dask.graph import Chunks, Graph
from portakern._libraries.dask.grid import Grid, plan_grid
from portakern._libraries.dask.kernel import run_kernel
from portakern._libraries.dask.key_range import ChunkedRange, within
from portakern._libraries.dask.merge import merge_over_keys
from portakern._libraries.dask.pairs import Pairs


def attention(call: AttentionCall, backend: str | None) -> Results:
    graph = Graph("attention", call, backend)
    grid = plan_grid([call.q], [call.k, call.v], mask=call.scoring.mask)
    partial = call._replace(sinks=None, return_lse=True)
    return merge_over_keys(
        graph, call, grid, score_pairs(graph, grid, partial, backend)
    )


def score_pairs(
    graph: Graph,
    grid: Grid,
    call: AttentionCall | BackwardCall,
    backend: str | None,
    **per_query: Chunks,
) -> Pairs:
    """Run a call, unrounded, on each pair of chunks in play.

    `per_query` holds the record's other fields that are cut like q.
    """
    per_query["q"] = graph.cut("q", call.q, grid.q_axes)
    k, v = graph.cut("k", call.k, grid.k_axes), graph.cut("v", call.v, grid.k_axes)
    mask = graph.cut("mask", call.scoring.mask, (*grid.q_axes, grid.keys))
    ranges = ChunkedRange(graph, grid, call.scoring.keys)

    pairs = {}
    for block in grid.blocks():
        fields: dict[str, Any] = {
            name: chunks[block.q_index] for name, chunks in per_query.items()
        }
        for keys, key_range in ranges.pairs(block):
            scoring = call.scoring._replace(
                mask=mask[*block.q_index, keys], keys=key_range
            )
            index = block.k_index(keys)
            pair = call._replace(
                k=k[index], v=v[index], scoring=scoring, unrounded=True, **fields
            )
            pairs[block, keys] = graph.task(
                "kernel", _run_pair, pair, grid.keys[keys], backend
            )
    return pairs


def _run_pair(
    call: AttentionCall | BackwardCall, first_key: int, backend: str | None
) -> Results:
    keys = within(call.scoring.keys, call.q, call.k, first_key)
    return run_kernel(call._replace(scoring=call.scoring._replace(keys=keys)), backend)
