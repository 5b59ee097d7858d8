"""Arrays on several devices. JAX counts its devices once, so each test is a process."""

import textwrap

PRELUDE = """
import jax, numpy as np, pytest, portakern as pk
from jax.sharding import AxisType, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
first, second = jax.devices()
x = np.random.default_rng(0).standard_normal((2, 2, 3, 8), np.float32)
rows, whole = PartitionSpec("batch"), PartitionSpec()

def mesh_of(kind):
    return jax.make_mesh((2,), ("batch",), axis_types=(kind,))
"""


def on_two_devices(python, script):
    python(PRELUDE + textwrap.dedent(script))


def test_concrete_arrays(python):
    on_two_devices(
        python,
        """
        for offset in ([0, 1], 0):
            options = {"causal": True, "q_offset": offset}
            expected = pk.attention(x, x, x, **options)

            y = jax.device_put(x, second)
            for v in (y, jax.numpy.asarray(x)):
                out = pk.attention(y, y, v, **options)
                assert out.device == second and (np.asarray(out) == expected).all()
            with pytest.raises(TypeError, match="k must be on"):
                pk.attention(y, jax.device_put(x, first), y)

        y = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), rows))
        with pytest.warns(pk.FallbackWarning, match="sharded"):
            out = pk.attention(y, y, y, **options)
        assert out.devices() == {first, second}
        np.testing.assert_allclose(out, expected, atol=1e-5)
        """,
    )


def test_traced_arrays(python):
    on_two_devices(
        python,
        """
        from functools import partial
        from unittest import mock
        from portakern._libraries.jax.adapter import LIBRARY
        from tests.support.spies import intercept

        def attend(x, sinks, backend="numba"):
            return pk.attention(x, x, x, sinks=sinks, backend=backend)

        def with_gradients(function, x):
            def loss(x, sinks):
                return jax.numpy.sin(function(x, sinks)).sum()

            sinks = np.array([1, 2], np.float32)
            gradients = jax.jit(jax.grad(loss, (0, 1)))(x, sinks)
            return [*map(np.asarray, (jax.jit(function)(x, sinks), *gradients))]

        def note(run, call):
            seen.add((len(call.q), pk.get_num_threads()))
            return run(call)

        pk.set_num_threads(6)
        expected = with_gradients(partial(attend, backend="portable"), x)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = mesh_of(kind)
            y = jax.device_put(x, NamedSharding(mesh, rows))
            specs = {"mesh": mesh, "in_specs": (rows, whole), "out_specs": rows}
            for function, batch in [
                (jax.shard_map(attend, **specs), 1),
                (jax.shard_map(attend, **specs, check_vma=False), 1),
                (attend, 2),
            ]:
                seen = set()
                with intercept("numba", note), jax.set_mesh(mesh):
                    jax.clear_caches()
                    results = with_gradients(function, y)
                assert seen == {(batch, 3)}, seen
                for actual, right in zip(results, expected, strict=True):
                    np.testing.assert_allclose(actual, right, atol=1e-5)

        y = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), rows))
        with (
            mock.patch.object(LIBRARY, "native_backend", return_value="cupy"),
            pytest.warns(pk.FallbackWarning, match="only inside jax.shard_map"),
        ):
            out = jax.jit(partial(attend, backend=None))(y, np.float32([1, 2]))
        np.testing.assert_allclose(out, expected[0], atol=1e-5)
        """,
    )


def test_gradients_of_what_devices_share(python):
    on_two_devices(
        python,
        """
        from tests.support.spies import spy_on

        def layer(x, weight, bias, sinks):
            q, k = pk.qk_norm_rope(x, x, weight, weight, *pk.rope_tables(3, 8))
            first = pk.attention(q, k, x, bias=bias, return_lse=True)
            lists = np.array([[0, 1], [1, 2], [2, -1]])
            options = {"bias": bias[0, :2], "return_lse": True}
            second = pk.sparse_attention(k, q, x, lists, **options)
            return pk.merge_attention(*zip(first, second), sinks=sinks)[0]

        def gradients(function, x):
            loss = lambda *inputs: jax.numpy.sin(function(*inputs)).sum()
            return [*map(np.asarray, jax.jit(jax.grad(loss, range(4)))(x, *shared))]

        shared = x[0, 0, 0], x[0, 0, :, :3], x[1, :, 0, 0]
        expected, mesh = gradients(layer, x), mesh_of(AxisType.Auto)
        specs = {"mesh": mesh, "in_specs": (rows, *[whole] * 3), "out_specs": rows}
        y = jax.device_put(x, NamedSharding(mesh, rows))
        for check in (True, False):
            with spy_on("portable") as portable, jax.set_mesh(mesh):
                results = gradients(jax.shard_map(layer, **specs, check_vma=check), y)
            assert not portable
            for actual, right in zip(results, expected, strict=True):
                np.testing.assert_allclose(actual, right, atol=1e-5)
        """,
    )
