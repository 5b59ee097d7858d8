"""Plan and launch attention's backward pass."""

import numpy as np

from portakern._contract import Array, BackwardCall, Results, allocate, dtype_name
from portakern_numba.jobs import BackwardJob, BackwardScratch, Gradient, Tiling
from portakern_numba.launch.planning import (
    FEWEST_TASKS,
    Precision,
    ceil_div,
    count_splits,
    keys_per_query,
    mask_floor,
    plan_tiling,
    precision_of,
    round_up,
)
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_MOST_ROWS = 256
_KEYS_PER_SPLIT = 512  # Each split loads every row again, which is cheap beside these.


def attention_backward(call: BackwardCall) -> Results:
    q, k, v, scoring = call.q, call.k, call.v, call.scoring
    precision, keys = precision_of(q), keys_per_query(scoring.keys)
    tiling = plan_backward(precision, q.shape, v.shape, keys, mask_floor(scoring))
    gradients = [_gradient(x, precision, call) for x in (q, k, v)]
    block_pitch = precision.pitch(tiling.rows)
    scratch = _scratch(tiling, precision.panel, block_pitch)
    tasks = k.shape[0] * k.shape[1] * tiling.splits
    rows = q.shape[0] * q.shape[1] * q.shape[2]
    width = 3 * q.shape[3] + 2 * v.shape[3] + 32
    work = (
        (rows + tasks * precision.panel) * (keys + 64) * width * precision.itemsize // 2
    )

    kernel = load_kernel("backward.differentiate", precision.acc_dtype)
    inputs = q, k, v, scoring, tiling, call.result, call.dout, call.lse, call.dlse
    dq, dk, dv = gradients
    for round_number in range(tiling.splits):
        job = BackwardJob(*inputs, dq, dk, dv, block_pitch, round_number)
        launch(kernel, job, scratch, tasks, work / tiling.splits)
    return tuple(
        each.sums if each.rounded is None else each.rounded for each in gradients
    )


def plan_backward(
    precision: Precision,
    q_shape: tuple[int, ...],
    v_shape: tuple[int, ...],
    keys: int,
    floor: float,
) -> Tiling:
    batch, kv_heads, kv_len, value_dim = v_shape
    heads, head_dim = batch * kv_heads, q_shape[3]
    run = q_shape[1] // kv_heads * q_shape[2]
    tiling = plan_tiling(precision, head_dim, value_dim, 0, 1, floor)
    splits = max(
        count_splits(heads, keys // _KEYS_PER_SPLIT),
        min(ceil_div(FEWEST_TASKS, heads), ceil_div(kv_len, tiling.keys)),
    )
    splits = min(splits, ceil_div(run, precision.panel))
    most = precision.fitting(head_dim + value_dim, precision.panel, _MOST_ROWS)
    blocks = round_up(ceil_div(run, most), splits)
    return tiling._replace(
        rows=round_up(ceil_div(run, blocks), precision.panel), splits=splits
    )


def _gradient(like: Array, precision: Precision, call: BackwardCall) -> Gradient:
    dtype = np.dtype(precision.acc_dtype) if call.unrounded else like.dtype
    result = allocate(np.empty, like.shape, dtype, call.seq_major)
    padded = round_up(like.shape[3], precision.lanes)
    if dtype_name(result) == precision.acc_dtype and padded == like.shape[3]:
        return Gradient(result, None)
    return Gradient(np.empty((*like.shape[:3], padded), precision.acc_dtype), result)


def _scratch(tiling: Tiling, panel: int, block_pitch: int) -> BackwardScratch:
    rows, keys = tiling.rows, tiling.keys
    like_q, like_dout = rows * tiling.key_pitch, rows * tiling.value_pitch
    return BackwardScratch(
        addresses=max(rows, keys),
        starts=rows,
        stops=rows,
        key_rows=keys,
        value_rows=keys,
        query_rows=like_q,
        dout_rows=like_dout,
        queries=like_q,
        douts=like_dout,
        dqueries=like_q,
        keys=keys * tiling.key_pitch,
        values=keys * tiling.value_pitch,
        weights=keys * block_pitch,
        dscores=keys * block_pitch,
        cap_gradients=keys * panel,
        bias=tiling.tile_pitch * panel,
        zeros=tiling.key_pitch,
        staging=panel * max(tiling.key_pitch, tiling.value_pitch, tiling.tile_pitch),
        lse=rows,
        delta=rows,
        seeing=rows,
    )
