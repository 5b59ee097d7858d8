"""Attention's gradients: each pair of chunks gives a term of each sum.

The terms add up because every pair is given the whole call's ``out`` and ``lse``.
Where that ``lse`` is coarse, a first pass finds each pair's share of the softmax.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np
from dask.task_spec import TaskRef

from portakern._contract.calls import BackwardCall, Result, Results
from portakern._contract.dtypes import Array
from portakern._contract.lse import is_coarse, refine
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import Cuts, Index, indices_of, plan_grid, shape_of
from portakern._libraries.dask.ordering import (
    by_bias,
    by_keys,
    by_queries,
    head_by_head,
    keys_pass,
)
from portakern._libraries.dask.pairs import check_chunks, cut_pairs
from portakern._libraries.dask.sums import share, sum_pairs
from portakern._libraries.numpy import numpy_dtype


def build(call: BackwardCall, backend: str | None) -> Results:
    grid = plan_grid(call)
    shape = call.results[3].shape if call.addend else ()
    axes = grid.pair_axes(shape if call.indices is None else shape[:-1])
    check_chunks("dbias", axes)
    graph = Graph(call.name, call, backend)
    parts = cut_pairs(graph, grid, call._replace(unrounded=True))
    remade = ["mask", "bias", *(["k"] if keys_pass(call, call.q.size) else [])]
    own, totals = sum_pairs(graph, parts, remade, backend)
    pairs = {
        pair: graph.task(
            "kernel", _differentiate, part, own.get(pair), totals.get(pair[0]), backend
        )
        for pair, part in parts.items()
    }
    # Picking a term in a task of its own frees it from the others.
    dq, dk, dv, *dbias = (
        {pair: graph.task("term", itemgetter(i), task) for pair, task in pairs.items()}
        for i in range(len(call.results))
    )
    dq_terms, results = by_queries(graph, dq, call, call.q.size), call.results
    gradients = [
        each._replace(results=head_by_head(graph, grid, pairs, each.results))
        for each in (
            _gradient(graph, "dq", results[0], dq_terms, grid.q_axes),
            _gradient(graph, "dk", results[1], by_keys(dk), grid.k_axes),
            _gradient(graph, "dv", results[2], by_keys(dv), grid.k_axes),
        )
    ]
    if dbias:
        # Each partial sum that waits is as large as the bias, so add them in twos.
        terms = {
            index: [graph.combine("sum", _add, each, fan_in=2)]
            for index, each in by_bias(dbias[0], axes).items()
        }
        gradients.append(_gradient(graph, "dbias", results[3], terms, axes))
    return graph.arrays(*gradients)


def _differentiate(
    call: BackwardCall, own: Results, total: Results | None, backend: str | None
) -> Results:
    """`own` and `total` come from `sum_pairs`, where this chunk's keys are not all."""
    if total is None:
        return run_on_host(call, backend)
    # Scale the gradients of this chunk's own softmax, which the kernel refines itself.
    # With `lse_rest` it would trust the first pass, whose logits may round otherwise.
    coarse = is_coarse(np, call.lse)
    shares = np.where(coarse, share(own, *refine(np, call.lse, *total[1:])), 1)
    dlse = None if call.dlse is None else call.dlse * shares
    dout = call.dout.astype(shares.dtype) * shares[..., None]
    lse = np.where(coarse, own[1], call.lse)
    return run_on_host(call._replace(lse=lse, dout=dout, dlse=dlse), backend)


def _gradient(
    graph: Graph,
    name: str,
    result: Result,
    terms: Mapping[Index, Sequence[TaskRef]],
    axes: Sequence[Cuts],
) -> Output:
    """Sum each chunk's terms of one gradient, and round it."""
    tail, results = result.shape[len(axes) :], {}
    for index in indices_of(axes):
        if index in terms:
            total = graph.combine("sum", _add, terms[index])
        else:
            total = graph.task("blank", np.zeros, (*shape_of(axes, index), *tail))
        results[index] = graph.task("round", _round, total, result.dtype)
    return Output(name, results, axes, tail, result.dtype)


def _add(first: Array, *others: Array) -> Array:
    return sum(others, first)


def _round(total: Array, dtype: str) -> Results:
    return (total.astype(numpy_dtype(dtype), copy=False),)
