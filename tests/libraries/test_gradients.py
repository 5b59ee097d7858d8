"""What PyTorch's and JAX's gradients have in common: their values and their routes."""

import warnings
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import portakern as pk
from portakern._dispatch import load
from tests.ops.test_large_scores import level_inputs
from tests.support import differentiable, oracle
from tests.support.accuracy import GRADIENT_FACTOR, assert_rows_close, tolerance
from tests.support.cases import Shape, backward_inputs, normal, tables
from tests.support.checks import assert_gradients
from tests.support.spies import forget_plans, spy_on
from tests.support.targets import from_torch, to_torch

SHAPE = Shape((2,), 4, 2, 5, 9, 16)


def torch_pull(function, inputs, douts=None):
    leaves = [to_torch(x).requires_grad_() for x in inputs]
    results = function(*leaves)
    douts = results if douts is None else [*map(to_torch, douts)]
    return [*map(from_torch, torch.autograd.grad(results, leaves, douts))]


def jax_pull(function, inputs, douts=None):
    def pull(inputs, douts):
        results, back = jax.vjp(function, *inputs)
        return back(results if douts is None else tuple(douts))

    return [*map(np.asarray, jax.jit(pull)(inputs, douts))]


torch_pull.put, jax_pull.put = to_torch, jnp.asarray


@pytest.fixture(params=[torch_pull, jax_pull], ids=["torch", "jax"])
def pull(request):
    """Give NumPy gradients, and fail if the portable back end runs."""

    def natively(*arguments):
        with spy_on("portable") as portable:
            gradients = request.param(*arguments)
        assert not portable
        return gradients

    natively.put = request.param.put
    return natively


def exact_pull(function, inputs, douts):
    """Have PyTorch differentiate a plain formula in float64."""
    return torch_pull(function, *([*map(oracle.wide, x)] for x in (inputs, douts)))


def assert_rounded_once(gradients, expected, inputs):
    for actual, wanted, x in zip(gradients, expected, inputs, strict=True):
        assert actual.dtype == x.dtype
        rounding = 2.0**-8 if x.dtype.name == "bfloat16" else 0
        sums = GRADIENT_FACTOR * tolerance(None, "float32") * np.abs(wanted).max()
        np.testing.assert_allclose(oracle.wide(actual), wanted, rounding, sums, False)


@pytest.mark.parametrize("learnt", ["bias", "mask", "neither"])
def test_only_a_learnt_addend_has_its_gradient_summed(pull, rng, learnt):
    dout, *inputs = backward_inputs(rng, SHAPE)
    addends = {"bias": normal(rng, (5, 9), "bfloat16"), "mask": normal(rng, (5, 9))}
    fixed = {name: pull.put(x) for name, x in addends.items()}

    def attend(q, k, v, *addend):
        given = fixed | dict(zip([learnt], addend, strict=False))
        return (pk.attention(q, k, v, **given),)

    varied = [addends[learnt]] if learnt in addends else []
    with spy_on("numba") as calls:
        gradients = pull(attend, inputs + varied, [dout])
    assert [call.addend for call in calls[1:]] == [learnt if varied else None]
    expected = oracle.attention_backward(dout, *inputs, **addends, return_dbias=True)
    assert_rounded_once(gradients, expected[: len(gradients)], inputs + varied)


@pytest.mark.parametrize("batch", [(3, 1), (1, 2)], ids=str)
def test_a_bias_that_broadcasts_along_one_batch_axis(pull, rng, batch):
    dout, *inputs = backward_inputs(rng, SHAPE._replace(batch=(3, 2)))
    bias, options = normal(rng, (*batch, 1, 5, 9)), {"dropout": 0.25, "seed": 3}

    def attend(q, k, v, bias):
        return (pk.attention(q, k, v, bias=bias, **options),)

    results = pull(attend, [*inputs, bias], [dout])
    assert_gradients(
        None, results, dout, *inputs, bias=bias, **options, return_dbias=True
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("batch", [(), (3, 2)], ids=str)
@pytest.mark.parametrize("channels", [(16, 32), (64, 16)], ids=str)
def test_qk_norm_rope(pull, rng, channels, batch, dtype):
    sizes = [(*batch, 4, 5, 16), (*batch, 2, 5, 16)]
    inputs, douts = (
        [normal(rng, n, dtype) for n in x] for x in ([*sizes, *channels], sizes)
    )
    inputs[0][..., 0, :] = 0  # Only eps is left under the root.
    rows = tables(rng, (8, 6))

    def rotate(*x, backend=None):
        options = {"offset": 2, "rotary_dim": 12, "eps": 0.5, "backend": backend}
        return pk.qk_norm_rope(*x, *rows, **options)

    # Under torch.func, PyTorch itself differentiates the definition.
    wide = [[to_torch(oracle.wide(x)) for x in each] for each in (inputs, douts)]
    _, back = torch.func.vjp(partial(rotate, backend="portable"), *wide[0])
    expected = map(from_torch, back(tuple(wide[1])))
    assert_rounded_once(pull(rotate, inputs, douts), expected, inputs)


def merge(first, second, first_lse, second_lse, sinks=None):
    return pk.merge_attention((first, second), (first_lse, second_lse), sinks=sinks)


def plain_merge(first, second, *logits):
    logits = [x if x.ndim > 1 else x[:, None].expand_as(logits[0]) for x in logits]
    shares = torch.stack(logits).softmax(0)[..., None]
    lse = (shares[..., 0].detach() * torch.stack(logits).nan_to_num(neginf=0)).sum(0)
    return shares[0] * first + shares[1] * second, lse  # It has lse's gradient.


def merge_inputs(rng, dtype="float32"):
    rows, per_query = (2, 3, 5, 8), (2, 3, 5)
    outs = [normal(rng, rows, dtype) for _ in range(3)]
    lses = [normal(rng, per_query) for _ in range(3)]
    return [*outs[:2], *lses[:2], normal(rng, 3)], [outs[2], lses[2]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("level", [0, 8e6, -1e9])
@pytest.mark.parametrize("count", [4, 5], ids=["no sinks", "sinks"])
def test_merge_attention(pull, rng, count, level, dtype):
    inputs, douts = merge_inputs(rng, dtype)
    inputs = [*inputs[:2], *(x + np.float32(level) for x in inputs[2:count])]
    expected = exact_pull(plain_merge, inputs, douts)
    assert_rounded_once(pull(merge, inputs, douts), expected, inputs)


@pytest.mark.parametrize("sinks", [None, [0.5, -np.inf, 1]], ids=str)
def test_empty_parts_that_hold_nan_are_harmless(pull, rng, sinks):
    inputs, douts = merge_inputs(rng)
    inputs = inputs[:4] + ([np.float32(sinks)] if sinks else [])
    first, second, first_lse, second_lse = inputs[:4]
    first_lse[..., :2] = second_lse[..., 0] = -np.inf
    clean = pull(merge, inputs, douts)
    first[..., :2, :] = second[..., 0, :] = douts[0][..., 0, :] = np.nan
    gradients = pull(merge, inputs, douts)
    for actual, wanted in zip(gradients, clean, strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual, wanted)
    assert not gradients[0][..., :2, :].any()
    assert not gradients[2][..., :2].any()
    np.testing.assert_allclose(gradients[1][..., 1, :][:, 1], douts[0][:, 1, 1], 1e-6)


@pytest.mark.parametrize("level", [8e6, -1e9])
@pytest.mark.parametrize("sink", [None, "level", 0.0, -np.inf])
def test_large_scores(pull, rng, level, sink):
    """A sink as large as the scores has a share that ``lse`` cannot show."""
    dout, *inputs = level_inputs(rng, SHAPE)
    bias = np.full((5, 9), level, np.float32)
    sinks = (
        [] if sink is None else [np.float32([level if sink == "level" else sink] * 4)]
    )
    options = dict(zip(["sinks"], sinks, strict=False)) | {"causal": True}

    def attend(q, k, v, bias, sinks=None):
        return (pk.attention(q, k, v, bias=bias, sinks=sinks, causal=True),)

    results = pull(attend, [*inputs, bias, *sinks], [dout])
    assert_gradients(
        None, results[:4], dout, *inputs, bias=bias, **options, return_dbias=True
    )
    if sinks:
        share = 1 - oracle.attention_weights(*inputs[:2], bias=bias, **options).sum(-1)
        delta = (dout * oracle.attention(*inputs, bias=bias, **options)[0]).sum(-1)
        limit = GRADIENT_FACTOR * tolerance(None, "float32")
        assert_rows_close(results[4], -(share * delta).sum((0, 2)), limit, floor=0.1)


def test_sinks_train_natively_on_a_back_end_without_the_rest_of_lse(pull, rng):
    (dout, *inputs), sinks = backward_inputs(rng, SHAPE), normal(rng, 4)
    operations = load("numba").OPERATIONS
    reduced = {
        name: x._replace(
            fields=" ".join(n for n in x.fields.split() if "_rest" not in n)
        )
        for name, x in operations.items()
    }

    def attend(q, k, v, sinks):
        return (pk.attention(q, k, v, sinks=sinks),)

    expected = pull(attend, [*inputs, sinks], [dout])
    with mock.patch.dict(operations, reduced):
        gradients = pull(attend, [*inputs, sinks], [dout])
    forget_plans()
    assert_rounded_once(gradients, expected, [*inputs, sinks])


@pytest.mark.parametrize("pull", [torch_pull, jax_pull])
@pytest.mark.parametrize("name", differentiable.NAMES)
def test_a_replay_warns_once_and_nothing_else_does(pull, rng, name):
    function, inputs = differentiable.example(name, rng, pull.put, "float32")
    with differentiable.nothing_reported(), warnings.catch_warnings(action="error"):
        if name in differentiable.REPLAYED:
            reason = differentiable.REPLAYED[name]
            with pytest.warns(pk.FallbackWarning, match=reason) as caught:
                pull(function, inputs)
            assert [x.filename for x in caught] == [__file__]
        assert all(x.any() for x in pull(function, inputs))


@pytest.mark.parametrize("pull", [torch_pull, jax_pull])
def test_the_portable_back_end_does_not_warn_when_it_is_asked_for(pull, rng):
    def rope(*x):
        return (pk.rope(*x, backend="portable"),)

    with differentiable.nothing_reported(), warnings.catch_warnings(action="error"):
        gradients = pull(rope, [normal(rng, (3, 8)), *tables(rng, (3, 4))])
    assert all(x.any() for x in gradients)


def test_an_indexer_whose_scores_are_not_used_is_not_replayed(pull, rng):
    def attend(x, weights):
        indices, _ = pk.lightning_indexer(x, x, weights, 2, return_scores=True)
        return (x[:, 0, 0] * weights[:, 0] * indices[:, -1, 0],)

    with differentiable.nothing_reported(), warnings.catch_warnings(action="error"):
        gradients = pull(attend, [normal(rng, (2, 5, 8)), normal(rng, (2, 5))])
    assert not gradients[0][:, 1:].any()


@pytest.mark.parametrize("pull", [torch_pull, jax_pull])
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 2, 0, 4)], ids=str)
def test_empty_arrays_give_zeros_to_what_is_learnt(pull, shape):
    def layer(x, weight, bias, sinks):
        q, k = pk.qk_norm_rope(x, x, weight, weight, *pk.rope_tables(3, 4))
        part = pk.attention(q, k, x, bias=bias, sinks=sinks, return_lse=True)
        return pk.merge_attention(*zip(part, part, strict=True), sinks=sinks)

    inputs = [np.ones(size, np.float32) for size in (shape, 8, (1, 2, 1, 1), 2)]
    for gradient, x in zip(pull(layer, inputs), inputs, strict=True):
        np.testing.assert_array_equal(gradient, x * 0, strict=True)
