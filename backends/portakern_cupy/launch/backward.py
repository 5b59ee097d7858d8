"""Launch the gradients of attention."""

from portakern._contract import Array, BackwardCall, Results, dtype_name
from portakern_cupy.jobs import (
    BackwardJob,
    DeltaJob,
    KeyRange,
    SpanJob,
    SumJob,
    Tensor,
)
from portakern_cupy.launch.operands import scoring_of, shape_of, tensor
from portakern_cupy.launch.tiling import (
    TiledKernel,
    choose_kernel,
    count_splits,
    is_modified,
    row_limit,
    tile_element,
)
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

_DELTA_LANES = 8  # for each query
_SUM_COLUMNS = 4  # for each thread
_MOST_SPLITS = 64


def attention_backward(call: BackwardCall) -> Results:
    shape = shape_of(call.q, call.k, call.v)
    with LaunchQueue(call.q) as queue:
        dq, dk, dv = (
            queue.result(
                x.shape, call.lse.dtype if call.unrounded else x.dtype, call.seq_major
            )
            for x in (call.q, call.k, call.v)
        )
        inputs = [tensor(x) for x in (call.q, call.k, call.v, call.dout)]
        common = BackwardJob(*inputs, scoring=scoring_of(call.scoring), shape=shape)
        common.row_stats = _find_row_stats(
            queue, call, common.dout, common.scoring.keys
        )
        _find_dq(queue, call, BackwardJob.from_buffer_copy(common), dq)
        _find_dk_and_dv(queue, call, common, dk, dv)
        return dq, dk, dv


def _choose_kernel(
    queue: LaunchQueue, call: BackwardCall, function: str, rows: int
) -> TiledKernel:
    batch, kv_heads, _, value_dim = call.v.shape
    return choose_kernel(
        queue.hardware,
        function,
        tile_element(queue.hardware, call.q, call.k, call.dout),
        (call.q.shape[-1], value_dim),
        row_limit(queue.hardware, batch * kv_heads, rows),
        is_modified(call.scoring),
    )


def _find_row_stats(
    queue: LaunchQueue, call: BackwardCall, dout: Tensor, keys: KeyRange
) -> Tensor:
    """Gather each query's lse, delta and key range."""
    batch, heads, q_len, value_dim = call.dout.shape
    acc_dtype, rows = dtype_name(call.lse), batch * heads * q_len
    row_stats = queue.workspace((batch, heads, q_len, 4), acc_dtype)
    job = DeltaJob(
        tensor(call.result),
        dout,
        tensor(call.lse, "bhs"),
        tensor(call.dlse, "bhs"),
        *(row_stats, keys, rows, heads, q_len, value_dim),
    )
    kernel = Kernel("backward_helpers.cu", f"attention_delta<{acc_dtype}>")
    queue.launch_threads(kernel, rows * _DELTA_LANES, job)
    return row_stats


def _find_dq(
    queue: LaunchQueue, call: BackwardCall, job: BackwardJob, dq: Array
) -> None:
    shape = job.shape
    rows = shape.q_len * shape.group
    tiling, kernel, _ = _choose_kernel(queue, call, "attention_dq", rows)
    job.dq = tensor(dq)
    job.row_tiles = ceil_div(rows, tiling.rows)
    job.slices = ceil_div(shape.head_dim, tiling.width // tiling.cuts)
    blocks = dq.shape[0] * shape.kv_heads * job.row_tiles * job.slices
    queue.launch(kernel, blocks, tiling.threads, job)


def _find_dk_and_dv(
    queue: LaunchQueue, call: BackwardCall, job: BackwardJob, dk: Array, dv: Array
) -> None:
    shape, batch = job.shape, dk.shape[0]
    tiling, kernel, wave_blocks = _choose_kernel(
        queue, call, "attention_dkdv", shape.kv_len
    )
    job.row_tiles = tiles = ceil_div(shape.kv_len, tiling.rows)
    job.slices = max(
        ceil_div(shape.head_dim, tiling.width // tiling.cuts),
        ceil_div(shape.value_dim, tiling.value_width // tiling.cuts),
    )
    keys = call.scoring.keys
    if keys.starts is not None or keys.stops is not None:
        job.spans = tensor(queue.empty((batch, tiles), "int64"), "bs")
        search = SpanJob(job.spans, job.scoring.keys, shape.q_len, tiles, tiling.rows)
        finder = Kernel("backward_helpers.cu", "find_query_spans")
        queue.launch(finder, batch * tiles, WARP, search)

    blocks = batch * shape.kv_heads * tiles * job.slices
    divisors = (n for n in range(2, _MOST_SPLITS + 1) if shape.group % n == 0)
    job.splits = splits = count_splits(blocks, wave_blocks, divisors)
    acc_dtype = dtype_name(call.lse)
    job.dk, job.dv = (
        queue.workspace((batch * splits, *x.shape[1:]), acc_dtype)
        if splits > 1
        else tensor(x)
        for x in (dk, dv)
    )
    queue.launch(kernel, blocks * splits, tiling.threads, job)
    if splits > 1:
        _sum_splits(queue, job.dk, dk, splits, acc_dtype)
        _sum_splits(queue, job.dv, dv, splits, acc_dtype)


def _sum_splits(
    queue: LaunchQueue, parts: Tensor, out: Array, splits: int, acc_dtype: str
) -> None:
    batch, heads, kv_len, dim = out.shape
    threads = batch * heads * kv_len * ceil_div(dim, _SUM_COLUMNS)
    job = SumJob(parts, tensor(out), threads, heads, kv_len, dim, splits)
    kernel = Kernel("backward_helpers.cu", f"sum_splits<{acc_dtype}>")
    queue.launch_threads(kernel, threads, job)
