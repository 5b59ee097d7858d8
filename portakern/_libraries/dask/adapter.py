"""The adapter for Dask arrays."""

# mypy: allow-untyped-calls

import math
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import handle_out
from numpy.typing import NDArray

from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of
from portakern._dispatch import BackendError, Route
from portakern._libraries.base import Library
from portakern._libraries.dask import (
    attention,
    backward,
    indexer,
    merge,
    planning,
    quantize,
    rope,
    weights,
)
from portakern._libraries.numpy import numpy_dtype

_GRAPHS: dict[str, Any] = {
    "rope": rope.build,
    "attention": attention.build,
    "sparse_attention": attention.build,
    "attention_backward": backward.build,
    "sparse_attention_backward": backward.build,
    "attention_weights": weights.build,
    "lightning_indexer": indexer.build,
}


class DaskLibrary(Library):
    # Folding the batch axes would merge chunks.
    takes_batch_axes = True
    # Ranges that can be read keep pairs of chunks out of the graph.
    takes_host_arguments = True

    def check(self, name: str, array: Array) -> str:
        if any(math.isnan(size) for size in array.shape):
            raise ValueError(
                f"{name} must have known chunk sizes, got shape {array.shape}; "
                f"call {name}.compute_chunk_sizes()"
            )
        if type(array._meta) is not np.ndarray:
            kind = type(array._meta)
            raise TypeError(
                f"{name} must have plain NumPy chunks, "
                f"got {kind.__module__}.{kind.__name__}; convert them with map_blocks"
            )
        return "cpu"

    def is_plain(self, array: Array) -> bool:
        return bool(array.dtype.isnative)

    def plain(self, array: Array) -> Array:
        return array.astype(array.dtype.newbyteorder("="))

    def dtype(self, name: str, like: Array) -> Any:
        return numpy_dtype(name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        axes = list(range(array.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return array.transpose(axes)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        return da.from_array(array, chunks=-1)

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.compute())

    def assign(self, out: Array, result: Array) -> None:
        # As in Dask's own functions, `out` comes to stand for the new graph.
        # Item assignment would also compute the values that it replaces.
        result = result.astype(out.dtype).rechunk(out.chunks)
        if planning.IS_ON:
            out._expr = result.expr
        else:
            handle_out(out, result)

    def run(self, route: Route, call: Call) -> Results:
        if route.requested == "cupy":
            raise BackendError(
                f"the cupy back end cannot run {call.name}: it does not take Dask "
                "arrays, whose chunks are in host memory; leave out backend="
            )
        if "block_table" in arrays_of(call):
            raise TypeError(
                "block_table cannot be used with Dask arrays, since any query may need "
                "any chunk of the pool; pass NumPy arrays, or pass each row's keys and "
                "values in their order, without a table"
            )
        results: Results = _GRAPHS[call.name](call, route.requested)
        return results

    def quantize(self, x: Array, dtype: str) -> Results:
        return quantize.build(x, dtype)

    def merge(
        self, outs: Results, lses: Results, sinks: Array | None, seq_major: bool
    ) -> Results:
        return merge.build(outs, lses, sinks)


LIBRARY = DaskLibrary(planning.NAMESPACE)
