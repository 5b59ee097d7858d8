import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES, assert_close, computed, normal
from tests.support import oracle
from tests.support.checks import check_qk_norm_rope, check_rope

X, K = (2, 4, 11, 8), (2, 2, 11, 8)
TABLES = normal((30, 4), (30, 4), seed=1)
POSITIONS = np.random.default_rng(2).integers(30, size=(2, 11))
OPTIONS = {
    "plain": (TABLES, {}),
    "offset": (TABLES, {"offset": 19}),
    "offsets": (TABLES, {"offset": np.array([19, 3], np.uint64)}),
    "positions": (TABLES, {"positions": POSITIONS}),
    "shared positions": (TABLES, {"positions": POSITIONS[0].astype(np.int8)}),
    "a row for each token": (normal((2, 11, 4), (2, 11, 4)), {}),
    "shared rows": (normal((1, 11, 4), (1, 11, 4)), {"interleaved": True}),
    "part of each head": (normal((11, 2), (11, 2)), {"rotary_dim": 4}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(either, name):
    tables, options = OPTIONS[name]
    check_rope(either, *normal(X), *tables, inverse=either.lazy_options, **options)
    check_qk_norm_rope(either, *normal(X, K, 8, 8), *tables, eps=0.1, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(chunked, dtype):
    check_qk_norm_rope(chunked, *normal(X, K, 8, 16, dtype=dtype), *TABLES)


@pytest.mark.parametrize("shape", [(11, 8), (11, 3, 8), (2, 3, 11, 2, 8), (2, 0, 3, 8)])
def test_layout_and_ranks(chunked, shape):
    check_rope(chunked, *normal(shape), *TABLES, offset=2, layout="bshd")


def test_a_norm_across_heads_sees_every_chunk_of_heads():
    q, k = normal(X, K)
    rest = *normal(32, 8), *TABLES
    lazy = (da.from_array(x, chunks=(1, 1, 4, -1)) for x in (q, k))
    results = pk.qk_norm_rope(*lazy, *rest, backend="numba")
    assert [result.chunks[1] for result in results] == [(4,), (1, 1)]
    assert_close(computed(results), oracle.qk_norm_rope(q, k, *rest))


def test_q_and_k_keep_their_own_chunks():
    q, k = da.ones(X, chunks=(1, 3, 5, -1)), da.ones(K, chunks=(2, 1, 7, -1))
    results = pk.qk_norm_rope(q, k, *normal(8, 8), *TABLES)
    assert [result.chunks for result in results] == [q.chunks, k.chunks]


def test_a_position_outside_the_table():
    x, positions = da.ones((4, 8), dtype="f4", chunks=(2, 8)), np.array([0, 30, -1, 29])
    with pytest.raises(ValueError, match="positions must keep every token"):
        pk.rope(x, *TABLES, positions=positions)
    out = pk.rope(x, *TABLES, positions=da.from_array(positions), backend="numba")
    assert np.isnan(out.compute()).all(axis=1).tolist() == [False, True, True, False]
