"""Attention's weights: each chunk's own softmax, times its share of the whole."""

import numpy as np

from portakern._contract.calls import Results, WeightsCall
from portakern._contract.dtypes import Array, acc_dtype, dtype_name
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import plan_grid, shape_of
from portakern._libraries.dask.merge import with_sinks
from portakern._libraries.dask.pairs import check_chunks, cut_pairs
from portakern._libraries.dask.sums import share, sum_pairs
from portakern._libraries.numpy import numpy_dtype


def build(call: WeightsCall, backend: str | None) -> Results:
    grid = plan_grid(call)
    axes = *grid.q_axes, grid.keys
    check_chunks("the weights", axes)
    graph = Graph(call.name, call, backend)
    parts = cut_pairs(graph, grid, call)
    own, totals = sum_pairs(graph, parts, (), backend)
    dtype, pairs = dtype_name(call.q), {}
    for pair, part in parts.items():
        if pair not in own:
            pairs[pair] = graph.task("kernel", run_on_host, part, backend)
            continue
        # This task does not wait for the sums, so its keys need not either.
        alone = graph.task("kernel", _weigh_alone, part, backend)
        sums = own[pair], totals[pair[0]], part.sinks
        pairs[pair] = graph.task("scale", _scale, alone, *sums, dtype)
    results = {}
    for block in grid.blocks():
        for keys in range(len(grid.keys) - 1):
            index = *block.q_index, keys
            results[index] = pairs.get((block, keys)) or graph.task(
                "blank", _hidden, shape_of(axes, index), dtype
            )
    return graph.arrays(Output("weights", results, axes, (), dtype))


def _weigh_alone(call: WeightsCall, backend: str | None) -> Array:
    wide = call._replace(q=call.q.astype(acc_dtype(call.q), copy=False), sinks=None)
    return run_on_host(wide, backend)[0]


def _scale(
    weights: Array, own: Results, total: Results, sinks: Array | None, dtype: str
) -> Results:
    factors: Array = share(own, *with_sinks(total, sinks)[1:])[..., None]
    # A hidden key has no weight even in a row of NaN.
    weights = np.where(weights == 0, weights, weights * factors)
    return (weights.astype(numpy_dtype(dtype), copy=False),)


def _hidden(shape: tuple[int, ...], dtype: str) -> Results:
    return (np.zeros(shape, numpy_dtype(dtype)),)
