"""Plan and launch RoPE."""

from math import prod
from typing import NamedTuple

import numpy as np

from portakern._contract.backend import Run, allocate
from portakern._contract.calls import Results, RopeCall
from portakern._contract.dtypes import Array
from portakern._contract.fields import Spec
from portakern_numba.jobs import ITEMSIZE, RopeScratch, RopeTiling
from portakern_numba.launch.planning import ceil_div, precision_of, round_up
from portakern_numba.runtime.loading import Kernel, load_kernel
from portakern_numba.runtime.team import launch

_TABLE_BYTES = 64 << 10  # of a task's widened tables
_TASK_BYTES = 1 << 19
_PREFETCH_BYTES = 4096  # ahead of the head in use
_WORK_PER_ELEMENT = 24


class _Plan(NamedTuple):
    kernel: Kernel
    tiling: RopeTiling
    scratch: RopeScratch
    tasks: int
    work: int


def prepare_rope(form: RopeCall) -> Run:
    kernel, tiling, scratch, tasks, work = _plan(form, form.q, form.q_weight)
    seq_major, shape, itemsize = form.seq_major, form.q.shape, ITEMSIZE[form.q.dtype]

    # Jobs are plain tuples in the order of RopeJob, which are faster to build.
    def rotate_q(call: RopeCall) -> Results:
        q, out = call.q, call.q_out
        if out is None and not seq_major and q.strides[3] == itemsize:
            out = np.empty(shape, q.dtype)  # A step of decoding notices two calls.
        else:
            q, out = _contiguous(q, out, seq_major)
        launch(kernel, (call, q, out, call.q_weight, tiling), scratch, tasks, work)
        return (out,)

    if form.k is None:
        return rotate_q
    k_kernel, k_tiling, k_scratch, k_tasks, k_work = _plan(form, form.k, form.k_weight)

    def rotate_both(call: RopeCall) -> Results:
        # Whatever can fail comes first, so that a failure leaves `q_out` as it was.
        k, out = _contiguous(call.k, call.k_out, seq_major)
        (q_out,) = rotate_q(call)
        job = call, k, out, call.k_weight, k_tiling
        launch(k_kernel, job, k_scratch, k_tasks, k_work)
        return q_out, out

    return rotate_both


def _contiguous(x: Array, out: Array | None, seq_major: bool) -> tuple[Array, Array]:
    """Return an input and a destination whose heads the kernel can read as vectors."""
    if x.strides[3] != x.itemsize:
        x = np.ascontiguousarray(x)
    if out is None or out.strides[3] != out.itemsize:
        out = allocate(np.empty, x.shape, x.dtype, seq_major)
    return x, out


def _plan(form: RopeCall, x: Spec, weight: Spec | None) -> _Plan:
    batch, heads, seq, dim = x.shape
    precision = precision_of(x)
    pitch = round_up(form.cos.shape[2], precision.lanes)
    cached = _TABLE_BYTES // (2 * pitch * precision.itemsize)
    tokens = max(1, min(seq, cached, _TASK_BYTES // (heads * dim * ITEMSIZE[x.dtype])))
    scratch = RopeScratch(
        addresses=tokens,
        cos=tokens * pitch,
        sin=tokens * pitch,
        weight=0 if weight is None else weight.shape[0] + 2 * precision.lanes,
        factors=max(tokens, heads),
    )
    kernel = load_kernel("rope.rotate", precision.acc_dtype, x.dtype)
    tasks, work = batch * ceil_div(seq, tokens), prod(x.shape) * _WORK_PER_ELEMENT
    ahead = ceil_div(_PREFETCH_BYTES, dim * ITEMSIZE[x.dtype])
    return _Plan(kernel, RopeTiling(tokens, pitch, ahead), scratch, tasks, work)
