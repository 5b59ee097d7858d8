"""Paged and 8-bit caches of JAX arrays: traced, mapped, sharded and differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from tests.libraries.cached_calls import (
    OPERATIONS,
    assert_close,
    assert_gradients,
    differentiable,
    example,
    floats_of,
)
from tests.libraries.jax.test_sharding import on_two_devices
from tests.support.cases import normal
from tests.support.differentiable import may_replay
from tests.support.spies import spy_on

FLOAT8 = "float8_e4m3fn"
either_layout = pytest.mark.parametrize("layout", ["bhsd", "bshd"])


def on_device(arrays):
    return {name: jnp.asarray(x) for name, x in arrays.items()}


def assert_lent(call, given):
    for name in "k", "v", "k_scale", "v_scale":
        if name in given:
            address = getattr(call.kv, name).ctypes.data
            assert address == given[name].unsafe_buffer_pointer(), name


@either_layout
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("stored", "paged"), [(FLOAT8, True), ("int8", False)])
def test_kernels_read_the_callers_memory(rng, operation, stored, paged, layout):
    arrays, options = example(rng, operation, stored, layout, paged)
    attend, given = floats_of(pk, operation, options), on_device(arrays)
    attend(given)  # The first call on JAX arrays is the one that finds the adapter.
    with spy_on("numba") as calls:
        results = [
            np.asarray(function(given)) for function in (attend, jax.jit(attend))
        ]
    for call, result in zip(calls, results, strict=True):
        assert_lent(call, given)
        assert_close(result, operation, arrays, options)


def test_a_table_on_the_host_costs_no_copy_of_the_pool(rng):
    arrays, options = example(rng, "attention", "int8", "bshd")
    attend, given = floats_of(pk, "attention", options), on_device(arrays)
    attend(given)
    given |= {"block_table": arrays["block_table"], "q_offset": [8, 5]}
    with spy_on("numba") as calls:
        out = attend(given)
    assert isinstance(out, jax.Array)
    assert_lent(*calls, given)
    assert_close(np.asarray(out), "attention", arrays, options)
    with pytest.raises(TypeError, match="k must be a jax array"):
        attend(given | {"k": arrays["k"]})


@pytest.mark.parametrize(
    "names", ["block_table", "q", "k v", "v_scale", "q k v k_scale block_table"]
)
def test_vmap(rng, names):
    arrays, options = example(rng, "attention", "int8", "bshd")
    others, _ = example(rng, "attention", "int8", "bshd")
    others["block_table"][:] = 3
    stacked = {name: np.stack([arrays[name], others[name]]) for name in names.split()}
    attend, given = floats_of(pk, "attention", options), on_device(arrays)
    mapped = jax.jit(jax.vmap(lambda x, shared: attend(shared | x), (0, None)))
    with spy_on("numba") as calls:
        outs = np.asarray(mapped(stacked, given))
    for call in calls:
        assert_lent(call, {n: x for n, x in given.items() if n not in stacked})
    assert calls
    for i, out in enumerate(outs):
        own = {name: x[i] for name, x in stacked.items()}
        assert_close(out, "attention", arrays | own, options)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("numba", "int32"), ("numba", "uint32"), ("portable", "int32")],
)
def test_a_traced_table_may_hold_anything(rng, backend, dtype):
    arrays, options = example(rng, "attention")
    attend = jax.jit(floats_of(pk, "attention", options | {"backend": backend}))
    good, info = np.array([[3, 3, 5], [3, 1, 7]], dtype), np.iinfo(dtype)
    for entry in len(arrays["k"]), info.max, info.max // 2 + 1, info.min or 3:
        table = good.copy()
        table[0, 1] = table[1, 2] = entry  # The second row sees none of its last page.
        out = np.array(attend(arrays | {"block_table": table}))
        if entry >= len(arrays["k"]):
            assert np.isnan(out[0]).all()
            out[0], table = attend(arrays | {"block_table": good})[0], good
        assert_close(out, "attention", arrays | {"block_table": table}, options)


@may_replay
@pytest.mark.parametrize(
    ("operation", "stored"),
    [("attention", "float32"), ("attention", FLOAT8), ("lightning_indexer", "int8")],
)
def test_gradients(rng, operation, stored):
    arrays, options = example(rng, operation, stored, "bshd")
    attend = floats_of(pk, operation, options)
    dout = normal(rng, attend(arrays).shape)

    @jax.jit
    def pull(given):
        learnt = {name: given[name] for name in differentiable(arrays)}
        return jax.vjp(lambda x: attend(given | x), learnt)[1](dout)[0]

    gradients = {name: np.asarray(x) for name, x in pull(arrays).items()}
    assert_gradients(rng, gradients, dout, operation, arrays, options)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_float8_has_no_gradient(rng, name, backend):
    arrays, options = example(rng, "attention", FLOAT8)
    attend = partial(pk.attention, **on_device(arrays), **options, backend=backend)
    with pytest.raises(TypeError, match="float8_e4m3fn must be constants"):
        jax.grad(lambda x: attend(**{name: x}).sum())(jnp.asarray(arrays[name]))


def test_shard_map(python):
    """Devices share out either the heads of the pool, or the rows of the table."""
    on_two_devices(
        python,
        """
        def attend(q, x, table):
            k, scale = pk.quantize(x, "float8_e4m3fn")
            cache = {"k_scale": scale, "v_scale": scale, "block_table": table}
            return pk.attention(q, k, k, **cache, backend="numba")

        inputs = x, x[::-1], np.int32([[1, 0], [-1, 1]])
        heads, mesh = PartitionSpec(None, "batch"), mesh_of(AxisType.Auto)
        for specs in (heads, heads, whole), (rows, whole, rows):
            parts = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=specs[0])
            out = jax.jit(parts)(*inputs)
            np.testing.assert_allclose(out, attend(*inputs), atol=1e-6)
        """,
    )
