"""``dot_product_attention`` and ``flax_attention`` beside their originals."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from portakern.integrations.jax import dot_product_attention, flax_attention
from tests.support.accuracy import GRADIENT_FACTOR, TOLERANCES, assert_rows_close
from tests.support.cases import normal

original = jax.nn.dot_product_attention
close = partial(np.testing.assert_allclose, atol=2e-5, rtol=2e-5)
# Each program runs once, and XLA's optimizer would take ten times as long to build it.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
jit = partial(jax.jit, compiler_options=QUICKLY)

pytestmark = pytest.mark.usefixtures("any_size")


def hand_over(monkeypatch):
    monkeypatch.setattr("portakern.integrations.jax._choice.LEAST_WORK", 2**60)


def with_gradients(function, *arrays):
    out, pull = jax.vjp(function, *arrays)
    dout = np.cos(np.arange(out.size)).astype(jnp.bfloat16).astype(out.dtype)
    return out, *pull(dout.reshape(out.shape))


def draw_call(rng):
    def one_of(*values):
        return values[rng.integers(len(values))]

    def broadcasting(*shape):
        return [one_of(n, n, 1) for n in shape][one_of(0, 0, 1, 2, 3) :]

    batch, kv_heads, group = one_of(1, 2), one_of(1, 2), one_of(1, 3)
    q_len, kv_len, dtype = one_of(1, 7, 20), one_of(7, 33), one_of(*TOLERANCES)
    dtype = jnp.dtype("float32" if dtype == "float64" else dtype)
    first = one_of(0, 1) if batch == 1 else 0
    shapes = (q_len, kv_heads * group), (kv_len, kv_heads), (kv_len, kv_heads)
    arrays = [normal(rng, (batch, *x, 8)[first:], dtype) for x in shapes]
    scores = batch, kv_heads * group, q_len, kv_len
    arrays += [normal(rng, broadcasting(*scores), dtype)][: one_of(0, 1)]
    options = {
        "mask": rng.random(broadcasting(*scores)) < 0.7,
        "scale": one_of(0.2, -0.5),
        "is_causal": True,
        "query_seq_lengths": rng.integers(0, q_len + 2, batch, np.int32),
        "key_value_seq_lengths": rng.integers(0, kv_len + 2, batch, np.int32),
        "local_window_size": one_of(0, 3, (4, 0), (1, 50)),
    }
    return arrays, {name: x for name, x in options.items() if one_of(0, 1)}


def formula(*arrays, **options):
    """The original, with zeros where its residual shows that a row saw no key."""
    out, residual = original(*arrays, return_residual=True, **options)
    return jnp.where(residual[..., None] > -1e30, out, 0)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_have_the_originals_results_and_gradients(kernels, seed):
    arrays, options = draw_call(np.random.default_rng(seed))
    ours, theirs = (
        jit(partial(with_gradients, partial(f, **options)))
        for f in (dot_product_attention, formula)
    )
    actual, expected = ours(*arrays), theirs(*(x.astype("float32") for x in arrays))
    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        limit = TOLERANCES[arrays[0].dtype.name] * (GRADIENT_FACTOR if index else 1)
        assert found.dtype == arrays[0].dtype
        assert_rows_close(np.asarray(found, float), np.asarray(wanted), limit, floor=1)
    assert {x.name for x in kernels} == {"attention", "attention_backward"}


@pytest.mark.parametrize("seed", range(24, 36))
def test_size_decides_who_runs_and_not_what_comes_out(kernels, monkeypatch, seed):
    arrays, options = draw_call(np.random.default_rng(seed))
    arrays = [x.astype("float32") for x in arrays]
    attend = partial(dot_product_attention, return_residual=True, **options)
    expected = attend(*arrays)
    hand_over(monkeypatch)
    jax.tree.map(close, jit(attend)(*arrays), expected)
    assert len(kernels) == 1


def test_only_large_calls_are_taken_under_jit(rng, kernels, monkeypatch):
    monkeypatch.undo()
    for length, calls in ((4, 0), (256, 1)):
        jax.jit(dot_product_attention)(
            *normal(rng, (3, 1, length, 4, 32))
        ).block_until_ready()
        assert len(kernels) == calls


def test_the_signatures_are_the_originals():
    from flax import linen, nnx

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in found]

    assert parameters(dot_product_attention) == parameters(original)
    assert parameters(flax_attention)[:-2] == parameters(linen.dot_product_attention)
    assert {*dict(parameters(nnx.dot_product_attention))} <= {
        *dict(parameters(flax_attention))
    }


def test_vmap_with_a_learnt_scale_and_an_integer_bias(rng, kernels):
    def mapped(attend, q, k, v, scale):
        one = partial(attend, bias=np.arange(7), scale=scale, is_causal=True)
        return jax.vmap(one, (0, None, 0))(q, k[0], v)

    arrays = *normal(rng, (3, 3, 2, 7, 2, 8)), np.float32(0.3)
    ours, theirs = (
        jit(partial(with_gradients, partial(mapped, f)))(*arrays)
        for f in (dot_product_attention, original)
    )
    jax.tree.map(close, ours, theirs)
    assert kernels


@pytest.mark.parametrize("traced", [False, True])
def test_a_scale_for_each_head_goes_to_jax(rng, kernels, traced):
    arrays, scale = normal(rng, (3, 2, 6, 2, 8)), np.float32([[[0.3]], [[0.5]]])

    def run(attend, given):
        return attend(*arrays, scale=given if traced else scale)

    close(*(jit(partial(run, f))(scale) for f in (dot_product_attention, original)))
    assert not kernels


@pytest.mark.parametrize("small", [False, True])
def test_strict_promotion(monkeypatch, small):
    if small:
        hand_over(monkeypatch)
    x, mask = np.ones((2, 5, 4, 8), np.float32), np.ones((2, 1, 5, 5), bool)
    lengths = {"query_seq_lengths": [2, 3], "key_value_seq_lengths": [3, 4]}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for attend in (
            partial(dot_product_attention, local_window_size=2, **lengths),
            flax_attention,
        ):
            out = jax.eval_shape(partial(attend, mask=mask, is_causal=True), x, x, x)
            assert out.shape == x.shape


def test_float64(rng, kernels):
    with jax.enable_x64():
        arrays = normal(rng, (3, 7, 2, 8), np.float64)
        out = dot_product_attention(*arrays)
        close(out, jit(original)(*arrays))
    assert (out.dtype, len(kernels)) == (np.float64, 1)


@pytest.mark.parametrize(
    "shapes", [((0, 3), (0, 5)), ((2, 0), (2, 5)), ((2, 3), (2, 0))]
)
def test_empty_sizes(shapes):
    q, k = (np.ones((*shape, 2, 8), np.float32) for shape in shapes)
    close(*(jit(f)(q, k, k) for f in (dot_product_attention, original)))


X = np.ones((2, 5, 4, 8), np.float32)
MISTAKES = {
    "dtypes": ((X, X.astype("float16"), X), {}),
    "rank": ((X[None],) * 3, {}),
    "batch": ((X, X[:1], X[:1]), {}),
    "values": ((X, X, X[..., :4]), {}),
    "groups": ((X, X[:, :, :3], X[:, :, :3]), {}),
    "mask's dtype": ((X, X, X), {"mask": np.ones((5, 5))}),
    "mask's shape": ((X, X, X), {"mask": np.ones((5, 4), bool)}),
    "lengths": ((X, X, X), {"query_seq_lengths": [1, 2, 3]}),
    "window": ((X, X, X), {"local_window_size": np.int32(2)}),
    "implementation": ((X, X, X), {"implementation": "flash"}),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_originals_error(name):
    arguments, options = MISTAKES[name]
    with pytest.raises((ValueError, TypeError)) as expected:
        jax.eval_shape(partial(original, **options), *arguments)
    with pytest.raises(expected.type) as actual:
        jax.eval_shape(partial(dot_product_attention, **options), *arguments)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("small", [False, True])
def test_flax_takes_masks_of_floats(rng, kernels, monkeypatch, batch, small):
    from flax import linen

    q, k = normal(rng, (2, *batch, 6, 2, 8))
    arrays = q, k, normal(rng, (*batch, 6, 2, 5), np.float16), normal(rng, (2, 6, 6))
    mask = np.tril(np.ones((6, 6), np.float32), -1)
    sees = np.arange(6)[:, None, None] > 0
    if small:
        hand_over(monkeypatch)
    ours, theirs = (
        jit(partial(with_gradients, f))(*arrays)
        for f in (
            partial(flax_attention, mask=mask),
            lambda *x: linen.dot_product_attention(*x, mask=mask) * sees,
        )
    )
    jax.tree.map(partial(close, atol=2e-3), ours, theirs)
    close(ours[0], theirs[0])
    assert bool(kernels) != small


@pytest.mark.parametrize("small", [False, True])
def test_flax_takes_groups_and_causal_as_nnx_does(rng, kernels, monkeypatch, small):
    from flax import nnx

    arrays = normal(rng, (2, 4, 6, 8)), *normal(rng, (2, 2, 7, 2, 8))
    if small:
        hand_over(monkeypatch)
    functions = flax_attention, nnx.dot_product_attention
    close(*(jit(partial(f, is_causal=True))(*arrays) for f in functions))
    assert bool(kernels) != small


@pytest.mark.parametrize(("rate", "value_dim"), [(0.0, 8), (0.1, 4)])
def test_a_small_call_from_nnx_goes_to_nnx(rng, monkeypatch, rate, value_dim):
    """Without dropout, its function keeps scores in float32, and Linen's does not."""
    from flax import nnx

    hand_over(monkeypatch)
    q, k, v = normal(rng, (3, 2, 6, 2, 8), jnp.bfloat16)
    for causal in (False, True):
        options = {"dropout_rate": rate, "deterministic": True, "is_causal": causal}
        ours, theirs = (
            jit(partial(f, **options))(q, k, v[..., :value_dim])
            for f in (flax_attention, nnx.dot_product_attention)
        )
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("wide", [False, True])
def test_flax_gives_the_originals_dtype(wide):
    from flax import linen

    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": wide}
    functions = flax_attention, linen.dot_product_attention
    ours, theirs = (jax.eval_shape(partial(f, **options), X, X, X) for f in functions)
    assert ours.dtype == theirs.dtype


@pytest.mark.parametrize("broadcast", [False, True])
def test_flax_dropout_is_shared_if_it_is_broadcast(rng, kernels, broadcast):
    q, k = normal(rng, (3, 40, 4, 8)), normal(rng, (3, 40, 2, 8))
    v = np.broadcast_to(np.eye(40, dtype=np.float32)[:, None], (3, 40, 2, 40))
    given = (
        q,
        k,
        v,
        normal(rng, (4, 1, 40)),
        np.arange(40) < [[[[40]]], [[[41]]], [[[42]]]],
    )
    attend = partial(flax_attention, *given, broadcast, dropout_rate=0.25)
    dropped, weights = np.asarray(attend(jax.random.key(0))), attend(deterministic=True)
    kept = dropped > 0
    close(dropped, kept * np.asarray(weights) / 0.75)
    assert kept.mean() == pytest.approx(0.75, abs=0.04)
    assert (kept == kept[:1]).all() == (kept == kept[:, :, :1]).all() == broadcast
    assert not np.array_equal(attend(jax.random.PRNGKey(1)), dropped)
    assert kernels


def linen_model(x, **options):
    from flax import linen

    module = linen.MultiHeadAttention(2, **options)
    weights = jit(partial(module.init, deterministic=True))(jax.random.key(0), x)

    def apply(weights, key, **options):
        return module.apply(weights, x, rngs={"dropout": key}, **options)

    return weights, apply


def nnx_model(x, **options):
    from flax import nnx

    module = nnx.MultiHeadAttention(
        2, 16, decode=False, keep_rngs=False, rngs=nnx.Rngs(0), **options
    )
    graph, weights = nnx.split(module)

    def apply(weights, key, **options):
        return nnx.merge(graph, weights)(x, rngs=nnx.Rngs(dropout=key), **options)

    return weights, apply


@pytest.mark.parametrize("build", [linen_model, nnx_model])
def test_a_module_trains_with_a_mask_and_dropout(rng, kernels, build):
    from flax import linen

    x, key = normal(rng, (4, 12, 16)), jax.random.key(0)
    mask, wanted = (
        linen.make_causal_mask(x[..., 0]),
        x.cumsum(1) / np.arange(1, 13)[:, None],
    )
    weights, apply = build(x, dropout_rate=0.1, attention_fn=flax_attention)
    _, stock = build(x, dropout_rate=0.1)

    @jit
    def train(weights, key):
        def loss(weights):
            out = apply(weights, key, mask=mask, deterministic=False)
            return ((out - wanted) ** 2).mean()

        value, gradients = jax.value_and_grad(loss)(weights)
        return jax.tree.map(lambda w, g: w - g, weights, gradients), value

    losses = []
    for step_key in jax.random.split(key, 60):
        weights, loss = train(weights, step_key)
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 4
    assert any(x.name == "attention_backward" and x.scoring.dropout for x in kernels)
    close(
        *(
            jit(partial(f, mask=mask, deterministic=True))(weights, key)
            for f in (apply, stock)
        )
    )


def test_weights_are_sown_by_flax(rng):
    from flax import linen, nnx

    x = normal(rng, (2, 5, 16))
    module = linen.MultiHeadAttention(2, attention_fn=flax_attention)
    start = partial(module.init, sow_weights=True, mutable=True)
    sown = jax.eval_shape(start, jax.random.key(0), x)["intermediates"]
    assert sown["attention_weights"][0].shape == (2, 2, 5, 5)

    def sow(x):
        options = {"attention_fn": flax_attention, "decode": False}
        layer = nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), **options)
        return nnx.capture(layer, nnx.Intermediate)(x, sow_weights=True)[1]

    assert [x.shape for x in jax.tree.leaves(jax.eval_shape(sow, x))] == [(2, 2, 5, 5)]
