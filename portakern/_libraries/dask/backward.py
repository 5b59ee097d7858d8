"""Attention's gradients: each pair of chunks gives a term of three sums.

The terms add up because every pair is given the whole call's ``out`` and ``lse``.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np
from dask.task_spec import TaskRef

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array, dtype_name
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import Cuts, Index, indices_of, plan_grid, shape_of
from portakern._libraries.dask.ordering import by_keys, by_queries, head_by_head
from portakern._libraries.dask.pairs import run_pairs
from portakern._libraries.numpy import numpy_dtype


def build(call: BackwardCall, backend: str | None) -> Results:
    graph, grid = Graph(call.name, call, backend), plan_grid(call)
    pairs = run_pairs(graph, grid, call._replace(unrounded=True), run_on_host, backend)
    # Picking a term in a task of its own frees it from the other two.
    dq, dk, dv = (
        {pair: graph.task("term", itemgetter(i), task) for pair, task in pairs.items()}
        for i in range(3)
    )
    dq_terms = by_queries(graph, dq, call, call.q.size)
    gradients = (
        _gradient(graph, "dq", call.q, dq_terms, grid.q_axes),
        _gradient(graph, "dk", call.kv.k, by_keys(dk), grid.k_axes),
        _gradient(graph, "dv", call.kv.v, by_keys(dv), grid.k_axes),
    )
    return graph.arrays(
        *(
            each._replace(results=head_by_head(graph, grid, pairs, each.results))
            for each in gradients
        )
    )


def _gradient(
    graph: Graph,
    name: str,
    like: Array,
    terms: Mapping[Index, Sequence[TaskRef]],
    axes: Sequence[Cuts],
) -> Output:
    """Sum each chunk's terms of one gradient, and round it."""
    dim, dtype = like.shape[-1], dtype_name(like)
    results = {}
    for index in indices_of(axes):
        if index in terms:
            total = graph.combine("sum", _add, terms[index])
        else:
            total = graph.task("blank", np.zeros, (*shape_of(axes, index), dim))
        results[index] = graph.task("round", _round, total, dtype)
    return Output(name, results, axes, (dim,), dtype)


def _add(first: Array, *others: Array) -> Array:
    return sum(others, first)


def _round(total: Array, dtype: str) -> Results:
    return (total.astype(numpy_dtype(dtype), copy=False),)
