"""A softmax's sum survives being cut, even where ``lse`` cannot hold it."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import portakern as pk
from portakern._dispatch import load
from tests.backends.nki.targets import TARGET, open_model
from tests.libraries.dask.chunking import computed
from tests.support import oracle
from tests.support.cases import Shape, backward_inputs, normal
from tests.support.checks import (
    assert_attended,
    assert_gradients,
    check_attention,
    check_backward,
    check_weights,
)
from tests.support.spies import forget_plans, spy_on

SHAPE = Shape((2,), 2, 1, 9, 23, 4)
FILLED = np.full(4, -1e9, np.float32)
EYE = np.eye(4, dtype=np.float32)


def level_inputs(rng, dtype="float32"):
    """Every product is zero, and yet the gradients are not."""
    dout, q, k, v = (normal(rng, shape, dtype) for shape in SHAPE.arrays())
    q[..., 2:] = k[..., :2] = 0
    return dout, q, k, v


def assert_quarters(k, backend="numba", mask=FILLED):
    """Each of four keys, cut 3 + 1, must get a quarter of the weight."""
    q, v = da.zeros((1, 4), dtype="f4"), da.from_array(EYE)
    options = {"mask": mask, "backend": backend}
    saved = pk.attention(q, k, v, return_lse=True, **options)
    *_, dv = pk.attention_backward(q + 1, q, k, v, *saved, **options)
    for result in dask.compute(saved[0], dv, pk.attention_weights(q, k, mask=mask)):
        np.testing.assert_allclose(result, 0.25, 1e-5)


def long_chain(k):
    for _ in range(40):
        k = k + 1
    return k


class Stored:
    """Like a Zarr or HDF5 array."""

    shape, dtype, ndim = EYE.shape, EYE.dtype, 2

    def __getitem__(self, index):
        return EYE[index]


@pytest.mark.parametrize(
    "k",
    [
        da.from_array(EYE, (3, 4)),
        da.from_array(EYE, (3, 4)) + da.from_array(EYE + 1, (3, 4)),
        da.from_array(Stored(), (3, 4), meta=EYE),
        da.random.default_rng(0).random((4, 4), "f4", chunks=(3, 2)),
        da.from_delayed(dask.delayed(np.copy)(EYE), (4, 4), "f4").rechunk((3, 4)),
        long_chain(da.from_array(EYE, (3, 4))),
    ],
    ids=["data", "sum", "stored", "random", "delayed", "chain"],
)
def test_four_filled_keys_from_any_source(k):
    assert_quarters(k, mask=da.from_array(FILLED, 3) + da.from_array(FILLED / 2, 3))


def test_keys_that_pass_a_chunk_at_a_time_from_any_source():
    x = np.ones((40, 4), np.float32)
    q, k = da.zeros((1, 4), dtype="f4"), da.from_array(x, 30) + da.from_array(x * 2, 30)
    options = {"bias": np.float32([-1e9]), "backend": "numba"}
    *_, dv = pk.attention_backward(q + 1, q, k, k, q + 3, FILLED[:1], **options)
    np.testing.assert_allclose(dv.compute(), 1 / 40, 1e-5)


@pytest.mark.parametrize(
    ("name", "dtype", "fill"),
    [("mask", "float32", -1e9), ("bias", "bfloat16", 8e6), ("bias", "float64", -1e300)],
)
def test_filled_rows_among_ordinary_ones(either, rng, name, dtype, fill):
    dout, q, k, v = level_inputs(rng, dtype)
    added = normal(rng, (*SHAPE.lse, SHAPE.kv_len), dtype)
    added[0, 0, ::3] = fill
    options = {name: added, "causal": True, "dropout": 0.2, "seed": 1}
    check_attention(either, q, k, v, **options)
    check_backward(either, dout, q, k, v, **options, dlse=normal(rng, SHAPE.lse))
    check_weights(either, q, k, **options)


def test_a_sink_keeps_its_share():
    x = da.zeros((20, 4), dtype="f4", chunks=(3, 4))
    options = {"mask": np.float32([-1e9]), "sinks": [-1e9]}
    out = pk.attention(x[:1], x, x + 1, **options, backend="numba")
    np.testing.assert_allclose(out.compute(), 20 / 21, 1e-5)
    weights = pk.attention_weights(x[:1], x, **options)
    np.testing.assert_allclose(weights.compute(), 1 / 21, 1e-5)


def test_a_sink_that_outweighs_a_filled_row(chunked, rng):
    options = {"mask": np.float32([-1e9]), "sinks": np.float32([-500, -np.inf])}
    check_backward(chunked, *level_inputs(rng), **options)


def test_sparse_attention():
    k, v = da.full((1, 4, 1), 8e6, dtype="f4", chunks=3), da.from_array(EYE[None])
    out = pk.sparse_attention(k[:, :1] / 8e6, k, v, [[[0, 1, 2, 3]]], backend="numba")
    np.testing.assert_allclose(out.compute(), 0.25, 1e-5)


def test_an_ordinary_backward_call_takes_no_softmax_again(rng):
    arrays = level_inputs(rng)
    saved = (x.astype("f4") for x in oracle.attention(*arrays[1:]))
    lazy = [da.from_array(x, 8) for x in (*arrays, *saved)]
    with spy_on("numba") as calls:
        results = computed(pk.attention_backward(*lazy, backend="numba"))
    assert_gradients(None, results, *arrays)
    assert [x.name for x in calls] == ["attention_backward"] * 6


@pytest.fixture
def without_rests():
    """Make Numba decline `return_rest` and `lse_rest`."""

    def stripped(operation):
        return operation._replace(fields=operation.fields.replace("_rest", ""))

    operations = load("numba").OPERATIONS
    with mock.patch.dict(operations, {n: stripped(x) for n, x in operations.items()}):
        forget_plans()
        yield
    forget_plans()


@pytest.mark.usefixtures("without_rests")
def test_a_back_end_that_knows_no_rest(chunked, rng):
    assert_quarters(da.from_array(EYE, (3, 4)))
    bias = normal(rng, (9, 23))
    bias[::3] = -1e9
    options = {"bias": bias, "causal": True, "dlse": normal(rng, SHAPE.lse)}
    check_backward(chunked, *level_inputs(rng), **options)


def test_nki(rng):
    arrays = [x[:1] for x in level_inputs(rng)]
    dout, q, k, v = (da.from_array(x, (1, 2, 16, 4)) for x in arrays)
    with open_model() as chip:
        saved = pk.attention(q, k, v, return_lse=True, backend="nki")
        gradients = pk.attention_backward(dout, q, k, v, *saved, backend="nki")
        results = computed((*saved, *gradients))
    assert set(chip.launches) >= {"attention", "attention_backward"}
    assert_attended(TARGET, q, results[:2], oracle.attention(*arrays[1:]))
    assert_gradients(TARGET, results[2:], *arrays)


def test_one_key_that_takes_all_the_weight_of_a_single_query(rng):
    """Kernels for one query round their scores otherwise than the backward one does."""
    arrays = backward_inputs(rng, Shape((), 8, 8, 1, 12, 64))
    dout, q, k, v = (da.from_array(x, (8, 5, 64)) for x in arrays)
    options = {"scale": 1e5, "backend": "numba"}
    saved = pk.attention(q, k, v, return_lse=True, **options)
    *_, dv = pk.attention_backward(dout, q, k, v, *saved, **options)
    np.testing.assert_allclose(dv.compute().sum(1), arrays[0][:, 0], 1e-5)


def test_chunks_that_differ_each_time_they_are_made(rng):
    """Only a row whose lse is coarse may depend on a chunk that was made again."""

    def draw(chunk):
        mask = np.random.default_rng().standard_normal(chunk.shape, np.float32)
        mask[0] = -1e9
        return mask

    dout, q, k, v = rng.standard_normal((4, 2, 8, 8), np.float32)
    mask = da.zeros((8, 8), chunks=(8, 4)).map_blocks(draw, meta=q[0, :0, :0])
    inputs = [da.from_array(x, chunks=(2, -1 if x is q else 4, 8)) for x in (q, k, v)]
    saved = pk.attention(*inputs, mask=mask, return_lse=True)
    dq = pk.attention_backward(da.from_array(dout), *inputs, *saved, mask=mask)[0]
    weights = pk.attention_weights(*inputs[:2], mask=mask)
    dq, weights, mask = dask.compute(dq, weights, mask)
    expected = oracle.attention_backward(dout, q, k, v, mask=mask)[0]
    np.testing.assert_allclose(dq[:, 1:], expected[:, 1:], atol=1e-5)
    expected = oracle.attention_weights(q, k, mask=mask)
    np.testing.assert_allclose(weights[:, 1:], expected[:, 1:], atol=1e-5)
