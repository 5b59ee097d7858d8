"""Large calls have tasks enough, and even enough, for 64 cores. No kernel runs.

Each launch is replayed on a model in which the first idle core claims the next task,
and a task costs its visible query-key pairs.
"""

import heapq
import sys

import numpy as np
import pytest

import portakern as pk
from portakern import _threads
from portakern_numba.jobs import (
    AttentionJob,
    AttentionScratch,
    BackwardScratch,
    NeighborBackwardScratch,
    NeighborScratch,
    RopeScratch,
    ScoreScratch,
)
from tests.support.spies import forget_plans

CORES = 64
BUSY = 0.75  # the least share of the cores' time that goes to work


def blank(*shape):
    return np.broadcast_to(np.zeros(shape[-1], np.float32), shape)


def ranges(band, rows, group):
    query = np.asarray(rows) // group
    start = np.maximum(query + band.band_start, band.start)
    return start, np.maximum(start, np.minimum(query + band.band_stop, band.stop))


def split_costs(start, stop, splits):
    edges = np.linspace(start.min(), stop.max(), splits + 1)[:, None]
    return np.diff(np.clip(edges, start, stop).sum(1)).tolist()


def attention_costs(job, tasks):
    job = AttentionJob._make(job)
    group, size = job.q.shape[1] // job.kv.kv_heads, job.tiling.rows
    if job.lists is not None:
        return [1] * tasks
    run, costs = group * job.q.shape[2], []
    firsts = range(0, run, size)
    for first in reversed(firsts):
        seen = ranges(job.band, range(first, min(first + size, run)), group)
        splits = split_costs(*seen, job.tiling.splits)
        costs += splits * (tasks // len(firsts) // len(splits))
    return costs


def backward_costs(job, tasks):
    group, tiling = job.q.shape[1] // job.kv.k.shape[1], job.tiling
    middles = np.arange(tiling.rows // 2, group * job.q.shape[2], tiling.rows)
    start, stop = (x[:, None] for x in ranges(job.band, middles, group))
    costs = []
    for split in range(tiling.splits):
        first = (split + job.round) % tiling.splits * tiling.keys
        tiles = np.arange(first, job.kv.k.shape[2], tiling.splits * tiling.keys)
        mine = start[split :: tiling.splits], stop[split :: tiling.splits]
        costs.append(
            (np.clip(tiles + tiling.keys, *mine) - np.clip(tiles, *mine)).sum()
        )
    return costs * (tasks // tiling.splits)


def indexer_costs(job, tasks):
    size, q_len, costs = job.workspace.shape[1], job.q.shape[2], []
    for unit in range(job.first_unit, job.first_unit + tasks // job.splits):
        first = unit % -(-q_len // size) * size
        seen = ranges(job.band, range(first, min(first + size, q_len)), 1)
        costs += split_costs(*seen, job.splits)
    return costs


COSTS = {
    AttentionScratch: attention_costs,
    BackwardScratch: backward_costs,
    ScoreScratch: indexer_costs,
    RopeScratch: lambda _, tasks: [1] * tasks,
    NeighborScratch: lambda _, tasks: [1] * tasks,
    NeighborBackwardScratch: lambda _, tasks: [1] * tasks,
}


@pytest.fixture
def busy_share(monkeypatch):
    """Leave out merging and selecting, which have a task for each head or query."""
    totals = np.zeros(2)

    def replay(_, job, scratch, tasks, work):
        if type(scratch) in COSTS:
            costs, cores = COSTS[type(scratch)](job, tasks), [0] * CORES
            assert len(costs) == tasks
            for cost in costs:
                heapq.heapreplace(cores, cores[0] + cost)
            totals[:] += sum(cores), CORES * max(cores)

    for name in ("attention", "backward", "indexer", "neighbors", "rope"):
        planner = sys.modules[f"portakern_numba.launch.{name}"]
        monkeypatch.setattr(planner, "launch", replay)
        monkeypatch.setattr(planner, "load_kernel", lambda *_: None)
    forget_plans()
    monkeypatch.setattr(_threads, "_count", CORES)
    yield lambda: totals[0] / totals[1]
    forget_plans()  # They would keep the missing kernels.


def qk(batch, q_heads, kv_heads, q_len, kv_len, dim=128):
    return blank(batch, q_heads, q_len, dim), blank(batch, kv_heads, kv_len, dim)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 32, 8, 4096, 4096),
        (1, 9, 3, 2048, 2048, 64),
        (1, 1, 1, 32768, 32768),
        (64, 12, 12, 128, 128, 64),
        (1, 8, 1, 64, 65536),
        (1, 40, 8, 128, 32768),
        (1, 32, 8, 1, 32768),
        (1, 8, 1, 1, 65536),
        (1, 28, 4, 1, 32768),
        (1, 24, 24, 1, 32768),
        (1, 40, 40, 1, 32768),
        (9, 32, 8, 1, 32768),
    ],
    ids=str,
)
def test_attention(busy_share, sizes, causal):
    q, k = qk(*sizes)
    pk.attention(q, k, k, causal=causal, backend="numba")
    assert busy_share() >= BUSY


def test_decoding_with_heads_side_by_side(busy_share):
    k = np.zeros((1, 32768, 8, 128), np.float32)
    pk.attention(blank(1, 1, 32, 128), k, k, layout="bshd", backend="numba")
    assert busy_share() >= BUSY


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (8, 32, 8, 1024, 1024),
        (1, 32, 8, 4096, 4096),
        (1, 4, 1, 32768, 32768),
        (1, 12, 12, 8192, 8192, 64),
        (1, 40, 40, 4096, 4096),
    ],
    ids=str,
)
def test_backward(busy_share, sizes, causal):
    q, k = qk(*sizes)
    pk.attention_backward(q, q, k, k, q, q[..., 0], causal=causal, backend="numba")
    assert busy_share() >= BUSY


@pytest.mark.parametrize(
    ("sizes", "shared"),
    [
        ((512, 4, 4, 256, 256, 32), (1, 4, 256, 256)),
        ((16, 8, 2, 1024, 1024, 16), (1, 1, 1, 1024)),
    ],
    ids=str,
)
def test_backward_with_a_shared_bias(busy_share, sizes, shared):
    q, k = qk(*sizes)
    options = {"bias": blank(*shared), "return_dbias": True, "backend": "numba"}
    pk.attention_backward(q, q, k, k, q, q[..., 0], **options)
    assert busy_share() >= BUSY


@pytest.mark.parametrize(
    "sizes",
    [(2, 64, 1, 1024, 8192), (1, 64, 1, 1, 131072), (1, 64, 1, 256, 131072)],
    ids=str,
)
def test_indexer(busy_share, sizes):
    q, k = qk(*sizes)
    pk.lightning_indexer(q, k, q[..., 0], 2048, causal=True, backend="numba")
    assert busy_share() >= BUSY


def test_sparse(busy_share):
    q, k = qk(1, 128, 1, 256, 65536, 576)
    indices = np.zeros((1, 1, 256, 2048), np.int32)
    pk.sparse_attention(q, k, k[..., :512], indices, backend="numba")
    assert busy_share() >= BUSY


@pytest.mark.parametrize("heads", [1, 4])
def test_a_grid(busy_share, heads):
    q, _ = qk(1, heads, heads, 256**2, 1, 32)
    indices = pk.neighborhood_indices((256, 256), 7)
    pk.sparse_attention(q, q, q, indices, backend="numba")
    pk.sparse_attention_backward(q, q, q, q, indices, q, q[..., 0], backend="numba")
    assert busy_share() >= BUSY


def test_rope(busy_share):
    table = blank(4096, 64)
    pk.rope(blank(1, 32, 4096, 128), table, table, backend="numba")
    assert busy_share() >= BUSY
