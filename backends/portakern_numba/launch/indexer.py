"""Plan and launch the indexer: score a batch of queries, select, and repeat."""

from functools import partial
from typing import NamedTuple

import numpy as np

from portakern._contract.backend import Run
from portakern._contract.calls import IndexerCall, Results
from portakern._contract.key_range import Band
from portakern_numba.jobs import (
    RADIX_BITS,
    STEPS,
    IndexerJob,
    ScoreScratch,
    SelectScratch,
)
from portakern_numba.launch.memo import memoise
from portakern_numba.launch.packing import may_be_packed, ranges_of
from portakern_numba.launch.planning import (
    ENOUGH_TASKS,
    Precision,
    ceil_div,
    pair_dtype,
    precision_of,
)
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_WORKSPACE_BYTES = 16 << 20
_MOST_ROWS = 512  # in a unit; each unit transposes the keys anew
_ROWS_AT_ONCE = 96  # Their products stay in the first-level cache.
_FEWEST_SPLIT_KEYS = 512
_SELECTION_WORK = 300  # for each key
_KEYS_TO_MEASURE = 4096  # With fewer, reading the ranges would not pay.


class _Plan(NamedTuple):
    band: Band
    workspace: tuple[int, int, int]  # its shape: see `IndexerJob`
    units: int
    splits: int
    score_scratch: ScoreScratch
    select_scratch: SelectScratch
    score_work: int  # for each unit
    select_work: int  # likewise


def prepare_indexer(form: IndexerCall) -> Run:
    precision = precision_of(form.q)
    acc_dtype, (batch, q_heads, q_len, head_dim) = precision.acc_dtype, form.q.shape
    score = load_kernel("indexer.score", acc_dtype, pair_dtype(form), form.kv.is_cache)
    is_paged = form.kv.block_table is not None
    select = load_kernel("selection.select", acc_dtype, None, is_paged)
    rows, pitch = (batch, form.kv.kv_heads, q_len), precision.pitch(head_dim)
    at_once = max(1, _ROWS_AT_ONCE // (q_heads // form.kv.kv_heads))
    planner = partial(_plan, form, precision, at_once)
    find_plan = memoise(form, planner, "top_k")

    def run(call: IndexerCall) -> Results:
        plan = find_plan(call)
        if plan.band.width > _KEYS_TO_MEASURE and may_be_packed(call.scoring.keys):
            start, stop = ranges_of(call)
            plan = planner(plan.band, call.top_k, int((stop - start).max()))
        indices, scores = call.indices_out, call.scores_out
        if indices is None:
            indices = np.empty((*rows, call.top_k), np.int32)
        if form.return_scores and scores is None:
            scores = np.empty(indices.shape, acc_dtype)
        inputs = call.q, call.kv, call.scoring, plan.band, call.weights
        outputs = np.empty(plan.workspace, acc_dtype), indices, scores
        units_at_once, queries, _ = plan.workspace
        for first in range(0, plan.units, units_at_once):
            sizes = plan.splits, pitch, at_once, precision.panel
            job = IndexerJob(*inputs, *outputs, first, *sizes)
            units = min(units_at_once, plan.units - first)
            tasks, work = units * plan.splits, units * plan.score_work
            launch(score, job, plan.score_scratch, tasks, work)
            tasks, work = units * queries, units * plan.select_work
            launch(select, job, plan.select_scratch, tasks, work)
        return indices, scores

    return run


def _plan(
    form: IndexerCall,
    precision: Precision,
    at_once: int,
    band: Band,
    top_k: int,
    widest: int | None = None,
) -> _Plan:
    batch, q_heads, q_len, head_dim = form.q.shape
    group = q_heads // form.kv.kv_heads
    keys = band.width if widest is None else max(widest, 0)
    counted = max(keys, 16 * precision.panel)  # So margins add an eighth at most.
    held = max(1, _WORKSPACE_BYTES // (counted * precision.itemsize))
    most_rows = precision.fitting(ceil_div(head_dim, 2), 1, _MOST_ROWS)
    queries = max(1, min(q_len, held, most_rows // group))
    units = batch * form.kv.kv_heads * ceil_div(q_len, queries)
    units_at_once = min(units, held // queries)
    splits = min(ceil_div(ENOUGH_TASKS, units_at_once), keys // _FEWEST_SPLIT_KEYS)

    rows, pitch, panel = queries * group, precision.pitch(head_dim), precision.panel
    return _Plan(
        band=band,
        workspace=(units_at_once, queries, keys + 2 * panel),
        units=units,
        splits=max(1, splits),
        score_scratch=ScoreScratch(
            addresses=max(rows, panel + STEPS),
            starts=queries,
            stops=queries,
            queries=rows * pitch,
            weights=rows * precision.lanes,
            staging=panel * pitch,
            keys=panel * pitch,
            products=at_once * group * panel,
            scales=panel,
            scale_rows=panel + STEPS,
        ),
        select_scratch=SelectScratch(
            starts=1,
            stops=1,
            counts=1 << RADIX_BITS,
            ranks=keys,
            winners=min(top_k, keys) + 1,
            spare=keys,
            marks=0 if form.kv.block_table is None else keys,
        ),
        score_work=(rows + 16) * keys * (head_dim + 4) * precision.itemsize // 2,
        select_work=queries * (keys + top_k) * _SELECTION_WORK,
    )
