import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_same, tolerance
from tests.support.cases import SMALL, Shape, indexer_inputs, normal
from tests.support.checks import check_indexer
from tests.support.targets import DTYPES


@pytest.mark.parametrize("shape", [SMALL, Shape(q_len=1, kv_len=301)], ids=str)
@pytest.mark.parametrize("name", cases.RANGE_OPTIONS)
def test_option(target, rng, name, shape):
    options = cases.range_options(rng, shape)[name]
    check_indexer(target, *indexer_inputs(rng, shape), 12, **options)


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype(target, rng, dtype, layout):
    inputs = indexer_inputs(rng, Shape(kv_len=150), dtype, layout=layout)
    check_indexer(target, *inputs, 20, causal=True, layout=layout)


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float16", "float64"), ("bfloat16", "float32", "float16")],
    ids="-".join,
)
def test_every_array_may_have_its_own_dtype(target, rng, dtypes):
    inputs = zip(indexer_inputs(rng), dtypes, strict=True)
    check_indexer(target, *(x.astype(dtype) for x, dtype in inputs), 9)


@pytest.mark.parametrize("top_k", [0, 1, 2, 7, 8, 9, 64, 299, 300, 301, 1000])
def test_top_k(target, rng, top_k):
    check_indexer(target, *indexer_inputs(rng, Shape((), 2, 1, 5, 300)), top_k)


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1,), 1, 1, 1, 1),
        Shape((1,), 64, 1, 3, 200, 128),
        Shape((1,), 7, 1, 65, 97, 7),
        Shape((1,), 3, 3, 9, 70, 72),
        Shape((1,), 2, 1, 300, 1100),
        Shape((1,), 2, 1, 140, 19),
        Shape((2, 1, 3), 2, 1, 9, 11),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["plain", "causal", "query-ranges"])
def test_shape(target, rng, shape, name):
    options = cases.range_options(rng, shape)[name]
    check_indexer(target, *indexer_inputs(rng, shape), 33, **options)


@pytest.mark.parametrize("name", ["plain", "ragged-cache"])
def test_decoding_from_a_long_cache(target, rng, name):
    shape = Shape((2,), 8, 1, 1, 20_001 if target.slow else 70_001)
    options = cases.range_options(rng, shape)[name]
    check_indexer(target, *indexer_inputs(rng, shape), 500, **options)


@pytest.mark.frameworks
def test_the_indices_are_the_same_without_scores(target, rng):
    inputs = indexer_inputs(rng)
    indices, _ = check_indexer(target, *inputs, 12)
    assert_same(target.run(pk.lightning_indexer, *inputs, 12), indices)


def with_scores(scores):
    """Make inputs for one query whose keys get these scores."""
    scores = np.asarray(scores, np.float32)
    k = np.zeros((1, len(scores), 32), np.float32)
    k[..., 0] = scores
    q = np.zeros((2, 1, 32), np.float32)
    q[:, 0, 0] = 1, -1
    return q, k, np.array([[1], [-1]], np.float32)


@pytest.mark.parametrize("top_k", [3, 7, 10])
def test_nan_ranks_below_every_number(target, top_k):
    inputs = with_scores([np.nan, -np.inf, 1, -np.nan, np.inf, -2, 0, np.nan, 1])
    indices, _ = check_indexer(target, *inputs, top_k, key_range=(1, None))
    assert indices.ravel().tolist() == [4, 2, 8, 6, 5, 1, 3, 7, -1, -1][:top_k]


def test_a_nan_query_still_lists_its_visible_keys(target, rng):
    q, k, weights = indexer_inputs(rng, Shape((), 2, 1, 3, 6))
    q[0, 1, 5] = np.nan
    indices, _ = check_indexer(target, q, k, weights, 6, causal=True)
    assert indices[0, 1].tolist() == [0, 1, 2, 3, 4, -1]


def test_both_zeros_tie(target):
    """A negative weight times a clipped product is -0, and times a tiny one too."""
    q, k, _ = with_scores([-1, 1e-30, -1, 1e-30, 0, -1])
    weights = np.array([[-1e-30]], np.float32)
    indices = target.run(pk.lightning_indexer, q[:1], k, weights, 4)
    assert indices.ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("order", ["rising", "falling", "equal", "last-bits", "wide"])
def test_awkward_orders(target, rng, order):
    steps = np.arange(3000)
    scores = {
        "rising": steps - 1500,
        "falling": 1500 - steps,
        "equal": np.full(3000, -2),
        "last-bits": 1 + rng.integers(0, 200, 3000) * 2.0**-23,
        "wide": rng.choice([-1, 1], 3000) * 2.0 ** rng.integers(-100, 100, 3000),
    }[order]
    check_indexer(target, *with_scores(scores), 150)


def test_hidden_keys_may_hold_nan(target, rng):
    q, k, weights = indexer_inputs(rng)
    k[:, :, :5], k[:, :, 40:] = np.nan, np.inf
    check_indexer(target, q, k, weights, 50, key_range=(5, np.array([[40], [33]])))


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_scores_are_accurate_and_the_best(target, rng, dtype):
    shape = Shape((1,), 16, 2, 9, 600)
    q, k, _ = cases.qkv(rng, shape, dtype)
    weights = normal(rng, shape.lse)
    inputs = q, k, weights, 64
    indices, scores = target.run(pk.lightning_indexer, *inputs, return_scores=True)
    exact, _ = oracle.indexer_scores(q, k, weights)
    slack = tolerance(target, dtype) * exact.std()
    picked = np.take_along_axis(exact, indices, -1)
    assert np.abs(scores - picked).max() <= slack
    falls, rises = np.diff(scores), np.diff(indices)
    assert ((falls < 0) | ((falls == 0) & (rises > 0))).all()
    np.put_along_axis(exact, indices, -np.inf, -1)
    assert (exact.max(-1) <= picked.min(-1) + 2 * slack).all()
