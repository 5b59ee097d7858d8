import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES
from tests.support.checks import check_indexer

RNG = np.random.default_rng(1)
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "q_offset": -5},
    {"causal": True, "q_offset": np.array([-20, 9])},
    {"key_range": (3, 20)},
    {"key_range": tuple(RNG.integers(-3, 33, (2, 2, 9)))},
]


def check_exactly(target, shapes, top_k, dtype=np.float32, **options):
    """Small integers make the scores exact and the ties many."""
    rng = np.random.default_rng(0)
    q, k, weights = (
        rng.integers(-2, 3, shape).astype(dtype) for shape in (*shapes, shapes[0][:-1])
    )
    check_indexer(target, q, k, weights, top_k, **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_options(either, options):
    check_exactly(either, [(2, 6, 9, 4), (2, 2, 30, 4)], 7, **options)


@pytest.mark.parametrize("top_k", [0, 1, 30, 41])
def test_any_top_k(chunked, top_k):
    check_exactly(chunked, [(9, 4, 4), (30, 1, 4)], top_k, causal=True, layout="bshd")


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_batch_axes(chunked, dtype):
    check_exactly(chunked, [(2, 2, 4, 5, 4), (2, 2, 2, 12, 4)], 3, dtype)


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 4), (1, 0, 4)], [(2, 0, 4), (1, 5, 4)], [(0, 3, 4), (2, 5, 4)]]
)
def test_empty_axes(chunked, shapes):
    check_exactly(chunked, shapes, 2)


@pytest.mark.parametrize("keys_per_chunk", [1, 2, 5])
def test_the_order_of_special_scores_across_chunks(keys_per_chunk):
    keys = np.array([np.nan, np.inf, 0, 1, np.nan, -1, 1, 0, 5], np.float32)
    k = da.from_array(keys[None, :, None], chunks=(1, keys_per_chunk, 1))
    q = da.ones((1, 1, 1), dtype=np.float32)
    options = {"key_range": (0, 8), "backend": "numba"}
    indices = pk.lightning_indexer(q, k, [[-1.0]], 10, **options).compute()
    assert indices.tolist() == [[[2, 5, 7, 3, 6, 1, 0, 4, -1, -1]]]
