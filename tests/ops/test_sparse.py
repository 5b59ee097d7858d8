import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape, key_lists, normal, qkv
from tests.support.checks import assert_attended, check_sparse
from tests.support.targets import DTYPES


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype(target, rng, dtype, layout):
    inputs = *qkv(rng, SMALL, dtype, layout=layout), key_lists(rng)
    out, _ = check_sparse(target, *inputs, layout=layout)
    assert_same(target.run(pk.sparse_attention, *inputs, layout=layout), out)
    check_sparse(target, *inputs, scale=0.3, sinks=normal(rng, 4), layout=layout)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [("float32", "bfloat16"), ("float64", "float32"), ("float16", "float32")],
)
def test_cache_of_another_dtype(target, rng, dtype, kv_dtype):
    check_sparse(target, *qkv(rng, SMALL, dtype, kv_dtype), key_lists(rng))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int64", "uint64"])
def test_indices_of_any_integer_dtype(target, rng, dtype):
    indices = key_lists(rng)
    indices = np.abs(indices) if dtype.startswith("u") else indices
    check_sparse(target, *qkv(rng), indices.astype(dtype))


@pytest.mark.parametrize(
    ("shape", "slots"),
    [
        (Shape((1,), 1, 1, 1, 1), 1),
        (Shape((1,), 3, 3, 5, 70, 7), 33),
        (Shape((1,), 16, 1, 3, 900, 128), 257),
        (Shape((1,), 33, 1, 2, 90, 72), 64),
        (Shape((1,), 128, 1, 2, 90), 40),
        (Shape((1,), 4, 1, 1, 5000), 2100),
        (Shape((1,), 6, 2, 140, 19, 20, 77), 5),
        (Shape((), 6, 2, 9, 11), 30),
        (Shape((2, 1, 3), 2, 1, 9, 11), 4),
    ],
    ids=str,
)
def test_shape(target, rng, shape, slots):
    check_sparse(target, *qkv(rng, shape), key_lists(rng, shape, slots))


@pytest.mark.frameworks
def test_one_list_for_all_key_heads(target, rng):
    indices = key_lists(rng, heads=1)
    check_sparse(target, *qkv(rng), indices)
    check_sparse(target, *qkv(rng), indices.tolist())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deepseeks_latent_shape(target, rng, dtype):
    shape = Shape((1,), 16, 1, 3, 300, 576)
    q, k, _ = qkv(rng, shape, dtype)
    check_sparse(target, q, k, k[..., :512], key_lists(rng, shape, 130))


@pytest.mark.parametrize("sinks", [None, [0.5, -1, 2, 0]])
def test_unused_slots_anywhere(target, rng, sinks):
    indices = key_lists(rng, slots=200).astype(np.int64)
    indices[:, :, 0] = -1
    indices[:, :, 1, :-1] = -(2**63)
    indices[:, :, 2, 1:] = -(2**32) + 3
    check_sparse(target, *qkv(rng), indices, sinks=sinks)


def test_a_repeated_index_counts_each_time(target):
    q, k = np.zeros((1, 1, 32), np.float32), np.zeros((1, 2, 32), np.float32)
    v = k + np.float32([[4], [8]])
    out, lse = check_sparse(target, q, k, v, np.array([[[0, 1, 0, 0]]]))
    np.testing.assert_allclose([out[0, 0, 0], np.exp(lse[0, 0])], [5, 4], 1e-5)


def test_what_is_not_listed_may_hold_nan(target, rng):
    q, k, v = qkv(rng)
    indices = key_lists(rng)
    indices[(indices == 0) | (indices > 40)] = -1
    indices[:, :, 3] = -1
    expected = check_sparse(target, q, k, v, indices)
    q[:, :, 3] = k[:, :, 0] = v[:, :, 0] = k[:, :, 41:] = v[:, :, 41:] = np.nan
    results = target.run(pk.sparse_attention, q, k, v, indices, return_lse=True)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


def test_the_cost_follows_the_indices_and_offsets_are_64_bit(target, rng):
    """No pass over these keys could finish, and no copy of them would fit."""
    q, k, v = qkv(rng, Shape((), 2, 1, 3, 1))
    huge = (np.broadcast_to(x, (1, 2**40, 32)) for x in (k, v))
    if target.backend == "cupy":
        pytest.skip("putting an array on the device visits every element")
    indices = rng.integers(0, 2**40, (1, 3, 5))
    results = target.run(pk.sparse_attention, q, *huge, indices, return_lse=True)
    assert_attended(target, q, results, oracle.sparse_attention(q, k, v, indices * 0))


@pytest.mark.frameworks
@pytest.mark.parametrize("bad", [SMALL.kv_len, 2**31 - 1])
def test_an_index_past_the_keys(target, rng, bad):
    """It is refused, or where reading it would stall a device, gives NaN."""
    inputs, indices = qkv(rng), key_lists(rng)
    expected, _ = check_sparse(target, *inputs, indices)
    indices[1, 0, 5, 7] = bad
    if target.in_host_memory:
        with pytest.raises(ValueError, match="indices must be below kv_len"):
            target.run(pk.sparse_attention, *inputs, indices)
        return
    expected = expected.copy()
    expected[1, :2, 5] = np.nan
    assert_same(target.run(pk.sparse_attention, *inputs, indices), expected)


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("name", ["plain", "causal", "query-ranges"])
def test_an_indexer_that_keeps_every_key_gives_dense_attention(
    target, rng, name, layout
):
    q, k, v = qkv(rng, layout=layout)
    options = cases.range_options(rng, SMALL)[name] | {"layout": layout}
    weights = normal(rng, q.shape[:-1])
    indices = target.run(pk.lightning_indexer, q, k, weights, 60, **options)
    results = check_sparse(target, q, k, v, indices, layout=layout)
    assert_attended(target, q, results, oracle.attention(q, k, v, **options))
