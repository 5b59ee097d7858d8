"""Chunk a call's arrays at random, as a target for the shared checks."""

from dataclasses import dataclass

import dask
import dask.array as da
import ml_dtypes
import numpy as np

import portakern as pk
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.targets import Target

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]

# How many leading arguments must be Dask arrays.
_MAIN_ARRAYS = {
    pk.rope: 1,
    pk.qk_norm_rope: 2,
    pk.attention: 3,
    pk.attention_backward: 5,
    pk.attention_weights: 2,
    pk.lightning_indexer: 2,
    pk.sparse_attention: 3,
    pk.sparse_attention_backward: 4,
}


def normal(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def unevenly(array, rng):
    """Cut each axis at random, now and then into an empty chunk."""
    chunks = []
    for axis, size in enumerate(array.shape):
        count = rng.integers(4 if size > 8 else 2)
        if axis == array.ndim - 1 and rng.random() < 0.5:
            count = 0
        edges = np.sort(rng.integers(size + 1, size=count if size > 1 else 0))
        chunks.append(tuple(np.diff([0, *edges, size]).tolist()))
    return da.from_array(array, chunks=tuple(chunks))


def computed(results):
    """Compute lazy results, checking that every chunk is what its array declares."""
    results = results if isinstance(results, tuple) else (results,)
    assert all(isinstance(result, da.Array) for result in results)
    blocks = dask.compute(*(list(x.to_delayed(False).ravel()) for x in results))
    wholes = []
    for result, chunks in zip(results, blocks, strict=True):
        whole = np.empty(result.shape, result.dtype)
        places = da.core.slices_from_chunks(result.chunks)
        for place, chunk in zip(places, chunks, strict=True):
            assert (chunk.shape, chunk.dtype) == (whole[place].shape, whole.dtype)
            whole[place] = chunk
        wholes.append(whole)
    return wholes


@dataclass(frozen=True)
class DaskTarget(Target):
    lazy_options: bool = True  # Or else the small arguments stay in NumPy.

    def run(self, function, *arguments, **options):
        count = len(arguments) if self.lazy_options else _MAIN_ARRAYS[function]
        arguments = [*self.put_all(arguments[:count]), *arguments[count:]]
        if function is pk.sparse_attention_backward:  # Its out follows the indices.
            arguments[5] = self.put_all(arguments[5])
        if self.lazy_options:
            options = {name: self.put_all(value) for name, value in options.items()}
        if function is not pk.attention_weights:  # It is always array code.
            options["backend"] = self.backend
        results = function(*arguments, **options)
        return tuple(computed(results)) if type(results) is tuple else self.get(results)


def dask_target(seed, lazy_options=True):
    rng = np.random.default_rng(seed)
    return DaskTarget(
        "dask",
        "numba",
        put=lambda array: unevenly(array, rng),
        get=lambda array: computed(array)[0],
        lazy_options=lazy_options,
    )


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_rows_close(result, wanted, tolerance(None, result.dtype))


def kernel_tasks(array):
    return sum("_kernel-" in key[0] for key in array.dask if isinstance(key, tuple))
