"""Join partial attention results through their ``lse``."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from portakern._contract import (
    Array,
    AttentionCall,
    Results,
    SparseCall,
    dtype_name,
    sum_dtype,
)
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import (
    Cuts,
    Grid,
    Index,
    indices_of,
    leading_cuts,
    shape_of,
)
from portakern._libraries.dask.pairs import Pairs, by_queries, head_by_head
from portakern._libraries.numpy import numpy_dtype
from portakern._ops import merge as _merge


def merge_attention(
    outs: Sequence[Array], lses: Sequence[Array], sinks: Array | None
) -> tuple[Array, Array]:
    graph = Graph("merge_attention", *outs, *lses, sinks)
    axes = leading_cuts(outs[0].ndim - 1, *outs)
    chunked = [
        (graph.cut(f"outs[{i}]", out, axes), graph.cut(f"lses[{i}]", lse, axes))
        for i, (out, lse) in enumerate(zip(outs, lses, strict=True))
    ]
    parts: dict[Index, list[Any]] = {}
    for index in indices_of(axes):
        parts[index] = [(out[index], lse[index]) for out, lse in chunked]
        if len(outs) == 1:  # Even alone, the rows that saw no key become zeros.
            parts[index] = [graph.task("merge", _join, *parts[index])]
    value_dim, dtype = outs[0].shape[-1], dtype_name(outs[0])
    results = _merge_parts(graph, parts, axes, value_dim, dtype, sinks)
    return _out_and_lse(graph, results, axes, value_dim, dtype)


def merge_over_keys(
    graph: Graph, call: AttentionCall | SparseCall, grid: Grid, pairs: Pairs
) -> Results:
    """Finish a call, given the partial result of each pair of chunks."""
    q_side = [call.q, call.indices] if isinstance(call, SparseCall) else [call.q]
    value_dim = call.v.shape[-1]
    size = math.prod(call.q.shape[:-1]) * value_dim
    parts = by_queries(graph, pairs, q_side, [call.k, call.v], size)
    dtype = sum_dtype(dtype_name(call.q)) if call.unrounded else dtype_name(call.q)
    results = _merge_parts(graph, parts, grid.q_axes, value_dim, dtype, call.sinks)
    results = head_by_head(graph, grid, pairs, results)
    return _out_and_lse(graph, results, grid.q_axes, value_dim, dtype)


def _merge_parts(
    graph: Graph,
    parts: Mapping[Index, Sequence[Any]],
    axes: Sequence[Cuts],
    value_dim: int,
    dtype: str,
    sinks: Array | None,
) -> Mapping[Index, TaskRef]:
    """Merge each chunk's partial results, add the sinks, and round."""
    chunked_sinks = graph.cut("sinks", sinks, [axes[-2]])
    results = {}
    for index in indices_of(axes):
        if index in parts:
            total = graph.combine("merge", _join, parts[index])
        else:
            shape = (*shape_of(axes, index), value_dim)
            total = graph.task("blank", _see_nothing, shape, sum_dtype(dtype))
        heads = index[-2:-1]
        results[index] = graph.task(
            "round", _finish, total, chunked_sinks[heads], dtype
        )
    return results


def _out_and_lse(
    graph: Graph,
    results: Mapping[Index, TaskRef],
    axes: Sequence[Cuts],
    value_dim: int,
    dtype: str,
) -> tuple[Array, Array]:
    out, lse = graph.arrays(
        Output("out", results, axes, (value_dim,), dtype, 0),
        Output("lse", results, axes, (), sum_dtype(dtype), 1),
    )
    return out, lse


def _see_nothing(shape: tuple[int, ...], dtype: str) -> Results:
    return np.zeros(shape, dtype), np.full(shape[:-1], -np.inf, dtype)


def _join(*parts: Results, sinks: Array | None = None) -> Results:
    outs = [out.astype(lse.dtype, copy=False) for out, lse in parts]
    return _merge.merge_attention(outs, [lse for _, lse in parts], sinks=sinks)


def _finish(total: Results, sinks: Array | None, dtype: str) -> Results:
    out, lse = total if sinks is None else _join(total, sinks=sinks)
    return out.astype(numpy_dtype(dtype), copy=False), lse
