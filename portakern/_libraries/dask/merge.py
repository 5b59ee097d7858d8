"""Join partial attention results through their ``lse`` and its rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from portakern._contract.calls import Result, Results
from portakern._contract.dtypes import Array, acc_dtype, dtype_name
from portakern._libraries.dask.graph import Graph, Output
from portakern._libraries.dask.grid import (
    Cuts,
    Index,
    indices_of,
    leading_cuts,
    shape_of,
)
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.numpy import numpy_dtype
from portakern._portable.softmax import merge


def build(outs: Results, lses: Results, sinks: Array | None) -> Results:
    graph, axes = Graph("merge_attention", *outs, *lses, sinks), leading_cuts(*outs)
    chunked = [
        (graph.cut(f"outs[{i}]", out, axes), graph.cut(f"lses[{i}]", lse, axes))
        for i, (out, lse) in enumerate(zip(outs, lses, strict=True))
    ]
    parts: dict[Index, list[Any]] = {}
    for index in indices_of(axes):
        parts[index] = [(out(index), lse(index), 0) for out, lse in chunked]
        if len(outs) == 1:  # Even alone, the rows that saw no key become zeros.
            parts[index] = [graph.task("merge", join, *parts[index])]
    out = Result(outs[0].shape, dtype_name(outs[0]))
    return out_and_lse(graph, merge_parts(graph, parts, axes, out, sinks), axes, out)


def merge_parts(
    graph: Graph,
    parts: Mapping[Index, Sequence[Any]],
    axes: Sequence[Cuts],
    out: Result,
    sinks: Array | None,
) -> Mapping[Index, TaskRef]:
    """Merge each chunk's partial results, add the sinks, and round."""
    by_head = None if sinks is None else graph.cut("sinks", sinks, [axes[-2]])
    results = {}
    for index in indices_of(axes):
        if index in parts:
            total = graph.combine("merge", join, parts[index])
        else:
            shape = (*shape_of(axes, index), out.shape[-1])
            total = graph.task("blank", _see_nothing, shape, acc_dtype(out))
        own_sinks = by_head and by_head(index[-2:-1])
        results[index] = graph.task("round", _finish, total, own_sinks, out.dtype)
    return results


def out_and_lse(
    graph: Graph, results: Mapping[Index, TaskRef], axes: Sequence[Cuts], out: Result
) -> Results:
    return graph.arrays(
        Output("out", results, axes, out.shape[-1:], out.dtype, 0),
        Output("lse", results, axes, (), acc_dtype(out), 1),
    )


def join(*parts: Results) -> Results:
    """Merge ``(out, lse, rest)``. Less the largest, an ``lse`` can hold its rest."""
    top = np.max([lse for _, lse, _ in parts], axis=0)
    top = np.where(top == -np.inf, 0, top)
    outs = tuple(out.astype(top.dtype, copy=False) for out, _, _ in parts)
    logs = tuple((lse - top) + rest for _, lse, rest in parts)
    with NUMPY.quietly():  # Not the kernel: the call may have named another back end.
        out, log_sum = merge(np, outs, logs, None)
    lse = top + log_sum
    return out, lse, np.where(lse == -np.inf, 0, (top - lse) + log_sum)


def with_sinks(total: Results, sinks: Array | None) -> Results:
    if sinks is None:
        return total
    out, lse, _ = total
    return join(
        total, (np.zeros_like(out), np.broadcast_to(sinks[:, None], lse.shape), 0)
    )


def _see_nothing(shape: tuple[int, ...], dtype: str) -> Results:
    return np.zeros(shape, dtype), np.full(shape[:-1], -np.inf, dtype), 0


def _finish(total: Results, sinks: Array | None, dtype: str) -> Results:
    out, lse, _ = with_sinks(total, sinks)
    return out.astype(numpy_dtype(dtype), copy=False), lse
