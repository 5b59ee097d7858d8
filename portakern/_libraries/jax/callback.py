"""Have a compiled program call the kernels on XLA's own buffers.

Nothing that runs inside the callback may touch a JAX array. Reading one waits for XLA's
threads, and the callback may be occupying the only one.
"""

# mypy: allow-untyped-calls

import atexit
import os
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array, dtype_name
from portakern._contract.fields import (
    FIELDS,
    Field,
    arrays_of,
    build,
    flatten,
    form_of,
    map_fields,
)
from portakern._dispatch import load, prepare
from portakern._libraries import library_of
from portakern._libraries.base import DLPACK_CPU, FLOAT8, Library, import_cupy
from portakern._libraries.batching import prepare_mapped
from portakern._libraries.jax.sharding import count_devices
from portakern._libraries.numpy import numpy_dtype
from portakern._threads import get_num_threads, thread_limit

# These are laid out as q, k or v is, without its last axis.
_ONE_PER_ROW = ("weights", "k_scale", "v_scale")


def call_back(call: Call, native: str, requested: str | None) -> Results:
    """Put a traced call into the program, unless the `native` back end declines it."""
    # Compile now: inside the program, Ctrl-C goes unheard and XLA cannot step in.
    load(native).describe()
    prepare(native, form_of(map_fields(_without_outer_axes, call)))
    _wait_at_exit()
    inputs, blank = arrays_of(call), blank_of(call)
    places = (name for name, field in FIELDS[type(call)].items() if field.written)
    results = dict(zip(places, call.results, strict=False))
    expected = [
        jax.ShapeDtypeStruct(x.shape, numpy_dtype(x.dtype)) for x in results.values()
    ]
    names, rank = (*inputs, *results), call.q.ndim - 3
    stored = tuple(x.dtype for x in (*inputs.values(), *expected))
    callback = _callback(blank, names, stored, requested, rank, count_devices(inputs))
    swap_inputs, swap_results = (_swapper(blank, x) for x in (inputs, results))
    run = buffer_callback(
        callback, jax.eval_shape(swap_results, expected), vmap_method="expand_dims"
    )
    arrays = swap_inputs(inputs.values())
    arrays = [*map(as_bytes, arrays)] if native == "cupy" else arrays
    return tuple(swap_results(run(*arrays)))


def as_bytes(array: Array) -> Array:
    """Disguise float8, which CuPy takes only as a view."""
    if dtype_name(array) != FLOAT8:
        return array
    return jax.lax.bitcast_convert_type(array, np.uint8)


def viewed_as(array: Array, dtype: Any) -> Array:
    """Undo `as_bytes`, on a NumPy or CuPy array."""
    return array if array.dtype == dtype else array.view(dtype)


def blank_of(call: Call) -> Call:
    """Drop a call's arrays. What is left is hashable, and `replace` refills it."""
    return map_fields(lambda *_: ..., call)


@cache
def _wait_at_exit() -> None:
    """Let pending programs end first: a callback during Python's exit would abort."""
    process = os.getpid()

    @atexit.register
    def wait() -> None:
        if os.getpid() != process:  # A forked child has none of XLA's threads.
            return
        # A mesh that the user has set would refuse arrays on other devices.
        (jax if hasattr(jax, "set_mesh") else jax.sharding).set_mesh(None)
        # Programs run in order on each device, and those that span several do too.
        places: list[Any] = [*jax.local_devices()]
        if len(places) > 1:
            mesh = jax.sharding.Mesh(places, "all")
            places.append(jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))
        jax.block_until_ready([-jax.device_put(1, place) for place in places])


def _without_outer_axes(array: Array, field: Field) -> Array:
    return jax.ShapeDtypeStruct(array.shape[-len(field.axes) :], array.dtype)


def _swapper(call: Call, names: Iterable[str]) -> Callable[..., list[Array]]:
    """Take the named fields' arrays between the caller's layout and the record's.

    XLA has no strides. It would copy a whole cache to swap its axes, but drops two
    swaps that cancel. So buffers cross in the caller's layout, and views swap again.
    """
    seq_major, fields = flatten(call).get("seq_major"), FIELDS[type(call)]

    def swap(name: str, array: Array) -> Array:
        if seq_major and fields[name].axes[-1] == "dim":
            return array.swapaxes(-3, -2)
        return array.swapaxes(-2, -1) if seq_major and name in _ONE_PER_ROW else array

    return lambda arrays: [swap(*pair) for pair in zip(names, arrays, strict=True)]


@lru_cache(maxsize=256)  # JAX's caches know a callback by its identity.
def _callback(
    blank: Call,
    names: tuple[str, ...],
    dtypes: tuple[Any, ...],
    backend: str | None,
    rank: int,
    devices: int,
) -> Callable[..., None]:
    """Make the callback for calls with `rank` batch axes, on `devices` at once."""
    kind, values, swap = type(blank), flatten(blank), _swapper(blank, names)

    @lru_cache(maxsize=64)
    def prepared(library: Library, depth: int, *signature: object) -> Any:
        return prepare_mapped(library, depth, rank, backend)

    def run(buffers: Iterable[Array]) -> None:
        views = swap(map(viewed_as, buffers, dtypes))
        q, signature = views[0], [(x.shape, x.dtype) for x in views]
        fill = prepared(library_of("q", q), q.ndim - 3 - rank, *signature)
        fill(build(kind, values | dict(zip(names, views, strict=True))))

    def callback(context: Any, results: list[Any], *inputs: Any) -> None:
        # Only now is the device known, which may not be the default one.
        buffers, (memory, index) = (*inputs, *results), inputs[0].__dlpack_device__()
        if memory != DLPACK_CPU:
            cupy = import_cupy()
            device, stream = cupy.cuda.Device(index), _Stream(context)
            with device, cupy.cuda.Stream.from_external(stream):
                run(map(cupy.from_dlpack, buffers))
        elif devices == 1:
            run(map(np.asarray, buffers))
        else:
            with thread_limit(max(1, get_num_threads() // devices)):
                run(map(np.asarray, buffers))

    return callback


class _Stream(NamedTuple):
    """XLA's stream, as CUDA's stream protocol hands it to CuPy."""

    context: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.context.stream
