"""Every operation on two worker processes."""

import os

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

import portakern as pk
from tests.libraries.dask.chunking import assert_close, normal
from tests.support import oracle
from tests.support.checks import assert_attended, assert_gradients

ARRAYS = normal((2, 4, 24, 8), (2, 2, 40, 8), (2, 2, 40, 8))


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # The scheduler's HTTP routes would otherwise listen on every interface.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def in_chunks(arrays):
    chunks = (1, 3, (5, 19), -1), (-1, 1, (17, 3, 20), -1), (1, -1, 20, -1)
    return tuple(map(da.from_array, arrays, chunks))


def test_rope(client):
    q, k, v = in_chunks(ARRAYS)
    weights, tables = normal(8, 16), normal((40, 4), (40, 4), seed=1)
    rotated = pk.rope(q, *tables, offset=16, backend="numba")
    normalised = pk.qk_norm_rope(k, v, *weights, *tables, backend="numba")
    expected = oracle.qk_norm_rope(*ARRAYS[1:], *weights, *tables)
    expected += (oracle.rope(ARRAYS[0], *tables, offset=16),)
    assert_close(client.compute([*normalised, rotated], sync=True), expected)


def test_attention_and_its_gradients_run_on_both_workers(client):
    assert len({os.getpid(), *client.run(os.getpid).values()}) == 3
    q, k, v = in_chunks(ARRAYS)
    sinks, band = [0.0, 1.0, 2.0, 3.0], {"window": (20, 0), "q_offset": [16, 3]}
    saved = pk.attention(q, k, v, sinks=sinks, return_lse=True, backend="numba", **band)
    gradients = pk.attention_backward(q, q, k, v, *saved, backend="numba", **band)
    with get_task_stream(client) as stream:
        results = client.compute([*saved, *gradients], sync=True)

    expected = oracle.attention(*ARRAYS, sinks=sinks, **band)
    assert_attended(None, q, results[:2], expected)
    assert_gradients(None, results[2:], ARRAYS[0], *ARRAYS, sinks=sinks, **band)
    kernels = [task for task in stream.data if "kernel" in str(task["key"])]
    assert len({task["worker"] for task in kernels}) == 2


def test_the_indexer_and_sparse_attention_on_persisted_bfloat16(client):
    # Whole numbers make the scores exact, and so the selection.
    arrays = [x.round().astype(ml_dtypes.bfloat16) for x in ARRAYS]
    q, k, v = client.persist(in_chunks(arrays))
    weights = np.ones(q.shape[:-1])
    indices = pk.lightning_indexer(q, k, weights, 6, causal=True, backend="numba")
    saved = pk.sparse_attention(q, k, v, indices, return_lse=True, backend="numba")
    indices, *results = client.compute([indices, *saved], sync=True)

    expected, _ = oracle.lightning_indexer(*arrays[:2], weights, 6, causal=True)
    np.testing.assert_array_equal(indices, expected)
    assert_attended(None, q, results, oracle.sparse_attention(*arrays, indices))


def test_filled_rows_with_dropout_on_persisted_chunks(client):
    """A task that makes a chunk again starts from what the cluster holds."""
    arrays = ARRAYS[0] * 0, *ARRAYS[1:]
    (bias,) = normal((24, 40), seed=2)
    bias[::5] = -1e9
    *inputs, half = client.persist([*in_chunks(arrays), da.from_array(bias / 2, 20)])
    options, dout = {"dropout": 0.25, "seed": 5}, in_chunks(ARRAYS)[0]
    lazy = options | {"bias": half * 2, "backend": "numba"}
    saved = pk.attention(*inputs, return_lse=True, **lazy)
    gradients = pk.attention_backward(dout, *inputs, *saved, return_dbias=True, **lazy)
    results = client.compute(list(gradients), sync=True)
    options |= {"bias": bias, "return_dbias": True}
    assert_gradients(None, results, ARRAYS[0], *arrays, **options)
