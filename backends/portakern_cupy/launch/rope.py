"""Launch RoPE, with or without the norm."""

from functools import cache
from typing import NamedTuple

import numpy as np

from portakern._contract.calls import Result, Results, RopeCall
from portakern._contract.dtypes import Array
from portakern._contract.fields import Spec
from portakern_cupy.jobs import RopeJob, RopeOperand
from portakern_cupy.launch.operands import VECTOR_BYTES, check_length, prepare_tensor
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import WARP, Enqueue, LaunchQueue, ceil_div

_BATCH_HEADS = 8  # kBatchHeads in rope.cu
_ENOUGH_WARPS = 64  # for each multiprocessor: a few waves
_NO_OPERAND = RopeOperand()


def prepare_rope(hardware: Hardware, form: RopeCall) -> Enqueue:
    _, _, seq, dim = form.q.shape
    _, table_rows, pairs = form.cos.shape
    check_length("seq", seq)
    check_length("head_dim", dim)
    q = _Part(hardware, form, form.q, form.q_weight)
    k = None if form.k is None else _Part(hardware, form, form.k, form.k_weight)
    cos, sin = prepare_tensor(form.cos, "bsd"), prepare_tensor(form.sin, "bsd")
    positions = prepare_tensor(form.positions, "bs")
    offsets = prepare_tensor(form.offsets, "b")

    def enqueue(queue: LaunchQueue, call: RopeCall) -> Results:
        q_out, first, q_type = q.describe(queue, call.q, call.q_weight, call.q_out)
        results: Results = (q_out,)
        second, k_type = _NO_OPERAND, q_type
        if k is not None:
            k_out, second, k_type = k.describe(queue, call.k, call.k_weight, call.k_out)
            results = q_out, k_out
        job = RopeJob(
            *(first, second, cos(call.cos), sin(call.sin)),
            *(positions(call.positions), offsets(call.offsets), call.offset),
            *(table_rows, call.eps or 0.0, seq, dim, pairs, call.inverse),
        )
        warps = first.warps + second.warps
        queue.launch_threads(_kernel(q_type, k_type), warps * WARP, job)
        return results

    return enqueue


@cache
def _kernel(q_type: str, k_type: str) -> Kernel:
    return Kernel("rope.cu", f"rope<{q_type}, {k_type}>")


class _Grid(NamedTuple):
    """How lanes share out an operand: the numbers that end RopeOperand."""

    warps: int
    token_warps: int
    heads: int
    tokens: int
    lanes: int


class _Part:
    """The share of q or of k in the launch."""

    def __init__(
        self, hardware: Hardware, form: RopeCall, x: Spec, weight: Spec | None
    ) -> None:
        batch, self._heads, seq, self._dim = x.shape
        check_length("heads", self._heads)
        self._tokens = batch * seq
        self._result = Result(x.shape, x.dtype, form.seq_major)
        self._tensor, self._weight = prepare_tensor(x), prepare_tensor(weight, "d")
        self._across_heads = weight is not None and weight.shape[0] != self._dim
        norm = "kAcrossHeads" if self._across_heads else "kEachHead"
        norm = "kNoNorm" if weight is None else norm

        def variant(run: int) -> tuple[str, _Grid]:
            interleaved = str(form.interleaved).lower()
            name = f"TokenHeads<{x.dtype}, {run}, {interleaved}, {norm}>"
            return name, self._share_out(hardware, norm, run)

        run = VECTOR_BYTES // np.dtype(x.dtype).itemsize
        boundary = form.cos.shape[-1] * (2 if form.interleaved else 1)
        self._by_element = variant(1)
        self._by_vector = variant(1 if boundary % run or self._dim % run else run)

    def _share_out(self, hardware: Hardware, norm: str, run: int) -> _Grid:
        """Give a head the fewest lanes that hold it, and fill warps with tokens."""
        lanes = next((n for n in (2, 4, 8, 16) if n * run >= self._dim), WARP)
        warps = ceil_div(self._tokens * lanes, WARP)
        batches = ceil_div(self._heads, _BATCH_HEADS)
        if norm == "kAcrossHeads":
            shares = 1
        elif norm == "kEachHead" and self._dim > WARP * run:
            shares = batches
        else:  # Each warp reads the tables, so heads are shared only to fill the GPU.
            shares = min(batches, ceil_div(_ENOUGH_WARPS * hardware.processors, warps))
        return _Grid(warps * shares, shares, self._heads, self._tokens, lanes)

    def describe(
        self, queue: LaunchQueue, x: Array, weight: Array | None, out: Array | None
    ) -> tuple[Array, RopeOperand, str]:
        """Return the result, its operand, and the CUDA type that works on it."""
        out = queue.allocate(self._result, out)
        source, target = self._tensor(x), self._tensor(out)
        weights = self._weight(weight)
        if self._across_heads:
            weights.head_stride = self._dim * weights.dim_stride
            weights.vectors &= weights.head_stride % VECTOR_BYTES == 0
        vectors = source.vectors and target.vectors
        name, grid = self._by_vector if vectors else self._by_element
        return out, RopeOperand(source, target, weights, *grid), name
