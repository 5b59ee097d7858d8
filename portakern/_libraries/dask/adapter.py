"""The adapter for Dask arrays."""

# mypy: allow-untyped-calls

import math
from collections.abc import Sequence
from typing import Any

import array_api_compat.dask.array
import dask.array as da
import numpy as np
from dask.array.core import handle_out
from numpy.typing import NDArray

from portakern._contract import Array, Call, Results
from portakern._dispatch import OPERATIONS, BackendError
from portakern._libraries import dask as _dask
from portakern._libraries.base import Library
from portakern._libraries.numpy import numpy_dtype


class DaskLibrary(Library):
    # Folding the batch axes would merge chunks.
    takes_batch_axes = True
    # Ranges that can be read keep pairs of chunks out of the graph.
    takes_host_arguments = True

    def __init__(self) -> None:
        super().__init__(array_api_compat.dask.array)
        self.name = "dask"

    def accept(self, name: str, array: Array) -> Array:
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
        if array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def device(self, array: Array) -> str:
        return "cpu"

    def dtype(self, name: str, like: Array) -> Any:
        return numpy_dtype(name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        return array.swapaxes(first, second)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        return da.from_array(array, chunks=-1)

    def host_view(self, array: Array) -> None:
        return None

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.compute())

    def assign(self, out: Array, result: Array) -> None:
        # As in Dask's own functions, `out` comes to stand for the new graph.
        # Item assignment would also compute the values that it replaces.
        handle_out(out, result.astype(out.dtype).rechunk(out.chunks))

    def run(self, call: Call, backend: str | None) -> Results:
        operation = OPERATIONS[type(call)]
        if backend == "cupy":
            raise BackendError(
                f"the cupy back end cannot run {operation}: it does not take Dask "
                "arrays, whose chunks are in host memory; leave out backend="
            )
        results: Results = getattr(_dask, operation)(call, backend)
        return results

    def merge(
        self, outs: Sequence[Array], lses: Sequence[Array], sinks: Array | None
    ) -> tuple[Array, Array]:
        return _dask.merge_attention(outs, lses, sinks)


LIBRARY = DaskLibrary()
