import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import (
    DTYPES,
    assert_close,
    computed,
    kernel_tasks,
    normal,
)
from tests.ops.test_patterns import check_both, pattern
from tests.support import cases, oracle
from tests.support.checks import assert_gradients, check_backward, check_sparse

Q, K, V = (2, 6, 9, 8), (2, 2, 21, 8), (2, 2, 21, 5)
SHAPE = cases.Shape((2,), 4, 2, 19, 29, 8, 5)


def random_indices(*shape, dtype=np.int32):
    """Draw indices with repeats, unused slots, and one query that uses none."""
    indices = np.random.default_rng(0).integers(-4, 21, shape).astype(dtype)
    indices[..., 0, :] = -1
    return indices


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("options", [{}, {"scale": 0.9, "sinks": np.arange(6.0)}])
def test_options(either, options, heads):
    indices = random_indices(2, heads, 9, 12, dtype=np.int8 if heads == 1 else np.int64)
    check_sparse(either, *normal(Q, K, V), indices, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_layout_and_batch_axes(chunked, dtype):
    arrays = normal((2, 2, 5, 4, 8), (2, 2, 21, 2, 8), (2, 2, 21, 2, 3), dtype=dtype)
    indices = random_indices(2, 2, 2, 5, 6)
    check_sparse(chunked, *arrays, indices, layout="bshd")


@pytest.mark.parametrize(("kv_len", "slots"), [(0, 2), (5, 0)])
def test_empty_axes(either, kv_len, slots):
    arrays = normal((2, 3, 4), (2, 3, 4), (1, kv_len, 4), (1, kv_len, 4))
    check_both(either, *arrays, np.full((1, 3, slots), -1))
    check_both(either, *arrays, np.full((2, slots), -1), block_size=(2, 2))


def test_an_index_past_the_keys():
    q, k = da.ones((1, 3, 4), dtype="f4"), da.ones((1, 6, 4), dtype="f4", chunks=2)
    indices = np.array([[[5, 0], [6, 0], [-(2**63), 2**63 - 1]]])
    with pytest.raises(ValueError, match="indices must be below kv_len"):
        pk.sparse_attention(q, k, k, indices)
    out = pk.sparse_attention(q, k, k, da.from_array(indices), backend="numba")
    np.testing.assert_array_equal(out.compute()[0, :, 0], [1, np.nan, np.nan])


def test_the_indexer_feeds_it_lazily():
    arrays = normal(Q, K, V)
    q, k, v = (da.from_array(x, chunks=(1, -1, 5, -1)) for x in arrays)
    weights = np.ones(Q[:-1])
    indices = pk.lightning_indexer(q, k, weights, 21, causal=True, backend="numba")
    out = pk.sparse_attention(q, k, v, indices, backend="numba")
    assert_close(computed(out), oracle.attention(*arrays, causal=True)[:1])


@pytest.mark.parametrize("block_size", [(1, 1), (4, 3), (1, 8), (5, 1), (2**50, 2**50)])
@pytest.mark.parametrize("name", ["causal", "query-offsets"])
def test_blocks_and_ranges(either, rng, block_size, name):
    options = cases.range_options(rng, SHAPE)[name] | {"block_size": block_size}
    check_both(either, *pattern(rng, SHAPE, block_size), **options)


@pytest.mark.parametrize("sizes", [(2, 4, 19, 7), (4, 1, 7), (19, 1)], ids=str)
def test_shared_lists_and_a_bias_for_each_slot(either, rng, sizes):
    *inputs, indices = pattern(rng, SHAPE, slots=7)
    dlse, sinks = normal(SHAPE.lse, 4)
    options = {"bias": cases.bias(rng, sizes), "dlse": dlse, "sinks": sinks}
    check_backward(either, *inputs, indices[0, 0], **options)


@pytest.mark.parametrize("block_size", [(1, 1), (4, 3)])
def test_scores_too_large_for_lse(either, rng, block_size):
    dout, q, k, v, indices = pattern(rng, SHAPE, block_size)
    q[...], k[..., 0], q[..., 0] = 0, 2048, 4096
    check_backward(either, dout, q, k, v, indices, block_size=block_size, scale=1.0)


def test_a_band_of_a_grid_meets_only_the_bands_beside_it():
    indices = pk.neighborhood_indices((12, 5), 3, periodic=(False, True))
    arrays = normal(*[(2, 60, 8)] * 4)
    dout, q, k, v = (da.from_array(x, (1, 10, -1)) for x in arrays)
    saved = pk.sparse_attention(q, k, v, indices, return_lse=True, backend="numba")
    assert (saved[0].chunks, kernel_tasks(saved[0])) == (q.chunks, 2 * (3 * 6 - 2))
    inputs = dout, q, k, v, indices, *saved
    gradients = pk.sparse_attention_backward(*inputs, backend="numba")
    assert kernel_tasks(gradients[0]) == 2 * kernel_tasks(saved[0])
    assert_gradients(None, computed(gradients), *arrays, indices)
    for given, pairs in (indices, 2 * 6 - 1), (da.from_array(indices), 21):
        out = pk.sparse_attention(q, k, v, given, causal=True)
        assert kernel_tasks(out) == 2 * pairs


def test_cuts_move_back_to_the_start_of_their_block():
    x = da.ones((1, 22, 4), dtype="f4", chunks=(1, (3, 6, 13), 4))
    indices = da.zeros((6, 1), dtype=int, chunks=((5, 1), 1))
    inputs = x, x, x, x, indices, x, x[..., 0]
    dq, dk, _ = pk.sparse_attention_backward(*inputs, block_size=(4, 2))
    assert (dq.chunks[1], dk.chunks[1]) == ((8, 12, 2), (2, 6, 14))


def test_a_block_past_the_keys_gives_nan_even_out_of_range():
    x = da.ones((1, 5, 4), dtype="f4", chunks=(1, 2, 4))
    indices = da.from_array(np.array([[2], [3], [2]]))
    options = {"block_size": (2, 2), "key_range": (0, 0), "backend": "numba"}
    saved = pk.sparse_attention(x, x, x, indices, return_lse=True, **options)
    dq, *_ = pk.sparse_attention_backward(x, x, x, x, indices, *saved, **options)
    for result in computed((saved[0], dq)):
        np.testing.assert_array_equal(result[0, :, 0], [0, 0, np.nan, np.nan, 0])
