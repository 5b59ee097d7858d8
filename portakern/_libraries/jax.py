"""The adapter for JAX arrays, concrete or traced."""

# mypy: allow-untyped-calls

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import NDArray

from portakern._contract import Array, Call, DeclinedError, IndexerCall, Results
from portakern._dispatch import execute, load
from portakern._libraries.base import Library, import_cupy
from portakern._libraries.gradients import Pullback, form_of
from portakern._libraries.numpy import numpy_dtype
from portakern._records import arrays_in, lead_array, map_arrays, with_arrays
from portakern._results import complete, expected_results

_BACKENDS = {"cpu": "numba", "gpu": "cupy", "neuron": "nki"}


class JaxLibrary(Library):
    def __init__(self) -> None:
        super().__init__(jnp)
        self.name = "jax"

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

    def run(self, call: Call, backend: str | None) -> Results:
        # Array code that was asked for by name is left open to every transformation.
        if backend == "portable" or not _is_traced(call):
            return super().run(call, backend)
        results: Results = _run(form_of(complete(call)), backend, arrays_in(call))
        return results

    def attempt(self, call: Call, backend: str) -> Results:
        like = lead_array(call)
        if backend != "portable":
            self.check_reach(like, backend)
        if backend in ("portable", "nki"):
            return execute(call, backend)
        if backend == "numba" and _is_traced(call):
            return _call_back(call)
        if not all(map(_only_device, arrays_in(call))):
            raise DeclinedError("JAX does not lend traced or sharded arrays")
        if backend == "cupy":
            return _run_on_cuda(call)
        results = execute(map_arrays(np.asarray, call), backend)
        return map_arrays(lambda result: self.from_host(result, like), results)


def _only_device(array: Array) -> Any:
    if isinstance(array, jax.core.Tracer) or len(array.devices()) != 1:
        return None
    return next(iter(array.devices()))


def _is_traced(call: Call) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays_in(call))


def _call_back(call: Call) -> Results:
    """Have the compiled program call the CPU kernels when it runs."""
    load("numba").describe()  # By then it would be too late to decline.
    form, inputs = form_of(call), arrays_in(call)
    dtypes = [array.dtype for array in inputs]

    def run_kernel(*words: Array) -> Results:
        arrays = map(_from_words, map(np.asarray, words), dtypes)
        return tuple(map(_as_words, execute(with_arrays(form, arrays), "numba")))

    expected = [
        jax.ShapeDtypeStruct(result.shape, numpy_dtype(result.dtype))
        for result in expected_results(call)
    ]
    words = jax.pure_callback(
        run_kernel,
        tuple(jax.eval_shape(_as_words, result) for result in expected),
        *map(_as_words, inputs),
        vmap_method="sequential",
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


def _run_on_cuda(call: Call) -> Results:
    """Launch on CuPy's stream, and order it with JAX's both ways without waiting.

    DLPack makes the borrower's stream follow the lender's, but says nothing of when the
    borrower is done, and each library reuses memory as soon as its own stream may. So
    JAX copies the results, which puts all its later work behind the kernels, and CuPy
    borrows the copies, which puts its own behind the copying. Only then do `lent` and
    `results` let go of their memory.
    """
    cupy = import_cupy()
    if not isinstance(call, IndexerCall):  # JAX prefers its default order in memory.
        call = call._replace(seq_major=False)
    device = cupy.cuda.Device(_only_device(lead_array(call)).local_hardware_id)
    # Concrete arrays may be met inside a trace, which would put the copies off.
    with device, jax.ensure_compile_time_eval():
        lent = map_arrays(cupy.from_dlpack, call)
        results = execute(lent, "cupy")
        copies = map_arrays(lambda result: jnp.from_dlpack(result).copy(), results)
        map_arrays(cupy.from_dlpack, copies)
        return copies


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(form: Call, backend: str | None, arrays: list[Array]) -> Results:
    return Library.run(LIBRARY, with_arrays(form, arrays), backend)


def _run_and_save(
    form: Call, backend: str | None, primals: list[Any]
) -> tuple[Results, Any]:
    arrays = [primal.value for primal in primals]
    wanted = tuple(
        primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
        for primal in primals
    )
    results = _run(form, backend, arrays)
    pullback = Pullback(LIBRARY, jax.vjp, backend, form, wanted)
    # A Partial carries its function through a transformation, beside its arrays.
    return results, jax.tree_util.Partial(pullback, pullback.to_save(arrays, results))


def _backward(
    form: Call, backend: str | None, pull: Any, douts: Results
) -> tuple[list[Array | None]]:
    def dense(dout: Any) -> Array:
        if dout.dtype == jax.dtypes.float0:
            return None
        if isinstance(dout, SymbolicZero):
            return jnp.zeros(dout.shape, dout.dtype)
        return jnp.asarray(dout)

    return (pull(tuple(map(dense, douts))),)


_run.defvjp(_run_and_save, _backward, symbolic_zeros=True)

LIBRARY = JaxLibrary()
