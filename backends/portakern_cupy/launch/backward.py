"""Launch the gradients of attention."""

from portakern._contract import Array, BackwardCall, Results, dtype_name
from portakern_cupy.jobs import (
    BackwardArguments,
    DeltaArguments,
    KeyRange,
    SpanArguments,
    SumArguments,
    Tensor,
)
from portakern_cupy.launch.operands import scoring_of, shape_of, tensor
from portakern_cupy.launch.tiling import (
    Plan,
    count_splits,
    is_modified,
    plan,
    row_limit,
    tile_element,
)
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.job import WARP, Job, ceil_div

_DELTA_LANES = 8  # for each query
_SUM_COLUMNS = 4  # for each thread
_MOST_SPLITS = 64


def attention_backward(call: BackwardCall) -> Results:
    shape = shape_of(call.q, call.k, call.v)
    with Job(call.q) as job:
        dq, dk, dv = (
            job.result(
                x.shape, call.lse.dtype if call.unrounded else x.dtype, call.seq_major
            )
            for x in (call.q, call.k, call.v)
        )
        inputs = [tensor(x) for x in (call.q, call.k, call.v, call.dout)]
        common = BackwardArguments(
            *inputs, scoring=scoring_of(call.scoring), shape=shape
        )
        common.facts = _find_facts(job, call, common.dout, common.scoring.keys)
        _find_dq(job, call, BackwardArguments.from_buffer_copy(common), dq)
        _find_dk_and_dv(job, call, common, dk, dv)
        return dq, dk, dv


def _plan(job: Job, call: BackwardCall, function: str, rows: int) -> Plan:
    batch, kv_heads, _, value_dim = call.v.shape
    return plan(
        job.hardware,
        function,
        tile_element(job.hardware, call.q, call.k, call.dout),
        (call.q.shape[-1], value_dim),
        row_limit(job.hardware, batch * kv_heads, rows),
        is_modified(call.scoring),
    )


def _find_facts(job: Job, call: BackwardCall, dout: Tensor, keys: KeyRange) -> Tensor:
    """Gather each query's lse, delta and key range."""
    batch, heads, q_len, value_dim = call.dout.shape
    sums, rows = dtype_name(call.lse), batch * heads * q_len
    facts = job.workspace((batch, heads, q_len, 4), sums)
    arguments = DeltaArguments(
        tensor(call.result),
        dout,
        tensor(call.lse, "bhs"),
        tensor(call.dlse, "bhs"),
        *(facts, keys, rows, heads, q_len, value_dim),
    )
    kernel = Kernel("backward_helpers.cu", f"attention_delta<{sums}>")
    job.launch_threads(kernel, rows * _DELTA_LANES, arguments)
    return facts


def _find_dq(
    job: Job, call: BackwardCall, arguments: BackwardArguments, dq: Array
) -> None:
    shape = arguments.shape
    rows = shape.q_len * shape.group
    tiling, kernel, _ = _plan(job, call, "attention_dq", rows)
    arguments.dq = tensor(dq)
    arguments.row_tiles = ceil_div(rows, tiling.rows)
    arguments.slices = ceil_div(shape.head_dim, tiling.width // tiling.cuts)
    blocks = dq.shape[0] * shape.kv_heads * arguments.row_tiles * arguments.slices
    job.launch(kernel, blocks, tiling.threads, arguments)


def _find_dk_and_dv(
    job: Job, call: BackwardCall, arguments: BackwardArguments, dk: Array, dv: Array
) -> None:
    shape, batch = arguments.shape, dk.shape[0]
    tiling, kernel, slots = _plan(job, call, "attention_dkdv", shape.kv_len)
    arguments.row_tiles = tiles = ceil_div(shape.kv_len, tiling.rows)
    arguments.slices = max(
        ceil_div(shape.head_dim, tiling.width // tiling.cuts),
        ceil_div(shape.value_dim, tiling.value_width // tiling.cuts),
    )
    keys = call.scoring.keys
    if keys.starts is not None or keys.stops is not None:
        arguments.spans = tensor(job.empty((batch, tiles), "int64"), "bs")
        search = SpanArguments(
            arguments.spans, arguments.scoring.keys, shape.q_len, tiles, tiling.rows
        )
        finder = Kernel("backward_helpers.cu", "find_query_spans")
        job.launch(finder, batch * tiles, WARP, search)

    blocks = batch * shape.kv_heads * tiles * arguments.slices
    divisors = (n for n in range(2, _MOST_SPLITS + 1) if shape.group % n == 0)
    arguments.splits = splits = count_splits(blocks, slots, divisors)
    sums = dtype_name(call.lse)
    arguments.dk, arguments.dv = (
        job.workspace((batch * splits, *x.shape[1:]), sums) if splits > 1 else tensor(x)
        for x in (dk, dv)
    )
    job.launch(kernel, blocks * splits, tiling.threads, arguments)
    if splits > 1:
        _sum_splits(job, arguments.dk, dk, splits, sums)
        _sum_splits(job, arguments.dv, dv, splits, sums)


def _sum_splits(job: Job, parts: Tensor, out: Array, splits: int, sums: str) -> None:
    batch, heads, kv_len, dim = out.shape
    threads = batch * heads * kv_len * ceil_div(dim, _SUM_COLUMNS)
    arguments = SumArguments(parts, tensor(out), threads, heads, kv_len, dim, splits)
    kernel = Kernel("backward_helpers.cu", f"sum_splits<{sums}>")
    job.launch_threads(kernel, threads, arguments)
