"""Plan and launch RoPE."""

from collections.abc import Callable

import numpy as np

from portakern._contract import Array, Results, RopeCall, allocate, dtype_name
from portakern_numba.jobs import RopeScratch
from portakern_numba.launch.planning import ceil_div, precision_of, round_up
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_TABLE_BYTES = 64 << 10  # of a task's widened tables
_TASK_BYTES = 1 << 19
_WORK_PER_ELEMENT = 24


def rope(call: RopeCall) -> Results:
    absent = (None,) * len(call.xs)
    parts = zip(call.xs, call.weights or absent, call.out or absent, strict=True)
    # Whatever can fail comes first, so that a failure leaves `out` as it was.
    ready = [
        (_Rotation(call, x, weight), weight, *_contiguous(x, out, call.seq_major))
        for x, weight, out in parts
    ]
    for rotation, weight, x, out in ready:
        rotation.run(x, out, call.cos, call.sin, call.offset, weight)
    return tuple(out for *_, out in ready)


def prepare_rope(call: RopeCall) -> Callable[..., Array]:
    (like,) = call.weights or (None,)
    run, seq_major = _Rotation(call, call.xs[0], like).run, call.seq_major

    def rotate(
        x: Array,
        cos: Array,
        sin: Array,
        offset: int,
        out: Array | None,
        weight: Array | None = None,
    ) -> Array:
        x, out = _contiguous(x, out, seq_major)
        run(x, out, cos, sin, offset, weight)
        return out

    return rotate


def _contiguous(x: Array, out: Array | None, seq_major: bool) -> tuple[Array, Array]:
    """Return an input and a destination whose heads the kernel can read as vectors."""
    if x.strides[3] != x.itemsize:
        x = np.ascontiguousarray(x)
    if out is None or out.strides[3] != out.itemsize:
        out = allocate(np.empty, x.shape, x.dtype, seq_major)
    return x, out


class _Rotation:
    """All that follows from a call's options, and from one input's shape and dtype."""

    def __init__(self, call: RopeCall, x: Array, weight: Array | None) -> None:
        batch, heads, seq, dim = x.shape
        precision = precision_of(x)
        pitch = round_up(call.cos.shape[2], precision.lanes)
        cached = _TABLE_BYTES // (2 * pitch * precision.itemsize)
        tokens = max(1, min(seq, cached, _TASK_BYTES // (heads * dim * x.itemsize)))
        flags = call.interleaved, call.inverse
        self.positions = call.positions
        self.options = *flags, call.eps, tokens, pitch
        self.scratch = RopeScratch(
            addresses=tokens,
            cos=tokens * pitch,
            sin=tokens * pitch,
            weight=0 if weight is None else weight.size + 2 * precision.lanes,
            factors=max(tokens, heads),
        )
        self.kernel = load_kernel("rope.rotate", precision.acc_dtype, dtype_name(x))
        self.tasks = batch * ceil_div(seq, tokens)
        self.work = x.size * _WORK_PER_ELEMENT

    def run(
        self,
        x: Array,
        out: Array,
        cos: Array,
        sin: Array,
        offset: int,
        weight: Array | None,
    ) -> None:
        # A plain tuple in the order of RopeJob, which is faster to build.
        job = x, out, cos, sin, offset, self.positions, weight, *self.options
        launch(self.kernel, job, self.scratch, self.tasks, self.work)
