"""Attention and its gradients, which take the same options."""

import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES, computed, normal
from tests.support import oracle
from tests.support.checks import (
    assert_attended,
    assert_gradients,
    check_attention,
    check_backward,
)

Q, K, V = (2, 6, 13, 8), (2, 2, 21, 8), (2, 2, 21, 5)
RNG = np.random.default_rng(1)
BIAS = np.where(RNG.random((2, 1, 13, 21)) < 0.3, -np.inf, RNG.random((2, 1, 13, 21)))
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "top left": {"causal": True, "q_offset": 0},
    "negative offset": {"causal": True, "q_offset": -6},
    "nothing visible": {"causal": True, "q_offset": -99},
    "window": {"window": (3, 2)},
    "ragged": {"causal": True, "window": (5, None), "q_offset": np.array([-2, 7])},
    "scalar range": {"key_range": (4, 15)},
    "padding": {"causal": True, "key_range": (np.array([[0], [17]], np.uint8), None)},
    "ranges": {"key_range": tuple(RNG.integers(-3, 26, (2, 2, 13)))},
    "boolean mask": {"mask": RNG.random((2, 6, 13, 21)) < 0.4},
    "key mask": {"mask": RNG.random(21) < 0.5},
    "query mask": {"mask": RNG.random((13, 1)) < 0.5},
    "bias": {"mask": BIAS, "scale": 0.7, "softcap": 1.5, "causal": True},
}


def check_both(target, q, k, v, **options):
    out, lse = check_attention(target, q, k, v, **options)
    dout, dlse = normal(out.shape, lse.shape, dtype=q.dtype, seed=9)
    check_backward(target, dout, q, k, v, dlse=dlse, **options)
    return out, lse


def check_in_one_graph(arrays, chunks, **options):
    """Feed the lazy forward results to the backward pass. Return the lazy ``out``."""
    q, k, v = map(da.from_array, arrays, chunks)
    results = pk.attention(q, k, v, return_lse=True, backend="numba", **options)
    gradients = pk.attention_backward(q, q, k, v, *results, backend="numba", **options)
    assert_attended(None, q, computed(results), oracle.attention(*arrays, **options))
    assert_gradients(None, computed(gradients), arrays[0], *arrays, **options)
    return results[0]


@pytest.mark.parametrize("name", OPTIONS)
def test_options(either, name):
    check_both(either, *normal(Q, K, V), **OPTIONS[name])


def test_sinks_count_once_even_where_no_key_is_visible(either):
    sinks = np.linspace(-1, 4, 6)
    _, lse = check_both(either, *normal(Q, K, V), sinks=sinks, causal=True, q_offset=-7)
    np.testing.assert_array_equal(lse[0, :, 0], sinks)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(chunked, dtype):
    check_both(chunked, *normal(Q, K, V, dtype=dtype), causal=True)


def test_a_half_precision_cache(chunked):
    check_both(chunked, *normal(Q), *normal(K, V, dtype=np.float16, seed=1))


def test_partial_results_are_not_rounded():
    # Each chunk's mean is off the float16 grid, and the two nearly cancel.
    q, k = da.zeros((1, 4), dtype=np.float16), da.zeros((4, 4), dtype=np.float16)
    v = da.from_array(np.array([[2048], [1], [-2048], [0]], np.float16), chunks=2)
    assert pk.attention(q, k, v, backend="numba").compute() == 0.25


def test_partial_gradients_are_not_rounded():
    q, k = da.zeros((4, 4), dtype=np.float16), da.zeros((1, 4), dtype=np.float16)
    v = da.ones((1, 1), dtype=np.float16)
    dout = da.from_array(np.array([[2048], [1], [-2048], [0]], np.float16), chunks=2)
    out, lse = pk.attention(q, k, v, return_lse=True, backend="numba")
    _, _, dv = pk.attention_backward(dout, q, k, v, out, lse, backend="numba")
    assert dv.compute() == 1


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("batch", [None, (), (3,), (2, 3)])
def test_layouts_and_batch_axes(chunked, layout, batch):
    def shape(heads, length):
        axes = (heads, length) if layout == "bhsd" else (length, heads)
        return (length, 4) if batch is None else (*batch, *axes, 4)

    arrays = normal(shape(4, 7), shape(2, 9), shape(2, 9))
    offsets = (
        np.arange(batch[-1]).reshape((1,) * len(batch[1:]) + (-1,)) if batch else 1
    )
    check_both(chunked, *arrays, layout=layout, causal=True, q_offset=offsets)


@pytest.mark.parametrize("q_heads", [(12,), (1, 11), (5, 2, 5), (4, 8), (1,) * 12])
@pytest.mark.parametrize("kv_heads", [(1,), (3,), (2, 1), (1, 5, 6)])
def test_heads_cut_inside_groups(q_heads, kv_heads):
    arrays = normal((sum(q_heads), 3, 4), *[(sum(kv_heads), 5, 4)] * 2)
    chunks = [(heads, -1, -1) for heads in (q_heads, kv_heads, kv_heads)]
    assert max(check_in_one_graph(arrays, chunks).chunks[0]) <= max(q_heads)


@pytest.mark.parametrize("axis", ["batch", "q_heads", "heads", "q_len", "kv_len", "dv"])
def test_empty_axes(chunked, axis):
    size = {"batch": 2, "q_heads": 4, "heads": 2, "q_len": 5, "kv_len": 6, "dv": 3}
    size |= {axis: 0} | ({"q_heads": 0} if axis == "heads" else {})
    batch, q_heads, heads, q_len, kv_len, dv = size.values()
    keys = batch, heads, kv_len
    arrays = normal((batch, q_heads, q_len, 4), (*keys, 4), (*keys, dv))
    check_both(chunked, *arrays, causal=True)


def test_nan_in_padding_changes_nothing(either):
    dout, q, k, v = normal((*Q[:-1], 5), Q, K, V)
    clean = q, k.copy(), v.copy()
    k[1, :, :17] = v[1, :, :17] = np.nan
    options = OPTIONS["padding"]
    results = either.run(pk.attention, q, k, v, return_lse=True, **options)
    assert_attended(None, q, results, oracle.attention(*clean, **options))
    gradients = either.run(pk.attention_backward, dout, q, k, v, *results, **options)
    assert_gradients(None, gradients, dout, *clean, **options)


def test_a_visible_nan_survives_the_merge():
    q, k, v = normal((6, 4), (6, 4), (6, 4))
    k[3] = np.nan
    q, k, v = (da.from_array(x, chunks=(2, -1)) for x in (q, k, v))
    out = pk.attention(q, k, v, causal=True, backend="numba").compute()
    assert np.isnan(out).all(axis=1).tolist() == [False] * 3 + [True] * 3


def test_few_queries_against_many_chunks_of_keys():
    arrays = normal((2, 5, 4), (1, 200, 4), (1, 200, 4))
    chunks = (1, 2, 4), (1, 11, 4), (1, 11, 4)
    check_in_one_graph(arrays, chunks, window=(120, 0), q_offset=163)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (2, 1)}])
def test_self_attention_in_many_chunks(options):
    check_in_one_graph(normal(*[(2, 32, 4)] * 3), [(1, 4, 4)] * 3, **options)
