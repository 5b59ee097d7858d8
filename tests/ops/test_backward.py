import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import GRADIENT_FACTOR, assert_rows_close, tolerance
from tests.support.cases import SMALL, Shape, backward_inputs, normal
from tests.support.checks import assert_gradients, check_backward
from tests.support.targets import DTYPES

TILES = Shape((1,), 2, 1, q_len=300, kv_len=1100)


@pytest.mark.parametrize("name", cases.ATTENTION_OPTIONS)
def test_option(target, rng, name):
    options = cases.attention_options(rng, SMALL)[name]
    check_backward(target, *backward_inputs(rng), **options)


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["plain", "query-ranges", "sinks", "everything"])
def test_gradient_through_lse(target, rng, name):
    options = cases.attention_options(rng, SMALL)[name]
    dlse = normal(rng, SMALL.lse) * 3
    check_backward(target, *backward_inputs(rng), dlse=dlse, **options)


@pytest.mark.parametrize(
    "name",
    ["plain", "causal", "two-sided-window", "query-ranges", "all-added", "training"],
)
def test_option_over_several_tiles(target, rng, name):
    """One batch row and one key head, which a back end must split some other way."""
    options = cases.attention_options(rng, TILES)[name]
    check_backward(target, *backward_inputs(rng, TILES), **options)


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype(target, rng, dtype, layout):
    shape = Shape(q_len=150, kv_len=170)
    inputs = backward_inputs(rng, shape, dtype, layout=layout)
    check_backward(target, *inputs, causal=True, layout=layout)
    options = cases.attention_options(rng, shape)["everything"]
    dlse = normal(rng, shape.lse, dtype)
    check_backward(target, *inputs, **options, dlse=dlse, layout=layout)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [("float32", "bfloat16"), ("float64", "float32"), ("float16", "float32")],
)
def test_cache_of_another_dtype(target, rng, dtype, kv_dtype):
    check_backward(target, *backward_inputs(rng, SMALL, dtype, kv_dtype), causal=True)


@pytest.mark.parametrize("dout_dtype", ["bfloat16", "float32"])
def test_an_unrounded_result(target, rng, dout_dtype):
    dout, q, k, v = backward_inputs(rng, SMALL, "bfloat16")
    target.require(pk.attention_backward, "bfloat16")
    out, lse = (x.astype(np.float32) for x in oracle.attention(q, k, v, causal=True))
    inputs = dout.astype(dout_dtype), q, k, v, out, lse
    results = target.run(pk.attention_backward, *inputs, causal=True)
    assert_gradients(target, results, dout, q, k, v, causal=True)


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1,), 1, 1, 1, 1),
        Shape((1,), 4, 1, 1, 700),
        Shape((1,), 3, 3, 128, 128, 64),
        Shape((1,), 1, 1, 129, 257, 64),
        Shape((1,), 7, 1, 65, 97, 24),
        Shape((1,), 1, 1, 700, 19),
        Shape((1,), 2, 2, 40, 70, 192, 128),
        Shape((1,), 2, 1, 40, 70, 20, 77),
        Shape((9,), 4, 4, 20, 20),
        Shape((), 6, 2, 9, 11),
        Shape((2, 1, 3), 2, 1, 9, 11),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_shape(target, rng, shape, causal):
    check_backward(target, *backward_inputs(rng, shape), causal=causal)


def test_two_axes_are_one_head(target, rng):
    inputs = (x[0] for x in backward_inputs(rng, Shape((), 1, 1, 5, 9)))
    check_backward(target, *inputs, dlse=normal(rng, 5), mask=rng.random((5, 9)) < 0.7)


def test_the_documented_gradient_of_sinks(target, rng):
    dout, q, k, v = backward_inputs(rng)
    sinks, dlse = normal(rng, SMALL.q_heads), normal(rng, SMALL.lse)
    out, lse = target.run(pk.attention, q, k, v, sinks=sinks, return_lse=True)
    delta = np.sum(dout * out, -1) - dlse
    dsinks = -np.sum(np.exp(sinks[:, None] - lse) * delta, axis=(0, 2))

    def loss(step):
        out, lse = oracle.attention(q, k, v, sinks=sinks + step)
        return np.sum(out * dout) + np.sum(lse * dlse)

    expected = [(loss(step) - loss(-step)) / 2e-4 for step in np.eye(4) * 1e-4]
    limit = GRADIENT_FACTOR * tolerance(target, "float32")
    assert_rows_close(dsinks[None], np.array([expected]), limit)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_training_size_against_autograd(target, rng, dtype, causal):
    target.require_speed()
    import torch

    dout, q, k, v = backward_inputs(rng, Shape((2,), 16, 4, 512, 512, 128), dtype)
    saved = target.run(pk.attention, q, k, v, causal=causal, return_lse=True)
    results = target.run(pk.attention_backward, dout, q, k, v, *saved, causal=causal)

    leaves = [torch.tensor(oracle.wide(x), requires_grad=True) for x in (q, k, v)]
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(*leaves, is_causal=causal, enable_gqa=True)
    out.backward(torch.tensor(oracle.wide(dout)))
    limit = GRADIENT_FACTOR * tolerance(target, dtype)
    for actual, leaf in zip(results, leaves, strict=True):
        assert_rows_close(actual, leaf.grad.numpy(), limit)
