"""Launch the gradients of attention."""

from collections.abc import Callable
from functools import cache

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import acc_dtype
from portakern._contract.fields import destinations
from portakern._contract.key_range import band_of
from portakern_cupy.jobs import (
    ABSENT,
    BackwardInputs,
    BackwardJob,
    DeltaJob,
    Refinement,
    SpanJob,
    Tensor,
)
from portakern_cupy.launch.bias_gradient import prepare_bias_gradient
from portakern_cupy.launch.mask_cells import find_live_cells
from portakern_cupy.launch.operands import (
    Sizes,
    has_range_arrays,
    prepare_scoring,
    prepare_tensor,
    sizes_of,
)
from portakern_cupy.launch.sums import add_splits
from portakern_cupy.launch.tiling import (
    TiledKernel,
    Tiling,
    Variant,
    choose_kernel,
    count_splits,
    row_limit,
    tile_element,
    variant_of,
)
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import WARP, Enqueue, LaunchQueue, ceil_div

_DELTA_LANES = 8  # for each query
_MOST_SPLITS = 64
_FIND_SPANS = Kernel("backward_helpers.cu", "find_query_spans")


def prepare_backward(hardware: Hardware, form: BackwardCall) -> Enqueue:
    sizes, start = sizes_of(form), prepare_start(form)
    element = tile_element(hardware, form.q, form.kv.k, form.dout)
    dims = sizes.head_dim, sizes.value_dim

    @cache
    def choose(function: str, most_rows: int, variant: Variant) -> TiledKernel:
        return choose_kernel(hardware, function, element, dims, most_rows, variant)

    problems = sizes.batch * sizes.kv_heads
    query_rows = row_limit(hardware, problems, sizes.q_len * sizes.group)
    find_dk_and_dv = _prepare_dk_and_dv(form, sizes)
    find_dbias = prepare_bias_gradient(hardware, form, element) if form.addend else None

    def enqueue(queue: LaunchQueue, call: BackwardCall) -> Results:
        kv_len, variant = call.kv.kv_len, variant_of(call.scoring)
        results, job = start(queue, call)
        chosen = choose("attention_dq", query_rows, variant)
        _find_dq(queue, chosen, sizes, BackwardJob.from_buffer_copy(job))
        key_rows = row_limit(hardware, problems, kv_len)
        find_dk_and_dv(queue, choose("attention_dkdv", key_rows, variant), job)
        if find_dbias is not None:
            find_dbias(queue, job.inputs, results[3])
        return results

    return enqueue


def prepare_start(
    form: BackwardCall,
) -> Callable[[LaunchQueue, BackwardCall], tuple[Results, BackwardJob]]:
    """Prepare to allocate the gradients, and fill in all of a job but its grid."""
    sizes, scoring = sizes_of(form), prepare_scoring(form)
    q, k, v, dout = map(prepare_tensor, (form.q, form.kv.k, form.kv.v, form.dout))
    dq, dk, dv = map(prepare_tensor, form.results[:3])
    lse, find_row_stats = prepare_tensor(form.lse, "bhs"), _prepare_row_stats(form)

    def start(queue: LaunchQueue, call: BackwardCall) -> tuple[Results, BackwardJob]:
        kv_len, band = call.kv.kv_len, band_of(call)
        shape, scores = sizes.shape(kv_len), scoring(call.scoring, band)
        scores.mask_cells = find_live_cells(queue, scores.mask, sizes, kv_len, band)
        inputs = BackwardInputs(
            *(q(call.q), k(call.kv.k), v(call.kv.v), dout(call.dout)),
            scoring=scores,
            shape=shape,
        )
        results = tuple(map(queue.allocate, call.results, destinations(call)))
        gradients = dq(results[0]), dk(results[1]), dv(results[2])
        job = BackwardJob(inputs, lse(call.lse), ABSENT, *gradients)
        find_row_stats(queue, call, job)
        return results, job

    return start


def count_query_slices(sizes: Sizes, tiling: Tiling) -> int:
    """Count the blocks that share the columns of dq."""
    return ceil_div(sizes.head_dim, tiling.width // tiling.cuts)


def count_key_slices(sizes: Sizes, tiling: Tiling) -> int:
    """Count the blocks that share the columns of dk and dv."""
    value_slices = ceil_div(sizes.value_dim, tiling.value_width // tiling.cuts)
    return max(count_query_slices(sizes, tiling), value_slices)


def _prepare_row_stats(
    form: BackwardCall,
) -> Callable[[LaunchQueue, BackwardCall, BackwardJob], None]:
    """Prepare to gather each query's lse, delta and key range into a job's inputs."""
    batch, heads, q_len, value_dim = form.dout.shape
    dtype, rows = acc_dtype(form.q), batch * heads * q_len
    result = prepare_tensor(form.result)
    dlse = prepare_tensor(form.dlse, "bhs")
    kernel = Kernel("backward_helpers.cu", f"attention_delta<{dtype}>")

    def find(queue: LaunchQueue, call: BackwardCall, main: BackwardJob) -> None:
        inputs = main.inputs
        inputs.row_stats = queue.workspace((batch, heads, q_len), 4, dtype)
        # One array holds both: each head has a spare element, after its queries.
        shifts = queue.workspace((batch, heads, q_len + 1), 1, dtype)
        flags = Tensor(shifts.data + q_len * shifts.seq_stride, shifts.batch_stride)
        inputs.refinement = Refinement(shifts, flags)
        job = DeltaJob(
            *(result(call.result), inputs.dout, main.lse, dlse(call.dlse)),
            *(inputs.row_stats, inputs.refinement, inputs.scoring.keys),
            *(rows, heads, q_len, value_dim),
        )
        queue.launch_threads(kernel, rows * _DELTA_LANES, job)

    return find


def _find_dq(
    queue: LaunchQueue, chosen: TiledKernel, sizes: Sizes, job: BackwardJob
) -> None:
    tiling, kernel, _ = chosen
    job.row_tiles = ceil_div(sizes.q_len * sizes.group, tiling.rows)
    job.slices = count_query_slices(sizes, tiling)
    blocks = sizes.batch * sizes.kv_heads * job.row_tiles * job.slices
    queue.launch(kernel, blocks, tiling.threads, job)


def _prepare_dk_and_dv(
    form: BackwardCall, sizes: Sizes
) -> Callable[[LaunchQueue, TiledKernel, BackwardJob], None]:
    batch, kv_heads, group, q_len, head_dim, value_dim = sizes
    dtype, needs_spans = acc_dtype(form.q), has_range_arrays(form.scoring.keys)
    divisors = [n for n in range(2, _MOST_SPLITS + 1) if group % n == 0]

    def find(queue: LaunchQueue, chosen: TiledKernel, job: BackwardJob) -> None:
        (tiling, kernel, wave_blocks), kv_len = chosen, job.inputs.shape.kv_len
        job.row_tiles = tiles = ceil_div(kv_len, tiling.rows)
        job.slices = count_key_slices(sizes, tiling)
        if needs_spans:
            job.spans = queue.workspace((batch, 1, tiles), 1, "int64")
            keys = job.inputs.scoring.keys
            search = SpanJob(job.spans, keys, q_len, tiles, tiling.rows)
            queue.launch(_FIND_SPANS, batch * tiles, WARP, search)

        blocks = batch * kv_heads * tiles * job.slices
        job.splits = splits = count_splits(blocks, wave_blocks, divisors)
        if splits == 1:
            queue.launch(kernel, blocks, tiling.threads, job)
            return
        dk, dv = map(Tensor.from_buffer_copy, (job.dk, job.dv))
        rows = batch * splits, kv_heads, kv_len
        job.dk, job.dv = (
            queue.workspace(rows, n, dtype) for n in (head_dim, value_dim)
        )
        queue.launch(kernel, blocks * splits, tiling.threads, job)
        for parts, out, dim in (job.dk, dk, head_dim), (job.dv, dv, value_dim):
            add_splits(queue, parts, splits, out, (batch, kv_heads, kv_len, dim), dtype)

    return find
