"""Rounding to 8 bits: one task for each chunk of rows."""

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import indices_of, leading_cuts
from portakern._libraries.numpy import LIBRARY as NUMPY


def build(x: Array, dtype: str) -> Results:
    graph, axes = Graph("quantize", x, dtype), leading_cuts(x)
    chunk_at = graph.cut("x", x, axes)
    results = {
        index: graph.task("kernel", _quantize, chunk_at(index), dtype)
        for index in indices_of(axes)
    }
    return graph.arrays(
        Output("values", results, axes, x.shape[-1:], dtype, 0),
        Output("scale", results, axes, (), "float32", 1),
    )


def _quantize(x: Array, dtype: str) -> Results:
    return NUMPY.quantize(x, dtype)  # The adapter itself could not be sent to a worker.
