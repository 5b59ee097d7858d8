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
from portakern._contract.fields import arrays_of, complete, form_of, map_fields, replace
from portakern._dispatch import Route, find_operation, load
from portakern._libraries.base import Library, import_cupy, map_results
from portakern._libraries.batching import run_mapped
from portakern._libraries.gradients import Pullback
from portakern._libraries.numpy import numpy_dtype

_BACKENDS = {"cpu": "numba", "gpu": "cupy", "neuron": "nki"}


class JaxLibrary(Library):
    def check(self, name: str, array: Array) -> Any:
        traced = isinstance(array, jax.core.Tracer)
        return traced or (array.sharding, array.committed), jax.enable_x64.value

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
        # Array code that was asked for by name is left open to every transformation.
        if route.requested == "portable" or not _is_traced(call):
            return super().run(route, call)
        call = complete(call)
        results: Results = _run(_blank(call), route.requested, arrays_of(call))
        return results

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        if backend != "portable":
            self.check_reach(call.q, backend)
        if backend in ("portable", "nki"):
            return route.execute(call, backend)
        if backend == "numba" and _is_traced(call):
            return _call_back(call)
        if not all(map(_only_device, arrays_of(call).values())):
            raise DeclinedError("JAX does not lend traced or sharded arrays")
        if backend == "cupy":
            return _run_on_cuda(route, call)
        return super().attempt(route, call, backend)


def _only_device(array: Array) -> Any:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) != 1:
        return None
    return next(iter(array.devices()))


def _is_traced(call: Call) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays_of(call).values())


def _blank(call: Call) -> Call:
    """Drop a call's arrays. What is left is hashable, and `replace` refills it."""
    return map_fields(lambda *_: ..., call)


def _call_back(call: Call) -> Results:
    """Have the compiled program call the CPU kernels when it runs."""
    load("numba").describe()  # By then it would be too late to decline.
    find_operation("numba", form_of(call))
    blank, inputs, unmapped = _blank(call), arrays_of(call), Route("numba").dispatch
    dtypes = {name: array.dtype for name, array in inputs.items()}

    def run_kernel(**words: Array) -> Results:
        arrays = {n: _from_words(np.asarray(x), dtypes[n]) for n, x in words.items()}
        run = unmapped if arrays["q"].ndim == 4 else run_mapped
        return tuple(map(_as_words, run(replace(blank, **arrays))))

    expected = [
        jax.ShapeDtypeStruct(x.shape, numpy_dtype(x.dtype)) for x in call.results
    ]
    words = jax.pure_callback(
        run_kernel,
        tuple(jax.eval_shape(_as_words, result) for result in expected),
        vmap_method="expand_dims",
        **{name: _as_words(array) for name, array in inputs.items()},
    )
    return tuple(map(_from_words, words, (result.dtype for result in expected)))


def _as_words(array: Array) -> Array:
    """Disguise 64-bit elements as pairs of words.

    A callback may run on a thread that `jax.enable_x64` has not reached, where JAX
    would narrow its arguments and results.
    """
    return array[..., None].view(np.uint32) if array.dtype.itemsize == 8 else array


def _from_words(array: Array, dtype: Any) -> Array:
    return array.view(dtype)[..., 0] if dtype.itemsize == 8 else array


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
        lent = map_fields(lambda array, _: cupy.from_dlpack(array), call)
        results = route.execute(lent, "cupy")
        copies = map_results(lambda result: jnp.from_dlpack(result).copy(), results)
        map_results(cupy.from_dlpack, copies)
        return copies


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(blank: Call, backend: str | None, arrays: dict[str, Array]) -> Results:
    return Library.run(LIBRARY, Route(backend), replace(blank, **arrays))


def _run_and_save(
    blank: Call, backend: str | None, primals: dict[str, Any]
) -> tuple[Results, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    floats = [n for n, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]
    wanted = tuple(name for name in floats if primals[name].perturbed)
    results = _run(blank, backend, arrays)
    pullback = Pullback(LIBRARY, jax.vjp, backend, blank, wanted)
    # A Partial carries its function through a transformation, beside its arrays.
    return results, jax.tree_util.Partial(pullback, *pullback.to_save(arrays, results))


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


_run.defvjp(_run_and_save, _backward, symbolic_zeros=True)

LIBRARY = JaxLibrary(jnp)
