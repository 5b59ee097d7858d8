"""Launch dense and sparse attention, which share their kernels."""

from functools import partial
from typing import Any

import numpy as np

from portakern._contract.backend import Run, allocate
from portakern._contract.calls import AttentionCall, Results
from portakern._contract.key_range import Band
from portakern_numba.jobs import (
    ITEMSIZE,
    AttentionScratch,
    MergeJob,
    MergeScratch,
    Tiling,
)
from portakern_numba.launch.attention_plan import (
    CLOSE_STRIDE,
    FEW_ROWS,
    ROWS_PER_READ,
    plan_attention,
    rough_count,
)
from portakern_numba.launch.memo import memoise
from portakern_numba.launch.planning import (
    any_coarse,
    dropping_of,
    has_extras,
    mask_floor,
    pair_dtype,
    precision_of,
)
from portakern_numba.runtime.loading import Kernel, load_kernel
from portakern_numba.runtime.team import launch

_KEYS_PER_ROW = 8  # Reading and writing a row costs about as much as these keys.

# What `_Planner.plan` returns. A named tuple would add 0.4 µs to each new kv_len.
_Launch = tuple[Kernel, Band, Tiling, bool, AttentionScratch, int, int]


def prepare_attention(form: AttentionCall, may_decode: bool = True) -> Run:
    # Dropout's generator needs a row to each lane.
    drops = form.scoring.dropout is not None
    planner = _Planner(form, may_decode and not drops)
    find_launch = memoise(form, planner.plan, "kv.k.strides", "kv.v.strides")
    acc_dtype = np.dtype(planner.precision.acc_dtype)
    merge = load_kernel("merge.merge", acc_dtype.name)
    rows = form.q.shape[:3]
    shape = (*rows, form.kv.value_dim)
    return_lse, return_rest = form.return_lse, form.return_rest
    unrounded = form.unrounded
    empty: Any = np.empty
    if form.seq_major:
        empty = partial(allocate, np.empty, seq_major=True)

    def run(call: AttentionCall) -> Results:
        kernel, band, tiling, in_place, scratch, tasks, work = find_launch(call)
        q, kv, scoring, indices = call.q, call.kv, call.scoring, call.indices
        out, lse = call.out, call.lse_out
        if out is None:
            dtype = acc_dtype if unrounded else q.dtype
            out = empty(shape, dtype)
        if return_rest:
            lse = np.empty((*rows, 2), acc_dtype)
        elif return_lse and lse is None:
            lse = np.empty(rows, acc_dtype)
        dropping = dropping_of(scoring.dropout) if drops else None
        # Plain tuples in the order of AttentionJob: building one costs 0.5 µs.
        inputs = q, kv, scoring, indices, band, tiling, in_place
        if (splits := tiling.splits) == 1:
            job = *inputs, call.sinks, out, lse, dropping
            launch(kernel, job, scratch, tasks, work)
        else:
            parts = np.empty((shape[0] * splits, *shape[1:]), acc_dtype)
            part_lse = np.empty((*parts.shape[:3], 2), acc_dtype)
            job = *inputs, None, parts, part_lse, dropping
            launch(kernel, job, scratch, tasks, work)
            _merge(merge, MergeJob(parts, part_lse, call.sinks, out, lse, splits))
        if not return_rest:
            return out, lse
        # Only the tiled kernel rounds its logits as the backward one does.
        if kernel is not planner.tiled and any_coarse(lse[..., 0]):
            return prepare_attention(form, may_decode=False)(call)
        return out, lse[..., 0], lse[..., 1]

    return run


def _merge(kernel: Kernel, job: MergeJob) -> None:
    batch, q_heads, _, value_dim = job.out.shape
    scratch = MergeScratch(addresses=1, result=value_dim, row_max=1, row_sum=1)
    launch(kernel, job, scratch, batch * q_heads, 2 * ROWS_PER_READ * job.parts.size)


class _Planner:
    """Picks a form's kernel and tiles, once the key range and the strides are known."""

    def __init__(self, form: AttentionCall, may_decode: bool) -> None:
        precision, kv = precision_of(form.q), form.kv
        acc_dtype, stored = precision.acc_dtype, kv.k.dtype
        self.extras = extras = has_extras(form.scoring)
        self.may_decode, self.paired = may_decode, pair_dtype(form) is not None
        # All of them now, so that no later shape stalls to compile.
        self.tiled = load_kernel(
            "attention.attend", acc_dtype, pair_dtype(form), extras
        )
        if may_decode:
            self.decode = load_kernel("decode.attend", acc_dtype, stored, extras)
            self.staged_decode = load_kernel("decode.attend", acc_dtype, None, extras)

        self.precision, self.floor = precision, mask_floor(form.scoring)
        self.sizes = form.q.shape, kv.kv_heads, kv.value_dim
        self.slots = 0 if form.indices is None else form.indices.shape[3]
        self.itemsize = ITEMSIZE[stored]
        is_even = form.q.shape[3] % 2 == 0  # Else a key's last pair reaches past it.
        self.is_operand = is_even if self.paired else stored == acc_dtype
        self.ragged = any(n % precision.lanes for n in (form.q.shape[3], kv.value_dim))

    def plan(
        self, band: Band, k_strides: tuple[int, ...], v_strides: tuple[int, ...]
    ) -> _Launch:
        slots, (_, head_stride, key_stride, step) = self.slots, k_strides
        if slots:
            q_len = self.sizes[0][2]
            band = band._replace(band_start=-q_len, band_stop=slots, stop=slots)
        keys = slots or band.width
        heads_adjoin = not slots and 0 < head_stride < abs(key_stride)
        decodes, tiling, scratch, tasks, work_per_key = plan_attention(
            self.precision,
            *self.sizes,
            rough_count(keys),
            head_stride if heads_adjoin else 0,
            slots,
            self.floor,
            self.extras,
            self.may_decode,
            self.paired,
        )
        contiguous = step == v_strides[3] == self.itemsize
        if decodes:
            in_place = contiguous and not self.ragged
            kernel = self.decode if in_place else self.staged_decode
        else:
            close = max(abs(key_stride), abs(v_strides[2])) <= CLOSE_STRIDE
            pays = close or tiling.rows <= FEW_ROWS
            kernel = self.tiled
            in_place = contiguous and pays and self.is_operand
        work = work_per_key * (keys + _KEYS_PER_ROW)
        return kernel, band, tiling, in_place, scratch, tasks, work
