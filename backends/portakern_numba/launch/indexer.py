"""Plan and launch the indexer: score a batch of queries, select, and repeat."""

from typing import NamedTuple

import numpy as np

from portakern._contract import IndexerCall, Results
from portakern_numba.jobs import RADIX_BITS, IndexerJob, ScoreScratch, SelectScratch
from portakern_numba.launch.planning import (
    ENOUGH_TASKS,
    Precision,
    ceil_div,
    keys_per_query,
    precision_of,
)
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_WORKSPACE_BYTES = 16 << 20
_MOST_ROWS = 512  # in a unit; each unit transposes the keys anew
_ROWS_AT_ONCE = 96  # Their products stay in the first-level cache.
_FEWEST_SPLIT_KEYS = 512
_SELECTION_WORK = 300  # for each key


class Plan(NamedTuple):
    queries: int  # in a unit
    units: int
    units_at_once: int
    splits: int


def lightning_indexer(call: IndexerCall) -> Results:
    q, k, top_k = call.q, call.k, call.top_k
    precision, keys = precision_of(q), keys_per_query(call.keys)
    group, head_dim = q.shape[1] // k.shape[1], q.shape[3]
    plan = plan_indexer(precision, q.shape, k.shape, keys)
    indices = np.empty((*k.shape[:2], q.shape[2], top_k), np.int32)
    scores = (
        np.empty(indices.shape, precision.acc_dtype) if call.return_scores else None
    )
    workspace = np.empty(
        (plan.units_at_once, plan.queries, k.shape[2]), precision.acc_dtype
    )

    rows, pitch = plan.queries * group, precision.pitch(head_dim)
    at_once = max(1, _ROWS_AT_ONCE // group)
    scoring = ScoreScratch(
        addresses=max(rows, precision.panel),
        starts=plan.queries,
        stops=plan.queries,
        queries=rows * pitch,
        weights=rows * precision.lanes,
        staging=precision.panel * pitch,
        keys=precision.panel * pitch,
        products=at_once * group * precision.panel,
    )
    selecting = SelectScratch(
        starts=1,
        stops=1,
        counts=1 << RADIX_BITS,
        ranks=keys,
        winners=min(top_k, keys) + 1,
        spare=keys,
    )
    score = load_kernel("indexer.score", precision.acc_dtype)
    select = load_kernel("selection.select", precision.acc_dtype)
    for first in range(0, plan.units, plan.units_at_once):
        inputs = q, k, call.weights, call.keys, workspace, indices, scores
        job = IndexerJob(*inputs, first, plan.splits, pitch, at_once)
        units = min(plan.units_at_once, plan.units - first)
        work = units * (rows + 16) * keys * (head_dim + 4) * precision.itemsize // 2
        launch(score, job, scoring, units * plan.splits, work)
        queries = units * plan.queries
        launch(
            select, job, selecting, queries, queries * (keys + top_k) * _SELECTION_WORK
        )
    return indices, scores


def plan_indexer(
    precision: Precision, q_shape: tuple[int, ...], k_shape: tuple[int, ...], keys: int
) -> Plan:
    batch, kv_heads, kv_len, head_dim = k_shape
    group, q_len = q_shape[1] // kv_heads, q_shape[2]
    held = max(1, _WORKSPACE_BYTES // (kv_len * precision.itemsize))
    rows = precision.fitting(ceil_div(head_dim, 2), 1, _MOST_ROWS)
    queries = max(1, min(q_len, held, rows // group))
    units = batch * kv_heads * ceil_div(q_len, queries)
    units_at_once = min(units, held // queries)
    splits = min(ceil_div(ENOUGH_TASKS, units_at_once), keys // _FEWEST_SPLIT_KEYS)
    return Plan(queries, units, units_at_once, max(1, splits))
