"""Launch dense and sparse attention, which share their kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portakern._contract import (
    Array,
    AttentionCall,
    KeyRange,
    Results,
    Scoring,
    SparseCall,
    allocate,
    dtype_name,
)
from portakern_numba.jobs import (
    AttentionJob,
    MergeJob,
    MergeScratch,
)
from portakern_numba.launch.attention_plan import (
    CLOSE_STRIDE,
    FEW_ROWS,
    FEWEST_SPLIT_KEYS,
    ROWS_PER_READ,
    plan_attention,
)
from portakern_numba.launch.planning import (
    keys_per_query,
    mask_floor,
    precision_of,
)
from portakern_numba.runtime.loading import Kernel, load_kernel
from portakern_numba.runtime.team import launch

_KEYS_PER_ROW = 8  # Reading and writing a row costs about as much as these keys.


class Kernels(NamedTuple):
    tiled: Kernel
    decode: Kernel
    staged_decode: Kernel  # for k and v that are widened into scratch first
    merge: Kernel


@cache
def _load_kernels(acc_dtype: str, stored: str) -> Kernels:
    """Load them all at once, so that no later shape stalls to compile."""
    return Kernels(
        load_kernel("attention.attend", acc_dtype),
        load_kernel("decode.attend", acc_dtype, stored),
        load_kernel("decode.attend", acc_dtype, acc_dtype),
        load_kernel("merge.merge", acc_dtype),
    )


def attention(call: AttentionCall) -> Results:
    return Attention(call, call.scoring, None)(call.q, call.k, call.v, call.out)


def prepare_attention(call: AttentionCall) -> Callable[..., Results]:
    return Attention(call, call.scoring, None).__call__


def sparse_attention(call: SparseCall) -> Results:
    q_len, slots = call.indices.shape[2:]
    scoring = Scoring(
        call.scale, None, None, KeyRange(-q_len, slots, 0, slots, None, None)
    )
    return Attention(call, scoring, call.indices)(call.q, call.k, call.v, call.out)


class Attention:
    """All that follows from a call's options, shapes, dtypes and strides."""

    def __init__(
        self, call: AttentionCall | SparseCall, scoring: Scoring, indices: Array | None
    ) -> None:
        q, k, v = call.q, call.k, call.v
        precision, keys = precision_of(q), keys_per_query(scoring.keys)
        kv_heads, _, value_dim = v.shape[1:]
        _, head_stride, key_stride, step = k.strides
        slots = 0 if indices is None else indices.shape[3]
        heads_adjoin = not slots and 0 < head_stride < abs(key_stride)
        # A growing cache then meets the same plan for many steps.
        about = keys if keys < FEWEST_SPLIT_KEYS else keys - keys % FEWEST_SPLIT_KEYS
        plan = plan_attention(
            precision,
            q.shape,
            kv_heads,
            value_dim,
            about,
            head_stride if heads_adjoin else 0,
            slots,
            mask_floor(scoring),
        )
        stored, contiguous = dtype_name(k), step == v.strides[3] == k.itemsize
        kernels = _load_kernels(precision.acc_dtype, stored)
        if plan.decodes:
            ragged = k.shape[3] % precision.lanes or value_dim % precision.lanes
            in_place = contiguous and not ragged
            self.kernel = kernels.decode if in_place else kernels.staged_decode
        else:
            close = max(abs(key_stride), abs(v.strides[2])) <= CLOSE_STRIDE
            pays = close or plan.tiling.rows <= FEW_ROWS
            in_place = contiguous and stored == precision.acc_dtype and pays
            self.kernel = kernels.tiled

        self.merge, self.plan = kernels.merge, plan
        self.work = plan.work_per_key * (keys + _KEYS_PER_ROW)
        self.options: tuple[Any, ...] = scoring, plan.tiling, indices, in_place
        self.acc_dtype, self.sinks, self.return_lse = (
            precision.acc_dtype,
            call.sinks,
            call.return_lse,
        )
        self.shape, self.seq_major = (*q.shape[:3], value_dim), call.seq_major
        self.dtype = precision.acc_dtype if call.unrounded else q.dtype

    def __call__(
        self, q: Array, k: Array, v: Array, out: Array | None = None
    ) -> Results:
        if out is None:
            out = allocate(np.empty, self.shape, self.dtype, self.seq_major)
        lse = np.empty(self.shape[:3], self.acc_dtype) if self.return_lse else None
        _, tiling, scratch, tasks, _ = self.plan
        if tiling.splits > 1:
            self._split_and_merge((q, k, v), out, lse)
        else:
            # A plain tuple in the order of AttentionJob: building one costs 0.5 µs.
            job = q, k, v, *self.options, self.sinks, out, lse
            launch(self.kernel, job, scratch, tasks, self.work)
        return out, lse

    def _split_and_merge(
        self, inputs: tuple[Array, Array, Array], out: Array, lse: Array | None
    ) -> None:
        batch, q_heads, q_len, value_dim = self.shape
        splits = self.plan.tiling.splits
        parts = np.empty((batch * splits, q_heads, q_len, value_dim), self.acc_dtype)
        part_lse = np.empty(parts.shape[:3], self.acc_dtype)
        job = AttentionJob._make((*inputs, *self.options, None, parts, part_lse))
        launch(self.kernel, job, self.plan.scratch, self.plan.tasks, self.work)
        merging = MergeJob(parts, part_lse, self.sinks, out, lse, splits)
        scratch = MergeScratch(addresses=1, result=value_dim, row_max=1, row_sum=1)
        work = 2 * ROWS_PER_READ * parts.size
        launch(self.merge, merging, scratch, batch * q_heads, work)
