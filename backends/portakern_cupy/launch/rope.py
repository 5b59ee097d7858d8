"""Launch RoPE, with or without the norm."""

from portakern._contract import Array, Results, RopeCall, dtype_name
from portakern_cupy.jobs import RopeJob, RopeOperand
from portakern_cupy.launch.operands import VECTOR_BYTES, check_lengths, tensor
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

_BATCH_HEADS = 8  # kBatchHeads in rope.cu
_ENOUGH_WARPS = 64  # for each multiprocessor: a few waves


def rope(call: RopeCall) -> Results:
    xs = call.xs
    _, _, seq, dim = xs[0].shape
    _, table_rows, pairs = call.cos.shape
    check_lengths(seq=seq, head_dim=dim, heads=max(x.shape[1] for x in xs))
    with LaunchQueue(xs[0]) as queue:
        outs = call.out or tuple(
            queue.result(x.shape, x.dtype, call.seq_major) for x in xs
        )
        weights = call.weights or (None,) * len(xs)
        each = (_operand(queue, call, *x) for x in zip(xs, outs, weights, strict=True))
        operands, types = zip(*each, strict=True)
        first, second, *_ = (*operands, RopeOperand())
        job = RopeJob(
            first,
            second,
            tensor(call.cos, "bsd"),
            tensor(call.sin, "bsd"),
            tensor(call.positions, "bs"),
            *(call.offset, table_rows, call.eps, seq, dim, pairs, call.inverse),
        )
        kernel = Kernel("rope.cu", f"rope<{types[0]}, {types[-1]}>")
        queue.launch_threads(kernel, (first.warps + second.warps) * WARP, job)
        return outs


def _operand(
    queue: LaunchQueue, call: RopeCall, x: Array, out: Array, weight: Array | None
) -> tuple[RopeOperand, str]:
    """Describe one array's part in the launch, and name the type that works on it."""
    batch, heads, seq, dim = x.shape
    source, target, weights = tensor(x), tensor(out), tensor(weight, "d")
    run = VECTOR_BYTES // x.itemsize
    boundary = call.cos.shape[-1] * (2 if call.interleaved else 1)
    if not (source.vectors and target.vectors) or boundary % run or dim % run:
        run = 1

    # Each warp reads the tables, so a token's heads are shared only to fill the GPU.
    batches = ceil_div(heads, _BATCH_HEADS)
    filling = ceil_div(_ENOUGH_WARPS * queue.hardware.processors, batch * seq)
    warps = min(batches, filling)
    if weight is None:
        norm = "kNoNorm"
    elif weight.shape[0] == dim:
        norm, warps = "kEachHead", batches if dim > WARP * run else warps
    else:
        norm, warps = "kAcrossHeads", 1
        weights.head_stride = dim * weights.dim_stride
        weights.vectors &= weights.head_stride % VECTOR_BYTES == 0

    operand = RopeOperand(source, target, weights, batch * seq * warps, warps, heads)
    interleaved = str(call.interleaved).lower()
    return operand, f"TokenHeads<{dtype_name(x)}, {run}, {interleaved}, {norm}>"
