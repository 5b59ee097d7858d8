"""The adapter for JAX arrays, concrete or traced."""

# mypy: allow-untyped-calls

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import NDArray

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, complete, map_fields, replace
from portakern._dispatch import Route
from portakern._libraries.base import (
    SCALARS,
    THROUGH_QUANTIZE,
    Library,
    import_cupy,
    map_results,
)
from portakern._libraries.batching import run_folded
from portakern._libraries.gradients import (
    OF_SLOPES,
    Pullback,
    gives_rest,
    needs_rest,
    with_constant_float8,
)
from portakern._libraries.jax.callback import as_bytes, blank_of, call_back, viewed_as
from portakern._libraries.jax.derivatives import constant, merge
from portakern._libraries.jax.sharding import is_spread, vary_like
from portakern._libraries.jax.transposing import call_transposably
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.numpy import numpy_dtype
from portakern._portable.quantize import at_once

_LINEAR = "dout", "dlse"  # what a backward call is linear in
_BACKENDS = {"cpu": "numba", "gpu": "cupy", "neuron": "nki"}
_SHARDED = "it takes sharded arrays only inside jax.shard_map"
# A server keeps these in NumPy or in lists, which must not cost a copy of its pool.
_OFTEN_ON_HOST = ("block_table", "q_offset", "key_range", "k_scale", "v_scale")
_HOST_TYPES = {*SCALARS, np.ndarray, list}


class JaxLibrary(Library):
    takes_batch_axes = True  # Folding them may copy, unless it is left to the callback.

    def call_on_views(self, function: Any, arguments: Any, options: Any) -> Any:
        # JAX has no views: it would copy a whole cache to swap its axes or add one.
        backend = options.get("backend")
        on_kernels = backend is None or (type(backend) is str and backend == "numba")
        if not on_kernels or "out" in options:
            return None
        main = [x for name, x in options.items() if name not in _OFTEN_ON_HOST]
        small = _items([x for name, x in options.items() if name in _OFTEN_ON_HOST])
        arrays = [x for x in _items([*arguments, *main]) if type(x) not in SCALARS]
        arrays += [x for x in small if type(x) not in _HOST_TYPES]
        devices = {isinstance(x, jax.Array) and _only_device(x) for x in arrays}
        if len(devices) > 1 or self.host_view(arrays[0]) is None:
            return None  # The plan for JAX arrays takes these, or says what is wrong.
        try:
            lent = {name: _viewed(value) for name, value in options.items()}
        except TypeError:  # NumPy cannot view a random key.
            return None
        results = function(*_viewed(arguments), **lent)
        return jax.device_put(results, self.device(arrays[0]))

    def check(self, name: str, array: Array) -> Any:
        traced = isinstance(array, jax.core.Tracer)
        widest = jax.dtypes.canonicalize_dtype(float)  # It follows `jax.enable_x64`.
        return traced or (array.sharding, array.committed), widest

    def device(self, array: Array) -> Any:
        # JAX moves an array that is not committed to wherever it is used.
        device = _only_device(array)
        return device if device is not None and array.committed else None

    def dtype(self, name: str, like: Array) -> Any:
        dtype = numpy_dtype(name)
        return dtype if jax.dtypes.canonicalize_dtype(dtype) == dtype else None

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        return jax.device_put(array, self.device(like))

    def host_view(self, array: Array) -> NDArray[Any] | None:
        device = _only_device(array)
        return np.asarray(array) if device and device.platform == "cpu" else None

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def footprint(self, array: Array) -> None:
        return None

    def check_writable(self, name: str, array: Array) -> None:
        raise TypeError(
            f"{name} cannot be written to, because JAX arrays are immutable; "
            "leave out out= and use the result"
        )

    def native_backend(self, array: Array) -> str:
        if isinstance(array, jax.core.Tracer):
            return _BACKENDS.get(jax.default_backend(), "portable")
        return _BACKENDS.get(next(iter(array.devices())).platform, "portable")

    def run(self, route: Route, call: Call) -> Results:
        if (slopes := arrays_of(call).get("alibi_slopes")) is not None:
            call = replace(call, alibi_slopes=constant(slopes, OF_SLOPES))
        call = with_constant_float8(self, call)
        # Array code that was asked for by name is left open to every transformation.
        if route.requested == "portable" or not _is_traced(call):
            return super().run(route, call)
        call = complete(call)
        arrays = vary_like(arrays_of(call), arrays_of(call))
        run = _run_in_either_mode if call.name == "sparse_attention_backward" else _run
        results: Results = run(blank_of(call), route.requested, arrays)
        return results

    def merge(
        self, outs: Results, lses: Results, sinks: Array | None, seq_major: bool
    ) -> Results:
        results = self.call_on_views(NUMPY.merge, (outs, lses, sinks, seq_major), {})
        return results or merge(outs, lses, sinks)

    def quantize(self, x: Array, dtype: str) -> Results:
        results: Results = _quantize(constant(x, THROUGH_QUANTIZE), dtype)
        return results

    def constant(self, array: Array, refusal: str) -> Array:
        return constant(array, refusal)

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        if backend != "portable":
            self.check_reach(call.q, backend)
        arrays, rank = arrays_of(call).values(), call.q.ndim - 3
        borrows = backend in ("numba", "cupy") and not call.is_empty
        if borrows and _is_traced(call):
            # XLA would gather the arrays on every GPU, where they may not fit.
            if backend == "cupy" and any(map(is_spread, arrays)):
                raise DeclinedError(_SHARDED)
            return call_back(call, backend, route.requested)
        if rank > 1:
            fold = partial(self.attempt, route, backend=backend)
            return run_folded(self, [fold] * rank, call)
        if not borrows:
            return route.execute(call, backend)
        if not all(map(_only_device, arrays)):
            raise DeclinedError(_SHARDED)
        if backend == "cupy":
            return _run_on_cuda(route, call)
        return super().attempt(route, call, backend)


def _only_device(array: Array) -> Any:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) != 1:
        return None
    return next(iter(array.devices()))


def _items(values: list[Any]) -> list[Any]:
    return [item for x in values for item in (x if type(x) is tuple else (x,))]


def _viewed(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_viewed, value))
    return value if type(value) in _HOST_TYPES else np.asarray(value)


def _is_traced(call: Call) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays_of(call).values())


def _run_on_cuda(route: Route, call: Call) -> Results:
    """Launch on CuPy's stream, and order it with JAX's both ways without waiting.

    DLPack makes the borrower's stream follow the lender's, but says nothing of when the
    borrower is done, and each library reuses memory as soon as its own stream may. So
    JAX copies the results, which puts all its later work behind the kernels, and CuPy
    borrows the copies, which puts its own behind the copying. Only then do `lent` and
    `results` let go of their memory.
    """
    cupy = import_cupy()
    call = replace(call, seq_major=False)  # JAX prefers its default order in memory.
    device = cupy.cuda.Device(_only_device(call.q).local_hardware_id)
    # Concrete arrays may be met inside a trace, which would put the copies off.
    with device, jax.ensure_compile_time_eval():
        lent = map_fields(
            lambda x, _: viewed_as(cupy.from_dlpack(as_bytes(x)), x.dtype), call
        )
        results = route.execute(lent, "cupy")
        copies = map_results(lambda result: jnp.from_dlpack(result).copy(), results)
        map_results(cupy.from_dlpack, copies)
        return copies


@partial(jax.jit, static_argnums=1)
def _quantize(x: Array, dtype: str) -> Results:
    return at_once(jnp, x, dtype, lambda values: values.astype(numpy_dtype(dtype)))


def _compute(blank: Call, backend: str | None, arrays: dict[str, Array]) -> Results:
    results = Library.run(LIBRARY, Route(backend), replace(blank, **arrays))
    return vary_like(results, arrays)


_run = jax.custom_vjp(_compute, nondiff_argnums=(0, 1))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_in_either_mode(
    blank: Call, backend: str | None, arrays: dict[str, Array]
) -> Results:
    names = tuple(arrays)

    def run(*values: Array) -> Results:
        return _compute(blank, backend, dict(zip(names, values, strict=True)))

    def replay(*values: Array) -> Results:
        call = replace(blank, **dict(zip(names, values, strict=True)))
        linear = {name: x for name, x in arrays_of(call).items() if name in _LINEAR}
        pullback = Pullback(LIBRARY, jax.vjp, backend, blank, tuple(linear))
        return pullback.replay(call)(*linear.values())

    return tuple(call_transposably(run, replay, *arrays.values()))


def _floats(arrays: dict[str, Array]) -> list[str]:
    return [name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]


def _run_and_save(
    blank: Call, backend: str | None, primals: dict[str, Any]
) -> tuple[Results, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    wanted = tuple(name for name in _floats(arrays) if primals[name].perturbed)
    asked, call = blank, replace(blank, **arrays)
    if needs_rest(call) and gives_rest(backend or LIBRARY.native_backend(call.q), call):
        asked = replace(blank, return_rest=True)
    results = _run(asked, backend, arrays)
    pullback = Pullback(LIBRARY, jax.vjp, backend, blank, wanted)
    # A Partial carries its function through a transformation, beside its arrays.
    pull = jax.tree_util.Partial(pullback, *pullback.to_save(arrays, results))
    return results[: len(call.results)], pull


def _backward(
    blank: Call, backend: str | None, pull: Any, douts: Results
) -> tuple[dict[str, Array | None]]:
    def dense(dout: Any) -> Array:
        if dout.dtype == jax.dtypes.float0:
            return None
        if isinstance(dout, SymbolicZero):
            return jnp.zeros(dout.shape, dout.dtype)
        return jnp.asarray(dout)

    return (dict.fromkeys(arrays_of(blank)) | pull(tuple(map(dense, douts))),)


def _with_tangents(
    blank: Call, backend: str | None, primals: Any, tangents: Any
) -> tuple[Results, Results]:
    """Differentiate a replay, which JAX can also transpose."""
    (arrays,), (given,) = primals, tangents
    wanted = tuple(x for x in _floats(arrays) if not isinstance(given[x], SymbolicZero))
    pullback = Pullback(LIBRARY, jax.vjp, backend, blank, wanted)
    inputs, moves = ([each[name] for name in wanted] for each in (arrays, given))
    _, changes = jax.jvp(pullback.replay(replace(blank, **arrays)), inputs, moves)
    return _run_in_either_mode(blank, backend, arrays), changes


_run.defvjp(_run_and_save, _backward, symbolic_zeros=True)
_run_in_either_mode.defjvp(_with_tangents, symbolic_zeros=True)

LIBRARY = JaxLibrary(jnp)
