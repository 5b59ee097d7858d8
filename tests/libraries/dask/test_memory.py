"""How many chunks of K and V are in memory at once."""

import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import portakern as pk


class Cache:
    """Lazy keys and values in chunks of 8, which count their living chunks."""

    def __init__(self, heads, length):
        self._chunks, self._alive = [], []
        chunks = (1,) * heads, (8,) * (length // 8), (4,)
        meta = np.empty((0, 0, 0), np.float32)
        self.arrays = [
            da.map_blocks(lambda: self._load(), chunks=chunks, meta=meta, name=name)
            for name in "kv"
        ]

    def _load(self):
        chunk = np.ones((1, 8, 4), np.float32)
        self._chunks.append(weakref.ref(chunk))
        self._alive.append(sum(ref() is not None for ref in self._chunks))
        return chunk

    def peak(self, results, loads=1):
        dask.compute(results)
        assert len(self._chunks) == loads * sum(x.npartitions for x in self.arrays)
        return max(self._alive)


STREAMED = {
    "attention": pk.attention,
    "lazy mask": lambda q, k, v: pk.attention(
        q, k, v, mask=da.ones((q.shape[1], k.shape[1]), dtype=bool, chunks=(2, 8))
    ),
    "backward": lambda q, k, v: sum(
        x.sum() for x in pk.attention_backward(q * 2, q, k, v, q * 3, q[..., 0])
    ),
    "indexer": lambda q, k, v: pk.lightning_indexer(
        q, da.concatenate([k, v], 1), q[..., 0], 2
    ),
    "sparse": lambda q, k, v: pk.sparse_attention(q, k, v, q.astype(int)),
    "sparse backward": lambda q, k, v: sum(
        x.sum()
        for x in pk.sparse_attention_backward(
            q * 2, q, k, v, q.astype(int), q * 3, q[..., 0]
        )
    ),
}


@pytest.mark.parametrize("queries", [2, 10])
@pytest.mark.parametrize("name", STREAMED)
def test_long_keys_pass_a_chunk_at_a_time(name, queries):
    cache = Cache(1, 160)
    q = da.ones((1, queries, 4), dtype="f4", chunks=(1, 2, 4))
    assert cache.peak(STREAMED[name](q, *cache.arrays)) <= 4


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 0)}])
def test_self_attention_keeps_the_keys_of_one_head(options):
    cache = Cache(4, 48)
    q = da.ones((4, 48, 4), dtype="f4", chunks=(1, 8, 4))
    assert cache.peak(pk.attention(q, *cache.arrays, **options).sum()) <= 2 * 6


@pytest.mark.parametrize("options", [{}, {"causal": True}])
def test_both_passes_in_one_graph_keep_the_keys_of_one_head(options):
    cache = Cache(4, 24)
    q = da.ones((4, 24, 4), dtype="f4", chunks=(1, 8, 4))
    saved = pk.attention(q, *cache.arrays, return_lse=True, **options)
    gradients = pk.attention_backward(q * 2, q, *cache.arrays, *saved, **options)
    assert cache.peak(gradients) <= 2 * 3


@pytest.mark.parametrize("name", STREAMED)
def test_no_kernel_reads_more_than_one_chunk_of_k_and_one_of_v(name):
    q, k, v = da.ones((1, 24, 4), dtype="f4", chunks=(1, 8, 4)), *Cache(1, 24).arrays
    graph = dict(STREAMED[name](q, k, v).dask)

    kernels = {key for key in graph if "_kernel-" in key[0] or "_odds-" in key[0]}

    def sources(key):
        """Follow a task back, through views and aliases, to the chunks of k and v."""
        if key[0] in (k.name, v.name):
            return {key}
        inputs = getattr(graph[key], "dependencies", [graph[key]])
        return set().union(*(sources(x) for x in inputs if x not in kernels))

    read = [[x[0] for x in sources(key)] for key in kernels]
    assert sum(map(len, read)) >= k.npartitions + v.npartitions
    assert all(len(names) == len(set(names)) for names in read)


def test_a_window_keeps_the_keys_inside_it():
    cache = Cache(1, 320)
    q = da.ones((1, 320, 4), dtype="f4", chunks=(1, 8, 4))
    assert cache.peak(pk.attention(q, *cache.arrays, window=(24, 24))) <= 2 * 7


def test_keys_do_not_wait_for_the_softmaxs_sums():
    cache, q = Cache(1, 160), da.ones((1, 4, 4), dtype="f4", chunks=(1, 2, 4))
    weights = [pk.attention_weights(q[:, :2], k).sum() for k in cache.arrays]
    assert cache.peak(weights, loads=1) <= 4

    cache = Cache(1, 160)  # Each of two chunks of queries loads k once more.
    options = {"bias": np.float32([-1e9]), "backend": "numba"}
    lse = q[..., 0] * -1e9
    gradients = pk.attention_backward(q * 2, q, *cache.arrays, q * 3, lse, **options)
    assert cache.peak([x.sum() for x in gradients], loads=2) <= 4


def most_pair_chunks(results):
    """Count the chunks of 8 queries by 8 keys that wait between tasks at once."""
    counts = []

    def count(key, result, graph, state, worker):
        values = (x[-1] if type(x) is tuple else x for x in state["cache"].values())
        counts.append(sum(getattr(x, "shape", ())[-2:] == (8, 8) for x in values))

    with Callback(posttask=count):
        dask.compute([x.sum() for x in results])
    return max(counts)


@pytest.mark.parametrize(
    ("batch", "length", "most"),
    [
        (32, 16, 4 * 7 + 2),  # the 4 chunks of the bias, and 1 + log2(32) sums of each
        (1, 64, 8),  # one row of the 64 chunks
    ],
)
def test_few_terms_of_dbias_wait(batch, length, most):
    x = da.ones((batch, 1, length, 4), dtype="f4", chunks=(1, 1, 8, 4))
    bias = da.ones((length, length), dtype="f4", chunks=8)
    inputs = x * 2, x, x * 3, x * 4, x * 5, x[..., 0] * 9
    gradients = pk.attention_backward(*inputs, bias=bias, return_dbias=True)
    assert 0 < most_pair_chunks(gradients) <= most
