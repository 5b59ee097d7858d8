"""Compiled programs reach the kernels on XLA's buffers, without copies or waits."""

import os
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern._contract.backend import DeclinedError
from portakern._contract.fields import destinations
from tests.support import cases, differentiable
from tests.support.accuracy import assert_same
from tests.support.cases import Shape, normal, qkv, tables
from tests.support.spies import intercept, spy_on

BATCHES = pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
LAYOUTS = pytest.mark.parametrize("layout", ["bhsd", "bshd"])


@BATCHES
@LAYOUTS
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_kernels_read_the_callers_memory(rng, transform, layout, batch):
    inputs = qkv(rng, Shape(batch, 4, 2, 5, 7), layout=layout)
    arrays, attend = [*map(jnp.asarray, inputs)], partial(pk.attention, layout=layout)
    attend(*arrays)  # The first call on JAX arrays is the one that finds the adapter.
    with spy_on("numba") as calls:
        out = transform(attend)(*arrays).block_until_ready()
    (call,) = calls
    addresses = [x.unsafe_buffer_pointer() for x in arrays]
    assert [x.ctypes.data for x in (call.q, *call.kv[:2])] == addresses
    if transform is jax.jit:
        assert call.out.ctypes.data == out.unsafe_buffer_pointer()
    assert_same(np.asarray(out), attend(*inputs))


@differentiable.may_replay
@pytest.mark.parametrize(
    "name", ["rope", "qk_norm_rope", "attention", "sinks", "lightning_indexer"]
)
def test_kernels_write_every_result_in_place(rng, name):
    function, inputs = differentiable.example(name, rng, jnp.asarray, "float32")
    in_place = []

    def run_and_compare(run, call):
        results = run(call)
        # The kernel keeps lse and its rest side by side, so those two are copied.
        direct = results[:1] if getattr(call, "return_rest", False) else results
        in_place.extend(map(lambda x, y: x is y, direct, destinations(call)))
        return results

    def there_and_back(*inputs):
        results, pull = jax.vjp(function, *inputs)
        return results, pull(results)

    with intercept("numba", run_and_compare):
        jax.block_until_ready(jax.jit(there_and_back)(*inputs))
    assert len(in_place) >= 2
    assert all(in_place)


@BATCHES
@LAYOUTS
def test_a_program_holds_no_copy_of_its_arrays(layout, batch):
    def spec(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    def spare_arrays(function, *arguments):
        program = jax.jit(function).lower(*arguments).compile()
        return program.memory_analysis().temp_size_in_bytes / (4 * x.size)

    x, many = spec(*batch, 32, 32, 64), spec(2, *batch, 32, 32, 64)
    attend = partial(pk.attention, layout=layout)
    mask = spec(*[1] * len(batch[1:]), *batch[-1:], 32, 32, 32)
    assert spare_arrays(lambda x, mask: attend(x, x, x, mask=mask), x, mask) < 0.1
    assert spare_arrays(jax.vmap(attend, (0, None, None)), many, x, x) < 0.1
    table, weights = spec(32, 32), spec(*x.shape[:-1])
    assert spare_arrays(partial(pk.rope, layout=layout), x, table, table) == 0
    index = partial(pk.lightning_indexer, top_k=2, layout=layout)
    assert spare_arrays(index, x, x, weights) < 0.1
    # The forward result is the one array between the two passes.
    assert spare_arrays(lambda x, y: jax.vjp(attend, x, x, x)[1](y), x, x) < 1.1


@pytest.mark.parametrize("sizes", [(3, 2), (1, 2), (0, 2)], ids=str)
def test_vmap_is_one_call_with_a_larger_batch(rng, sizes):
    q, k, v = qkv(rng, Shape((*sizes, 2), 2, 1, 3, 5))
    attend = partial(pk.attention, causal=True, sinks=[1, 2])
    with spy_on("numba") as calls:
        out = np.asarray(jax.vmap(jax.vmap(attend))(*map(jnp.asarray, (q, k, v))))
    assert [len(call.q) for call in calls] == [4 * sizes[0]] * bool(sizes[0])
    assert_same(out, attend(q, k, v))


@BATCHES
@LAYOUTS
def test_gradients_under_vmap_with_shared_keys(rng, layout, batch):
    q, k, v = map(jnp.asarray, qkv(rng, Shape(batch, 4, 2, 5, 7), layout=layout))
    queries, sinks = jnp.stack([q, -q, 2 * q]), jnp.arange(4.0)

    def loss(q, k, v, sinks, backend=None):
        options = {"causal": True, "layout": layout, "backend": backend}
        return jnp.sin(pk.attention(q, k, v, sinks=sinks, **options)).sum()

    def gradients(backend):
        each = jax.grad(partial(loss, backend=backend), range(4))
        return jax.jit(jax.vmap(each, (0, None, None, None)))(queries, k, v, sinks)

    for actual, expected in zip(gradients("numba"), gradients("portable"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_vmap_outside_jit_compiles_once(rng, caplog):
    inputs = [*map(jnp.asarray, qkv(rng, Shape((3,), 2, 1, 3, 5)))]
    first = jax.vmap(pk.attention)(*inputs)
    with jax.log_compiles():
        again = jax.vmap(pk.attention)(*inputs)
    assert "Compiling" not in caplog.text
    assert_same(np.asarray(again), np.asarray(first))


def test_a_kernel_that_declines_inside_the_program_falls_back(rng):
    def decline(run, call):
        raise DeclinedError("it changed its mind")

    inputs = qkv(rng, Shape((3, 2), 2, 1, 3, 5))
    attend = partial(pk.attention, return_lse=True)
    with (
        intercept("numba", decline),
        mock.patch("portakern._dispatch._reported", set()),
        pytest.warns(pk.FallbackWarning, match="changed its mind"),
    ):
        results = jax.block_until_ready(jax.jit(jax.vmap(attend))(*inputs))
    for actual, expected in zip(results, attend(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("lengths", [(0, 5), (3, 0)], ids=str)
def test_empty_sequences(rng, lengths):
    inputs = cases.qkv(rng, Shape((2, 3), 2, 1, *lengths))
    assert_same(np.asarray(jax.jit(pk.attention)(*inputs)), pk.attention(*inputs))


def test_large_arrays_in_a_chain_of_callbacks(rng):
    x, rows = normal(rng, (8, 2048, 64)), tables(rng, (2048, 32))

    def chain(x):
        return jax.lax.scan(lambda x, _: (pk.rope(x * 1, *rows), None), x, length=3)[0]

    expected = x
    for _ in range(3):
        expected = pk.rope(expected, *rows)
    assert_same(np.asarray(jax.jit(chain)(x)), expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
@pytest.mark.parametrize("cpus", [1, 2])
def test_no_callback_waits_for_the_threads_that_it_occupies(python, cpus):
    assert not python(
        f"""
        import faulthandler, os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cpus}])
        from concurrent.futures import ThreadPoolExecutor
        import jax, numpy as np, portakern as pk

        jax.config.update("jax_num_cpu_devices", {cpus})
        x = np.random.default_rng(0).standard_normal((2, 4, 512, 256), np.float32)
        q, w = jax.numpy.asarray(x), jax.numpy.eye(256)

        def attend(x):
            return pk.attention(x, x, x, window=(8, 8))

        expected, compiled = attend(x), jax.jit(attend)
        faulthandler.dump_traceback_later(120, exit=True)

        def behind_a_product(_):
            assert (np.asarray(compiled(q @ w)) == expected).all()

        for turn in range(4):
            behind_a_product(turn)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(behind_a_product, range(8)))

        mesh = jax.make_mesh(({cpus},), ("batch",))
        rows = jax.sharding.PartitionSpec("batch")
        each = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows))
        shards = jax.device_put(x, jax.NamedSharding(mesh, rows))
        for _ in range(4):
            assert (np.asarray(each(shards * 1)) == expected).all()

        compiled(q @ w @ w), each(shards @ w @ w)  # Python exits while these wait.
        jax.set_mesh(mesh)
        sys.stderr = sys.stdout  # A failed exit hook would leave the status at 0.
        """
    )
