"""What is special to JAX. The shared suite checks the values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import portakern as pk
from tests.support import arguments, cases, differentiable, oracle
from tests.support.accuracy import (
    GRADIENT_FACTOR,
    assert_rows_close,
    assert_same,
    tolerance,
)
from tests.support.cases import SMALL, Shape, normal, qkv, tables
from tests.support.checks import assert_gradients
from tests.support.spies import spy_on

pytestmark = differentiable.may_replay
every_function = pytest.mark.parametrize("name", differentiable.NAMES)


def example(name, rng):
    function, arrays = differentiable.example(name, rng, jnp.asarray, "float32")
    return function, [jnp.asarray(x) for x in arrays]


def assert_close(actual, expected, factor=1):
    limit = factor * tolerance(None, "float32")
    assert_rows_close(np.asarray(actual).ravel(), np.asarray(expected).ravel(), limit)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernels_get_the_arrays_own_memory(rng, dtype):
    inputs = [jnp.asarray(x) for x in qkv(rng, SMALL, dtype)]
    with spy_on("numba") as calls:
        pk.attention(*inputs)
    (call,) = calls
    addresses = [x.unsafe_buffer_pointer() for x in inputs]
    assert [x.ctypes.data for x in (call.q, *call.kv[:2])] == addresses


@every_function
def test_jit_runs_the_native_kernel(rng, name):
    function, inputs = example(name, rng)
    with spy_on("numba") as native, spy_on("portable") as portable:
        results = jax.block_until_ready(jax.jit(function)(*inputs))
    is_array_code = name == "attention_weights"
    assert (bool(native), bool(portable)) == (not is_array_code, is_array_code)
    for actual, expected in zip(results, function(*inputs), strict=True):
        assert_close(actual, expected)


@every_function
def test_grad_agrees_with_finite_differences(name):
    def loss(function, xp, *inputs):
        return sum(xp.sin(x).sum() for x in function(*inputs))

    function, inputs = example(name, np.random.default_rng(0))
    differentiate = jax.grad(partial(loss, function, jnp), range(len(inputs)))
    gradients = jax.jit(differentiate)(*inputs)

    rng = np.random.default_rng(0)
    exact, arrays = differentiable.example(name, rng, np.asarray, "float64")
    for i, gradient in enumerate(gradients):
        step = 1e-6 * normal(rng, gradient.shape, "float64")
        above, below = (
            loss(exact, np, *arrays[:i], arrays[i] + x, *arrays[i + 1 :])
            for x in (step, -step)
        )
        terms = np.asarray(gradient) * step
        limit = GRADIENT_FACTOR * tolerance(None, "float32") * np.linalg.norm(terms)
        assert abs(terms.sum() - (above - below) / 2) <= limit


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_backward_pass_is_native(rng, dtype, transform):
    dout, *inputs = cases.backward_inputs(rng, SMALL, dtype)
    options = cases.attention_options(rng, SMALL)["everything"]

    def pull(*inputs):
        return jax.vjp(partial(pk.attention, **options), *inputs)[1](dout)

    with spy_on("numba") as native, spy_on("portable") as portable:
        results = [np.asarray(x) for x in transform(pull)(*map(jnp.asarray, inputs))]
    assert (len(native), len(portable)) == (2, 0)
    assert_gradients(None, results, dout, *inputs, **options)


@pytest.mark.parametrize(
    "name",
    [
        *("rope", "qk_norm_rope", "sinks", "bias", "merge_attention"),
        *("sparse_attention", "lightning_indexer"),
    ],
)
def test_vmap(rng, name):
    function, (first, *others) = example(name, rng)

    def loss(x):
        return sum(jnp.sin(result).sum() for result in function(x, *others))

    stack = jnp.stack([first, -first])
    results = jax.jit(jax.vmap(jax.value_and_grad(loss)))(stack)
    one_by_one = jax.jit(jax.value_and_grad(loss))
    for i in range(2):
        for actual, expected in zip(results, one_by_one(stack[i]), strict=True):
            assert_close(actual[i], expected, GRADIENT_FACTOR)


@pytest.mark.parametrize("function", arguments.FUNCTIONS)
def test_vmap_over_each_array_alone(function):
    """Any field may be the mapped one, also one that has no batch axis."""
    mapped = 0
    for name in arguments.parameters(function):
        for value in arguments.other_values(function, name):
            given = arguments.good_arguments(function, name) | {name: value}
            if type(value) is not np.ndarray or name == "out" or value.ndim == 0:
                continue
            if name == "offset" and value.max() > 5:  # past the tables
                continue
            given = jax.tree.map(
                lambda x: jnp.asarray(x) if type(x) is np.ndarray else x, given
            )

            def call(x, given=given, name=name):
                return function(**given | {name: x})

            stack = jnp.stack([value, np.flip(value), value])
            results = jax.tree.leaves(jax.vmap(call)(stack))
            for i in range(2):
                pairs = zip(results, jax.tree.leaves(call(stack[i])), strict=True)
                for actual, expected in pairs:
                    np.testing.assert_allclose(actual[i], expected, 1e-5, 1e-6)
            mapped += 1
    assert mapped


def test_a_plan_follows_the_setting_for_64_bits(rng):
    inputs = qkv(rng)
    mask = normal(rng, SMALL.kv_len, "float64")
    mask[::2] = np.finfo(mask.dtype).min
    expected, _ = oracle.attention(*inputs, mask=mask)
    for enabled in (False, True, False):
        with jax.enable_x64(enabled):
            assert_close(pk.attention(*map(jnp.asarray, inputs), mask=mask), expected)


def test_second_derivatives_and_forward_mode(rng):
    q, k, v = map(jnp.asarray, qkv(rng, Shape((), 2, 1, 3, 4, 8)))

    def gradient(q, backend=None):
        attend = partial(pk.attention, k=k, v=v, causal=True, backend=backend)
        return jax.grad(lambda q: jnp.sin(attend(q)).sum())(q)

    reverse = jax.jit(lambda q: jax.vjp(gradient, q)[1](q)[0])
    forward = jax.jit(
        lambda q: jax.jvp(partial(gradient, backend="portable"), [q], [q])
    )
    assert_close(reverse(q), forward(q)[1], GRADIENT_FACTOR)


def test_offsets_may_be_traced(rng):
    (q, k, v), rows = qkv(rng, Shape(q_len=1)), tables(rng, (9, 16))

    @jax.jit
    def step(q, k, v, length):
        q = pk.rope(q, *rows, offset=length)
        return pk.attention(q, k, v, causal=True, q_offset=length)

    for length in (3, 8):
        turned = oracle.rope(q, *rows, offset=length)
        expected, _ = oracle.attention(turned, k, v, causal=True, q_offset=length)
        assert_close(step(q, k, v, length), expected)


@pytest.mark.parametrize("bad", [9, 2**31 - 1])
def test_bad_traced_positions_and_indices_give_nan(rng, bad):
    x = jnp.asarray(normal(rng, (2, 9, 8)))
    index = jnp.arange(9).at[4].set(bad)
    turned = jax.jit(pk.rope)(x, *tables(rng, (9, 4)), positions=index)
    attended = jax.jit(pk.sparse_attention)(x, x, x, index[None, :, None])
    for out in (turned, attended):
        assert np.isnan(out[:, 4]).all()
        assert np.isfinite(np.delete(out, 4, 1)).all()


def test_a_64_bit_index_from_the_host_does_not_wrap(rng):
    x = jnp.asarray(normal(rng, (1, 1, 8)))
    assert not pk.sparse_attention(x, x, x, np.array([[[-(2**32)]]])).any()


def test_float64(rng):
    """The setting is this thread's, and a large program runs on another one."""
    inputs = qkv(rng, Shape(q_len=300, kv_len=300), "float64")
    expected, _ = oracle.attention(*inputs)
    busy = jax.jit(lambda q, k, v: pk.attention(q + 0 * (q @ k.mT[:, :1] @ q), k, v))
    with jax.enable_x64(True):
        for attend in (pk.attention, busy):
            out = np.asarray(attend(*map(jnp.asarray, inputs)))
            assert_rows_close(out, expected, tolerance(None, "float64"))


def test_float64_when_the_callback_has_to_wait(rng):
    """Inputs that are not ready yet put the call off to one of JAX's threads."""
    x, rows = normal(rng, (600, 600), "float64"), tables(rng, (600, 300))
    slow = jax.jit(lambda x: x + 0 * (x @ x @ x))
    rotate = jax.jit(lambda x, at: pk.rope(x, *rows, positions=at))
    with jax.enable_x64(True):
        for _ in range(3):
            out = np.asarray(rotate(slow(jnp.asarray(x)), jnp.arange(600)))
            assert_same(out, pk.rope(x, *rows))


def test_out_is_refused(rng):
    x = jnp.asarray(normal(rng, (3, 8)))
    with pytest.raises(TypeError, match="JAX arrays are immutable"):
        pk.attention(x, x, x, out=x)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_learnt_slopes_are_refused_and_not_dropped(transform, backend):
    def loss(x, slopes, hold=lambda x: x):
        return pk.attention(x, x, x, alibi_slopes=hold(slopes), backend=backend).sum()

    inputs = jnp.ones((2, 3, 4)), jnp.ones(2)
    with pytest.raises(TypeError, match=r"stop_gradient.*bias="):
        transform(jax.grad(loss, 1))(*inputs)
    held = partial(loss, hold=jax.lax.stop_gradient)
    assert not transform(jax.grad(held, (0, 1)))(*inputs)[1].any()
    assert jax.grad(jax.checkpoint(transform(loss)))(*inputs).any()


def test_merge_attention_in_forward_mode_and_to_the_second_order(rng):
    def merge(outs, lses, sinks):
        empty = jnp.array([True, False, False])
        first = outs[0] + jnp.where(empty[:, None], jnp.nan, 0)
        lses = jnp.where(empty, -jnp.inf, lses[0]), lses[1]
        return pk.merge_attention((first, outs[1]), lses, sinks=sinks)

    with jax.enable_x64(True):
        shapes = (2, 2, 3, 4), (2, 2, 3), 2
        inputs = [jnp.asarray(normal(rng, shape, "float64")) for shape in shapes]
        check_grads(jax.jit(merge), inputs, order=2, eps=1e-6)


def test_second_derivatives_of_qk_norm_rope_replay_nothing(rng):
    with jax.enable_x64(True), spy_on("portable") as portable:
        function, arrays = differentiable.example("qk_norm_rope", rng, jnp.asarray)
        inputs = [*map(jnp.asarray, arrays)]
        check_grads(jax.jit(function), inputs, order=2, modes=["rev"], eps=1e-6)
    assert not portable
