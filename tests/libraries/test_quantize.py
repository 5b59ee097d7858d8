"""`quantize` gives NumPy's bits in every library, and a gradient in none."""

from functools import partial
from unittest import mock

import array_api_strict
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import portakern as pk
from portakern._libraries.torch.adapter import LIBRARY as TORCH
from tests.backends.cupy.emulator import emulate
from tests.libraries.dask.chunking import computed, unevenly
from tests.support.caches import EIGHT_BITS, assert_same_bits, awkward_rows
from tests.support.cases import normal
from tests.support.targets import DTYPES, from_torch, open_target, to_torch

eight_bits = pytest.mark.parametrize("stored", EIGHT_BITS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
REFUSAL = "quantize has no gradient"


def check(function, put, get, x, stored):
    """Check some rows, then one of them, then none, and then rows of nothing."""
    for part in x, x[-1], x[:0], x[:, :0]:
        results = function(put(part), stored)
        assert_same_bits([*map(get, results)], pk.quantize(part, stored))


def small_blocks():
    return mock.patch("portakern._portable.quantize._DEVICE_BLOCK", 2000)


@eight_bits
@every_dtype
def test_tensors(rng, dtype, stored):
    x = awkward_rows(rng, dtype)
    check(pk.quantize, to_torch, from_torch, x, stored)
    check(pk.quantize, lambda y: to_torch(y).requires_grad_(), from_torch, x, stored)
    in_a_batch = torch.vmap(partial(pk.quantize, dtype=getattr(torch, stored)))
    assert_same_bits(
        [*map(from_torch, in_a_batch(to_torch(x)))], pk.quantize(x, stored)
    )
    with (  # as on a GPU
        small_blocks(),
        mock.patch.object(TORCH, "call_on_views", return_value=None),
        mock.patch.object(TORCH, "host_view", return_value=None),
    ):
        check(pk.quantize, to_torch, from_torch, x, stored)


@eight_bits
def test_special_tensors(rng, stored):
    x = to_torch(normal(rng, (3, 8)))
    expected = pk.quantize(x.numpy(), stored)
    for special in torch.complex(x, -x).conj().imag, x.T.contiguous().T:
        with torch.autocast("cpu"):
            assert_same_bits([*map(from_torch, pk.quantize(special, stored))], expected)
    values, scale = pk.quantize(x.to("meta"), stored)
    assert (values.is_meta, values.shape, scale.shape) == (True, (3, 8), (3,))


@eight_bits
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_jax(rng, dtype, stored):
    with jax.enable_x64(dtype == "float64"):
        check(pk.quantize, jnp.asarray, np.asarray, awkward_rows(rng, dtype), stored)
        # XLA flushes subnormal numbers, and treats a large array in other ways.
        x = np.tile(awkward_rows(rng, dtype, subnormals=False), (4, 1))
        jitted = jax.jit(lambda y: pk.quantize(y, getattr(jnp, stored)))
        assert_same_bits([*map(np.asarray, jitted(x))], pk.quantize(x, stored))


def test_jax_with_any_size(rng):
    jitted = jax.jit(pk.quantize, static_argnums=1)
    check(jitted, jnp.asarray, np.asarray, normal(rng, (3, 5)), "int8")


def test_xla_flushes_a_subnormal_scale_without_making_nan():
    x = np.float32([[1e-37, 0, -1e-38], [1e-42, 0, 0]])
    values, scale = jax.jit(pk.quantize, static_argnums=1)(x, "float8_e4m3fn")
    restored = np.asarray(values, float) * np.asarray(scale, float)[:, None]
    np.testing.assert_allclose(restored, x, atol=1e-37, rtol=0)


@eight_bits
def test_dask(rng, stored):
    x = awkward_rows(rng, "bfloat16").reshape(3, 100, 24)
    for part in x, x[0, 0], x[:, :0], x[..., :0]:
        results = computed(pk.quantize(unevenly(part, rng), stored))
        assert_same_bits(results, pk.quantize(part, stored))
    never = da.ones((4, 8), chunks=(2, 3)).map_blocks(pytest.fail, meta=np.ones(0))
    values, scale = pk.quantize(never, stored)
    assert (values.chunks, scale.chunks) == (((2, 2), (8,)), ((2, 2),))


@eight_bits
@every_dtype
def test_cupy(rng, dtype, stored):
    """On host arrays that stand in for CuPy's."""
    with emulate() as machine, small_blocks():
        check(pk.quantize, machine.put, np.asarray, awkward_rows(rng, dtype), stored)


def test_cupy_rounds_to_every_float8_value_and_tie():
    steps = np.arange(127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    ties = (steps[1:] + steps[:-1]) / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    with emulate() as machine:
        check(pk.quantize, machine.put, np.asarray, np.stack([x, -x]), "float8_e4m3fn")


@pytest.mark.parametrize("name", ["strict", "strict-device"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_array_api_standard(rng, name, dtype):
    def quantize(x, _):
        return pk.quantize(x, array_api_strict.int8)

    with open_target(name) as target, small_blocks():
        check(quantize, target.put, target.get, awkward_rows(rng, dtype), "int8")
        with pytest.raises(TypeError, match="one that array_api_strict has on"):
            pk.quantize(target.put(np.ones(2)), "float8_e4m3fn")


def restored(x, stored):
    values, scale = pk.quantize(x, stored)
    values = values.float() if isinstance(x, torch.Tensor) else values.astype("float32")
    return (values * scale[..., None] + x).sum()


@eight_bits
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_refuses_a_gradient(stored):
    x, function = torch.ones(2, 4), partial(restored, stored=stored)
    leaf = x.clone().requires_grad_()
    loss = function(leaf)
    for differentiate in (
        loss.backward,
        lambda: torch.func.grad(function)(x),
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.vmap(torch.func.grad(function))(x),
    ):
        with pytest.raises(TypeError, match=REFUSAL):
            differentiate()
    assert torch.func.grad(lambda y: y * function(x))(torch.ones(())) == 16
    assert torch.func.grad(lambda y: function(y.detach()) + y.sum())(x).equal(x)


def test_a_gradient_that_float8_rounds_to_zero_is_refused_too():
    values, _ = pk.quantize(torch.ones(4, requires_grad=True), "float8_e4m3fn")
    with pytest.raises(TypeError, match=REFUSAL):
        (values.float().sum() * 1e-9).backward()


@eight_bits
def test_jax_refuses_a_gradient(stored):
    x, function = jnp.ones((2, 4)), partial(restored, stored=stored)
    for differentiate in (
        jax.grad(function),
        jax.grad(jax.jit(function)),
        jax.jacfwd(function),
        jax.grad(lambda y: pk.quantize(y, stored)[0].astype("float32").sum()),
    ):
        with pytest.raises(TypeError, match=REFUSAL):
            differentiate(x)
    stopped = jax.grad(lambda y: function(jax.lax.stop_gradient(y)) + y.sum())
    assert (stopped(x) == x).all()
