"""Have a compiled program call the kernels on XLA's own buffers.

Nothing that runs inside the callback may touch a JAX array. Reading one waits for XLA's
threads, and the callback may be occupying the only one.
"""

# mypy: allow-untyped-calls

import atexit
import os
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import (
    FIELDS,
    Field,
    arrays_of,
    form_of,
    map_fields,
    replace,
)
from portakern._dispatch import load, prepare
from portakern._libraries import library_of
from portakern._libraries.base import DLPACK_CPU, Library, import_cupy
from portakern._libraries.batching import prepare_mapped
from portakern._libraries.jax.sharding import count_devices
from portakern._libraries.numpy import numpy_dtype
from portakern._threads import get_num_threads, thread_limit


def call_back(call: Call, native: str, requested: str | None) -> Results:
    """Put a traced call into the program, unless the `native` back end declines it."""
    # Compile now: inside the program, Ctrl-C goes unheard and XLA cannot step in.
    load(native).describe()
    prepare(native, form_of(map_fields(_without_outer_axes, call)))
    _wait_at_exit()
    places = [name for name, field in FIELDS[type(call)].items() if field.written]
    results = {
        name: jax.ShapeDtypeStruct(result.shape, numpy_dtype(result.dtype))
        for name, result in zip(places, call.results, strict=False)
    }
    arrays = arrays_of(call)
    kernel = _callback(
        blank_of(call), requested, call.q.ndim - 3, count_devices(arrays)
    )
    expected = jax.eval_shape(lambda x: _swap_layout(call, x), results)
    run = buffer_callback(kernel, expected, vmap_method="expand_dims")
    computed = _swap_layout(call, run(_swap_layout(call, arrays)))
    return tuple(computed[name] for name in results)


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
        # Programs run in order on each device, and those that span several do too.
        places: list[Any] = [*jax.local_devices()]
        if len(places) > 1:
            mesh = jax.sharding.Mesh(places, "all")
            places.append(jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))
        jax.block_until_ready([-jax.device_put(1, place) for place in places])


def _without_outer_axes(array: Array, field: Field) -> Array:
    return jax.ShapeDtypeStruct(array.shape[-len(field.axes) :], array.dtype)


def _swap_layout(call: Call, arrays: dict[str, Array]) -> dict[str, Array]:
    """Go between the caller's layout and the record's.

    XLA has no strides. It would copy a whole cache to swap its axes, but drops two
    swaps that cancel. So buffers cross in the caller's layout, and views swap again.
    """
    if not call.seq_major:
        return arrays
    fields = FIELDS[type(call)]
    return {
        name: array.swapaxes(-3, -2) if fields[name].axes[-1] == "dim" else array
        for name, array in arrays.items()
    }


@lru_cache(maxsize=256)  # JAX's caches know a callback by its identity.
def _callback(
    blank: Call, backend: str | None, rank: int, devices: int
) -> Callable[..., None]:
    """Make the callback for calls with `rank` batch axes, on `devices` at once."""

    @lru_cache(maxsize=64)
    def prepared(library: Library, depth: int, *signature: object) -> Any:
        return prepare_mapped(library, depth, rank, backend)

    def run(view: Callable[[Any], Array], buffers: dict[str, Any]) -> None:
        views = {name: view(buffer) for name, buffer in buffers.items()}
        q, signature = views["q"], [(x.shape, x.dtype) for x in views.values()]
        fill = prepared(library_of("q", q), q.ndim - 3 - rank, *signature)
        fill(replace(blank, **_swap_layout(blank, views)))

    def callback(context: Any, results: Any, inputs: Any) -> None:
        # Only now is the device known, which may not be the default one.
        kind, index = inputs["q"].__dlpack_device__()
        if kind == DLPACK_CPU:
            with thread_limit(max(1, get_num_threads() // devices)):
                run(np.asarray, inputs | results)
            return
        cupy = import_cupy()
        with cupy.cuda.Device(index), cupy.cuda.Stream.from_external(_Stream(context)):
            run(cupy.from_dlpack, inputs | results)

    return callback


class _Stream(NamedTuple):
    """XLA's stream, as CUDA's stream protocol hands it to CuPy."""

    context: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.context.stream
