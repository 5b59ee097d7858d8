"""Biases, their gradient, and ALiBi."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from tests.support import cases
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape, backward_inputs, normal, qkv
from tests.support.checks import check_attention, check_backward, gradients
from tests.support.targets import DTYPES


def broadcasting(*sizes):
    return list(product(*((size, 1) for size in sizes)))


@pytest.mark.parametrize("size", [*broadcasting(3, 4, 37, 53), (37, 53), (53,), ()])
def test_dbias_is_summed_to_the_shape_of_the_bias(target, rng, size):
    shape = SMALL._replace(batch=(3,))
    options = {"causal": True, "softcap": 4.0, "dlse": normal(rng, shape.lse)}
    bias = np.asarray(normal(rng, size))
    check_backward(target, *backward_inputs(rng, shape), bias=bias, **options)


@pytest.mark.parametrize("size", broadcasting(2, 280, 1100), ids=str)
def test_dbias_over_several_tiles(target, rng, size):
    if size.count(1) == 2:
        target.require_speed()
    shape = Shape((2,), 2, 2, 280, 1100, 16)
    bias, dlse = normal(rng, (1, *size)), normal(rng, shape.lse)
    inputs = backward_inputs(rng, shape)
    check_backward(target, *inputs, bias=bias, dlse=dlse, window=(500, 10))


def test_a_pair_bias_shared_by_many_rows(target, rng):
    shape = Shape((9 if target.slow else 150,), 3, 3, 20, 20, 8)
    mask = rng.random((*shape.batch, 1, 1, 20)) < 0.8
    bias = normal(rng, (1, 3, 20, 20))
    check_backward(target, *backward_inputs(rng, shape), bias=bias, mask=mask)


@pytest.mark.frameworks
@pytest.mark.parametrize("batch", broadcasting(2, 3), ids=str)
def test_dbias_with_two_batch_axes(target, rng, batch):
    inputs = backward_inputs(rng, Shape((2, 3), 2, 1, 5, 7, 8))
    check_backward(target, *inputs, bias=cases.bias(rng, (*batch, 2, 5, 7)))


@pytest.mark.parametrize(
    "shape",
    [Shape((0,)), Shape((0, 2)), Shape(q_len=0), Shape(kv_len=0), Shape(value_dim=0)],
    ids=str,
)
def test_dbias_of_an_empty_call(target, rng, shape):
    for size in (*shape.lse, shape.kv_len), (1, *shape.lse[1:], 1), (1,):
        check_backward(target, *backward_inputs(rng, shape), bias=normal(rng, size))


@pytest.mark.parametrize("bias_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_of_bias(target, rng, dtype, bias_dtype):
    if bias_dtype not in (*target.dtypes, "float64"):
        pytest.skip(f"{target.name} has no {bias_dtype}")
    inputs = backward_inputs(rng, SMALL, dtype)
    bias = cases.bias(rng, (1, 4, 37, 53), bias_dtype)
    check_attention(target, *inputs[1:], bias=bias)
    check_attention(target, inputs[1][:, :, :1], *inputs[2:], bias=bias[:, :, :1])
    check_backward(target, *inputs, bias=bias)


@pytest.mark.parametrize("view", cases.VIEWS)
def test_any_view_of_a_bias(target, rng, view):
    inputs = backward_inputs(rng, Shape((5,), 2, 2, 19, 21, 8))
    bias = cases.VIEWS[view](cases.bias(rng, (1, 2, 19, 21)))
    check_backward(target, *inputs, bias=bias)


@pytest.mark.parametrize("q_len", [1, 37])
def test_minus_infinity_hides_anything(target, rng, q_len):
    dout, q, k, v = backward_inputs(rng, SMALL._replace(q_len=q_len))
    bias = normal(rng, (2, 1, q_len, 53))
    bias[..., [0, 20, 52]] = bias[1, :, 0] = -np.inf
    clean = gradients(target, dout, q, k, v, bias=bias, return_dbias=True)
    k[:, :, [0, 20, 52]] = v[:, :, [0, 20, 52]] = q[1, :, 0] = dout[1, :, 0] = np.nan
    dirty = gradients(target, dout, q, k, v, bias=bias, return_dbias=True)
    for pair in zip(dirty, clean, strict=True):
        assert_same(*pair)
    assert not dirty[3][bias == -np.inf].any()


def test_a_bias_at_a_hidden_key_may_be_anything(target, rng):
    inputs, bias = backward_inputs(rng), normal(rng, (37, 53))
    options = {"causal": True, "mask": np.arange(53) % 5 > 0, "return_dbias": True}
    clean = gradients(target, *inputs, bias=bias, **options)
    hidden = ~(np.tri(37, 53, 16, bool) & options["mask"])
    for junk in np.nan, np.inf:
        dirty = gradients(target, *inputs, bias=np.where(hidden, junk, bias), **options)
        for pair in zip(dirty, clean, strict=True):
            assert_same(*pair)
    assert not clean[3][hidden].any()


@pytest.mark.parametrize("q_len", [1, 37])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_value_is_a_number(target, rng, dtype, q_len):
    """In a mask it would hide every key."""
    q, k, v = qkv(rng, SMALL._replace(q_len=q_len))
    bias = np.full(53, ml_dtypes.finfo(dtype).min, dtype)
    out = target.run(pk.attention, q * 0, k, v, bias=bias)
    means = np.broadcast_to(v.mean(2).repeat(2, 1)[:, :, None], out.shape)
    np.testing.assert_allclose(out, means, atol=target.float32_tolerance)


@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize("as_array", [False, True])
def test_alibi_far_into_a_cache(target, rng, q_len, as_array):
    """At these positions float32 cannot tell neighbours apart."""
    if target.backend != "numba":  # Others would walk, or copy, all the keys.
        target.require_speed()
    q, k, v = qkv(rng, Shape((1,), 2, 1, q_len, 1, 8))
    options = {"alibi_slopes": np.float32([0.7, 0.01]), "window": (30, 2)}

    def attend(offset):
        keys = [np.broadcast_to(x, (1, 1, offset + 40, 8)) for x in (k, v)]
        offset = np.array([offset]) if as_array else offset
        bounds = {"q_offset": offset, "key_range": (keys[0].shape[2] - 80, None)}
        return target.run(pk.attention, q, *keys, return_lse=True, **bounds, **options)

    np.testing.assert_allclose(attend(2**29 + 1)[1], attend(40)[1], 1e-5, 1e-5)


def test_alibi_is_the_bias_of_distances(target, rng):
    q, k, v = qkv(rng)
    slopes = cases.alibi_slopes(4)
    distances = abs(np.arange(16, 53)[:, None] - np.arange(53)).astype(np.float32)
    bias = (-slopes[:, None, None] * distances)[None]
    first = target.run(pk.attention, q, k, v, alibi_slopes=slopes)
    second = target.run(pk.attention, q, k, v, bias=bias)
    np.testing.assert_allclose(first, second, atol=target.float32_tolerance)


def test_packed_queries_are_each_placed(target, rng):
    q, k, v = qkv(rng, Shape((), 2, 1, 7, 12, 8))
    options = {"causal": True, "alibi_slopes": cases.alibi_slopes(2)}
    # Three queries end 8 keys, and four end the other 4.
    places = {
        "q_offset": np.repeat([8 - 3, 12 - 7], [3, 4]),
        "key_range": (np.repeat([0, 8], [3, 4]), None),
    }
    packed = target.run(pk.attention, q, k, v, **options, **places)
    for queries, keys in (slice(3), slice(8)), (slice(3, 7), slice(8, 12)):
        inputs = q[:, queries], k[:, keys], v[:, keys]
        alone = target.run(pk.attention, *inputs, **options)
        np.testing.assert_allclose(
            packed[:, queries], alone, atol=target.float32_tolerance
        )
