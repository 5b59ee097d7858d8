"""What is in a graph, and what its tasks are given."""

import dask
import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import kernel_tasks, normal

TABLE = np.ones((12, 2), np.float32)
INDICES = np.tile(np.int32([0, 4, 8]), (2, 12, 1))
CALLS = {
    "rope": lambda x: pk.rope(x, TABLE, TABLE),
    "qk_norm_rope": lambda x: pk.qk_norm_rope(x, x, [1] * 4, [2] * 4, TABLE, TABLE),
    "attention": lambda x: pk.attention(x, x, x),
    "backward": lambda x: pk.attention_backward(x, x, x, x, x, x[..., 0]),
    "indexer": lambda x: pk.lightning_indexer(x, x, x[..., 0], 3),
    "sparse": lambda x: pk.sparse_attention(x, x, x, INDICES),
    "sparse backward": lambda x: pk.sparse_attention_backward(
        x, x, x, x, INDICES, x, x[..., 0]
    ),
}


def tokens(length, chunk, batch=()):
    return da.ones(
        (*batch, 1, length, 4), dtype="f4", chunks=(*[1] * len(batch), 1, chunk, 4)
    )


@pytest.mark.parametrize(
    ("name", "tasks"), list(zip(CALLS, [6, 12, *[18] * 5], strict=True))
)
def test_by_default_each_task_runs_the_native_kernel(name, tasks, kernel_calls):
    results = CALLS[name](da.ones((2, 12, 4), dtype="f4", chunks=(1, 4, 4)))
    assert not kernel_calls
    before = pk.get_num_threads()
    pk.set_num_threads(4)
    try:
        dask.compute(results, scheduler="threads")
    finally:
        pk.set_num_threads(before)
    assert len(kernel_calls) == tasks
    for call, threads in kernel_calls:
        assert threads == 1
        assert (call.q if "rope" in name else call.kv.k).shape == (1, 1, 4, 4)


def test_no_argument_is_computed_by_a_call():
    def refuse(*_, **__):
        raise AssertionError("computed")

    x, table = tokens(6, 2, (2,)), da.ones((6, 2))
    integers, floats = da.ones((2, 6), dtype=int), da.ones(4)
    ranges = {"q_offset": integers[:, 0], "key_range": (integers, integers)}
    scores = {"bias": x[..., :1], "alibi_slopes": floats[:1], "q_offset": integers}
    scores |= {"dropout": 0.5, "seed": integers[0, 0]}
    with dask.config.set(scheduler=refuse):
        out, lse = pk.attention(
            x, x, x, causal=True, mask=x[..., :1], return_lse=True, **ranges
        )
        results = [
            *pk.merge_attention([out, out], [lse, lse], sinks=floats[:1]),
            *pk.attention_backward(x, x, x, x, out, lse, dlse=lse, **ranges),
            pk.attention(x, x, x, **scores),
            pk.attention_weights(x, x, **scores),
            *pk.attention_backward(x, x, x, x, out, lse, **scores, return_dbias=True),
            *pk.qk_norm_rope(x, x, floats, floats, table, table, positions=integers),
            pk.rope(x, table, table, offset=integers[:, 0]),
            pk.sparse_attention(x, x, x, pk.lightning_indexer(x, x, lse, 2, **ranges)),
            *pk.sparse_attention_backward(
                x, x, x, x, integers.T, out, lse, bias=floats[:2], **ranges
            ),
        ]
    assert all(isinstance(result, da.Array) for result in results)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({}, 64),
        ({"causal": True}, 36),
        ({"causal": True, "q_offset": 1}, 43),
        ({"causal": True, "q_offset": -32}, 0),
        ({"window": (0, 0)}, 8),
        ({"window": (4, 0)}, 15),
        ({"window": (5, 0)}, 21),
        ({"window": (1, 1)}, 22),
        ({"key_range": (8, 13)}, 16),
        ({"key_range": pk.packed_key_range([0, 8, 32], causal=True)}, 3 + 21),
    ],
)
def test_pairs_that_are_ruled_out_are_not_in_the_graph(options, pairs):
    x = tokens(32, 4)
    assert kernel_tasks(pk.attention(x, x, x, **options)) == pairs
    _, dk, _ = pk.attention_backward(x, x, x, x, x, x[..., 0], **options)
    assert kernel_tasks(dk) == pairs
    if "window" not in options:
        assert (
            kernel_tasks(pk.lightning_indexer(x, x, x[..., 0], 2, **options)) == pairs
        )


def test_each_batch_row_is_pruned_by_its_own_offset():
    q, k = tokens(1, 1, (2, 2)), tokens(32, 4, (2, 2))
    offsets = [[0, 9], [31, -1]]
    assert kernel_tasks(pk.attention(q, k, k, causal=True, q_offset=offsets)) == 12
    assert kernel_tasks(pk.attention(q, k, k, window=(1, 0), q_offset=offsets)) == 3


def test_batch_axes_keep_their_chunks():
    x = da.ones((3, 4, 2, 6, 4), chunks=(2, 3, 1, 4, 4))
    assert pk.attention(x, x, x).chunks == x.chunks


def test_names_follow_the_arguments():
    x = tokens(8, 4)
    variants = [
        {},
        {"causal": True},
        {"scale": 0.1},
        {"sinks": [1.0]},
        {"sinks": [2.0]},
        {"mask": np.tri(8, dtype=bool)},
        {"mask": np.tri(8, dtype=bool).T},
        {"bias": np.tri(8)},
        {"dropout": 0.5, "seed": 1},
        {"dropout": 0.5, "seed": 2},
        {"backend": "portable"},
    ]
    first, second = (
        [pk.attention(x, x, x, **options).name for options in variants] for _ in "12"
    )
    assert first == second
    assert len(set(first)) == len(variants)


def test_schedulers_give_the_same_bits():
    q, k, v = (da.from_array(x, (1, 7, -1)) for x in normal(*[(2, 40, 8)] * 3))
    out, lse = pk.attention(q, k, v, causal=True, return_lse=True, backend="numba")
    results = out, *pk.attention_backward(v, q, k, v, out, lse, causal=True)
    options = {"bias": np.ones(40, "f4"), "return_dbias": True}
    results += pk.attention_backward(v, q, k, v, out, lse, **options)[3:]
    threaded = dask.compute(*results, scheduler="threads", num_workers=4)
    np.testing.assert_equal(threaded, dask.compute(*results))
