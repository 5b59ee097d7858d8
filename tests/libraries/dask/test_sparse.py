import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES, assert_close, computed, normal
from tests.support import oracle
from tests.support.checks import check_sparse

Q, K, V = (2, 6, 9, 8), (2, 2, 21, 8), (2, 2, 21, 5)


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
def test_empty_axes(chunked, kv_len, slots):
    arrays = normal((2, 3, 4), (1, kv_len, 4), (1, kv_len, 4))
    check_sparse(chunked, *arrays, np.full((1, 3, slots), -1))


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
