"""PyTorch and JAX arrays on their way to the CuPy and NKI back ends.

Host arrays stand in for a device's, and the kernels are emulated.
``tests/backends/cupy/test_tensors.py`` has more on tensors.
"""

import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

import portakern as pk
from portakern._contract.fields import destinations
from portakern._dispatch import load
from portakern._libraries.jax.adapter import LIBRARY as JAX
from portakern._libraries.torch.adapter import LIBRARY as TORCH
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.emulator.machine import DeviceArray
from tests.backends.nki import targets as nki_targets
from tests.libraries import cached_calls
from tests.libraries.tensor_checks import OPTIONS, SHAPE, check_torch
from tests.support import cases, differentiable, oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.checks import assert_gradients
from tests.support.spies import intercept, spy_on
from tests.support.targets import to_torch

XLA_STREAM = 11


def pretend(library, backend):
    return mock.patch.object(library, "native_backend", return_value=backend)


class GpuBuffer:
    """One of XLA's host buffers, which says that it is on a GPU."""

    def __init__(self, buffer):
        self.view = np.asarray(buffer)

    def __dlpack_device__(self):
        return 2, 0


def gpu_callback(kernel, *arguments, **options):
    def on_gpu(_, *buffers):
        kernel(SimpleNamespace(stream=XLA_STREAM), *jax.tree.map(GpuBuffer, buffers))

    return buffer_callback(on_gpu, *arguments, **options)


@contextmanager
def borrowed_gpu():
    """Stand in for CuPy's half of DLPack. Gives a log of streams and exchanges.

    It offers no way to wait for a stream.
    """
    log = []

    @contextmanager
    def using(stream):
        log.append(stream)
        yield
        log.append("left")

    def from_dlpack(array):
        log.append("lent")
        lent = array.view if isinstance(array, GpuBuffer) else np.from_dlpack(array)
        view = lent.view(DeviceArray)
        weakref.finalize(view, log.append, "returned")
        return view

    cuda = SimpleNamespace(
        Device=lambda _: machine.device,
        Stream=SimpleNamespace(from_external=using),
    )
    cupy = SimpleNamespace(cuda=cuda, from_dlpack=from_dlpack)
    with (
        emulate() as machine,
        mock.patch("portakern._libraries.jax.adapter.import_cupy", return_value=cupy),
        mock.patch("portakern._libraries.jax.callback.import_cupy", return_value=cupy),
        mock.patch("portakern._libraries.jax.callback.buffer_callback", gpu_callback),
    ):
        yield log


def check_jax(rng, backend, kind=None, transform=lambda function: function):
    dout, *inputs = cases.backward_inputs(rng, SHAPE)

    def pull(*inputs):
        return jax.vjp(lambda *x: pk.attention(*x, **OPTIONS), *inputs)[1](dout)

    with spy_on(backend) as calls:
        results = [np.asarray(x) for x in transform(pull)(*map(jnp.asarray, inputs))]
    assert len(calls) == 2
    assert_gradients(kind, results, dout, *inputs, **OPTIONS)


@pytest.mark.parametrize("library", ["jax", "jit"])
def test_float8_reaches_cupy_although_its_dlpack_refuses_it(rng, library):
    """So does NumPy's, which stands in for it."""
    arrays, options = cached_calls.example(rng, "attention", "float8_e4m3fn", "bshd")
    attend = cached_calls.floats_of(pk, "attention", options)
    given = {name: jnp.asarray(x) for name, x in arrays.items()}
    with (
        borrowed_gpu(),
        pretend(JAX, "cupy"),
        mock.patch.object(JAX, "call_on_views", return_value=None),
        mock.patch.dict(load("cupy").OPERATIONS, load("portable").OPERATIONS),
        mock.patch.object(load("cupy"), "DTYPES", load("portable").DTYPES),
        spy_on("cupy") as calls,
    ):
        out = np.asarray((jax.jit(attend) if library == "jit" else attend)(given))
    (call,) = calls
    assert (type(call.kv.k), call.kv.k.dtype) == (DeviceArray, arrays["k"].dtype)
    cached_calls.assert_close(out, "attention", arrays, options)


def test_concrete_jax_arrays_reach_cupy(rng):
    with borrowed_gpu(), pretend(JAX, "cupy"):
        check_jax(rng, "cupy")


def test_traced_jax_arrays_reach_cupy_on_xlas_stream(rng):
    with borrowed_gpu() as log, pretend(JAX, "cupy"):
        check_jax(rng, "cupy", transform=jax.jit)
    stream, *events = [event for event in log if event != "returned"]
    assert stream.__cuda_stream__() == (0, XLA_STREAM)
    assert events[:8] == [*["lent"] * 7, "left"]


@differentiable.may_replay
@pytest.mark.parametrize("name", ["rope", "attention", "lightning_indexer"])
def test_cuda_kernels_write_xlas_buffers_under_vmap(rng, name):
    function, (first, *others) = differentiable.example(
        name, rng, jnp.asarray, "float32"
    )
    stack, in_place = np.stack([first, -first]), []

    def there_and_back(x):
        results, pull = jax.vjp(lambda x: function(x, *others), x)
        return *results, *pull(results)

    def run_and_compare(run, call):
        results = run(call)
        in_place.extend(map(lambda x, y: x is y, results, destinations(call)))
        return results

    others = [*map(jnp.asarray, others)]
    with borrowed_gpu(), pretend(JAX, "cupy"), intercept("cupy", run_and_compare):
        results = [*map(np.asarray, jax.jit(jax.vmap(there_and_back))(stack))]
    assert in_place
    assert all(in_place)
    on_cpu = jax.jit(jax.vmap(there_and_back))(stack)
    for actual, expected in zip(results, on_cpu, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_cpu_buffers_reach_numba_where_a_gpu_is_the_default(rng):
    with emulate(), pretend(JAX, "cupy"):
        check_jax(rng, "numba", transform=jax.jit)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "in-jit"])
def test_jax_inputs_stay_borrowed_until_the_results_are_copied(rng, transform):
    inputs = cases.qkv(rng, SHAPE)
    arrays = [jnp.asarray(x) for x in inputs]
    adopted, adopt = [], jnp.from_dlpack

    def from_dlpack(result):
        log.append("adopted")
        adopted.append(adopt(result))
        return adopted[-1]

    with (
        borrowed_gpu() as log,
        pretend(JAX, "cupy"),
        mock.patch.object(jnp, "from_dlpack", from_dlpack),
    ):
        out = transform(lambda: pk.attention(*arrays, backend="cupy"))()
    assert log == [*["lent"] * 3, "adopted", "lent", *["returned"] * 4]
    assert out.unsafe_buffer_pointer() != adopted[0].unsafe_buffer_pointer()
    expected, _ = oracle.attention(*inputs)
    assert_rows_close(np.asarray(out), expected, tolerance(None, "float32"))


def test_cuda_tensors_without_cupy_say_what_to_install(rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    inputs = map(to_torch, cases.qkv(rng, SHAPE))
    with (
        pretend(TORCH, "cupy"),
        pytest.raises(pk.BackendError, match="pip install"),
    ):
        pk.attention(*inputs, backend="cupy")


def test_tensors_and_jax_arrays_reach_nki(rng):
    with nki_targets.open_target("nki") as kind, nki_targets.open_model():
        with pretend(TORCH, "nki"):
            check_torch(rng, "nki", kind)
        with pretend(JAX, "nki"):
            check_jax(rng, "nki", kind, jax.jit)


@pytest.mark.parametrize(
    ("device", "chip", "backend"),
    [
        ("cuda", None, "cupy"),
        ("mps", None, "portable"),
        ("neuron", None, "nki"),
        ("xla", "NC_v3", "nki"),
        ("xla", "TPU v5", "portable"),
    ],
)
def test_torch_devices_are_recognised(monkeypatch, device, chip, backend):
    xla = SimpleNamespace(xla_device_kind=lambda: chip)
    monkeypatch.setitem(sys.modules, "torch_xla.core.xla_model", xla)
    kind = SimpleNamespace(type=device)
    tensor = SimpleNamespace(is_cpu=False, is_cuda=device == "cuda", device=kind)
    assert TORCH.native_backend(tensor) == backend


@pytest.mark.parametrize(
    ("platform", "backend"), [("gpu", "cupy"), ("neuron", "nki"), ("tpu", "portable")]
)
def test_jax_devices_are_recognised(platform, backend):
    array = SimpleNamespace(devices=lambda: [SimpleNamespace(platform=platform)])
    assert JAX.native_backend(array) == backend
