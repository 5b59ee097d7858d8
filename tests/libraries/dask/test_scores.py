"""Biases, ALiBi, dropout and ``attention_weights``."""

from itertools import product

import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES, computed, kernel_tasks, normal
from tests.support import cases, oracle
from tests.support.cases import Shape, backward_inputs
from tests.support.checks import check_attention, check_backward, check_weights

SHAPE = Shape((2,), 4, 2, 11, 21, 8, 5)
NAMES = "query-offsets pair-bias key-bias alibi ragged-alibi packed-alibi training"


def check_all(target, dout, q, k, v, **options):
    check_attention(target, q, k, v, **options)
    check_backward(target, dout, q, k, v, **options)
    check_weights(target, q, k, **options)


@pytest.mark.parametrize("name", NAMES.split())
def test_options(either, rng, name):
    options = cases.attention_options(rng, SHAPE)[name]
    check_all(either, *backward_inputs(rng, SHAPE), **options)


@pytest.mark.parametrize("size", [*product((3, 1), (4, 1), (9, 1), (10, 1)), (10,), ()])
def test_dbias_is_summed_to_the_shape_of_the_bias(chunked, rng, size):
    shape = Shape((3,), 4, 2, 9, 10, 4)
    options = {"bias": cases.normal(rng, size), "dlse": cases.normal(rng, shape.lse)}
    check_backward(chunked, *backward_inputs(rng, shape), **options, window=(3, 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_the_other_layout(either, rng, dtype):
    inputs = backward_inputs(rng, Shape((), 2, 1, 5, 11, 4), dtype, layout="bshd")
    check_all(either, *inputs, bias=cases.bias(rng, (5, 11), dtype), layout="bshd")


@pytest.mark.parametrize("axis", ["batch", "q_len", "kv_len", "dim"])
def test_empty_axes(chunked, rng, axis):
    shape = Shape((2,), 2, 1, 3, 4, 4, 4)._replace(
        **{axis: (0,) * (axis == "batch") or 0}
    )
    for size in (*shape.lse, shape.kv_len), (1,):
        options = {"bias": cases.normal(rng, size), "dropout": 0.5, "seed": 1}
        check_all(chunked, *backward_inputs(rng, shape), **options)


def test_terms_of_dbias_are_not_rounded():
    q = k = da.zeros((4, 4), dtype="f4", chunks=(2, 4))
    options = {"bias": np.zeros(1, np.float16), "backend": "numba"}
    saved = pk.attention(q, k, k, return_lse=True, **options)
    options |= {"dlse": np.float32([2048, 1, -2048, 0]), "return_dbias": True}
    *_, dbias = pk.attention_backward(q, q, k, k, *saved, **options)
    assert computed(dbias)[0].tolist() == [1]


def test_chunks_out_of_range_are_zeros_and_cost_no_kernel():
    x = da.from_array(normal((8, 4))[0], (2, 4))
    options = {"bias": da.ones((8, 8), chunks=2), "window": (0, 0)}
    saved = pk.attention(x, x, x, return_lse=True, **options)
    *_, dbias = pk.attention_backward(
        x, x, x, x, *saved, dlse=np.ones(8), return_dbias=True, **options
    )
    weights = pk.attention_weights(x, x, **options)
    assert (kernel_tasks(weights), kernel_tasks(dbias)) == (4, 4 + 4)
    np.testing.assert_allclose(computed((weights, dbias)), [np.eye(8)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    "seed",
    [
        2**40 + 7,
        da.from_array(np.array(2**40 + 7)),
        da.full((1, 1), 2**40 + 7, dtype="u8"),
    ],
    ids=["int", "0-d", "uint64"],
)
def test_the_dropout_pattern_ignores_the_chunks(seed):
    options = {"dropout": 0.5, "seed": seed}
    q = da.zeros((2, 3, 2, 3, 4), chunks=(1, 2, 1, (1, 2), 4))
    k = da.zeros((2, 3, 1, 19, 4), chunks=(1, 2, 1, (5, 14), 4))
    v = da.from_array(np.broadcast_to(np.eye(19), (2, 3, 1, 19, 19)))
    out = pk.attention(q, k, v, **options, backend="numba")
    expected = oracle.dropout_factors(out.shape, 0.5, 2**40 + 7) / 19
    results = computed((out, pk.attention_weights(q, k, **options)))
    np.testing.assert_allclose(results, [expected] * 2)


def test_gradients_with_two_batch_axes(either, rng):
    inputs = backward_inputs(rng, Shape((2, 9), 2, 1, 3, 9, 4))
    options = {"bias": cases.bias(rng, (2, 1, 2, 3, 9)), "seed": np.array([3], "i1")}
    check_backward(either, *inputs, **options, dropout=0.4)


def test_a_visible_nan_spoils_only_the_visible_weights():
    q, k = normal((4, 4), (6, 4))
    k[4] = np.nan
    mask = np.arange(6) != 1
    lazy = (da.from_array(x, (2, 4)) for x in (q, k))
    (weights,) = computed(pk.attention_weights(*lazy, causal=True, mask=mask))
    expected = pk.attention_weights(q, k, causal=True, mask=mask)
    np.testing.assert_allclose(weights, expected, 1e-5)
