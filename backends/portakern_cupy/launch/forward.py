"""What dense and sparse attention share: results, and splitting the keys."""

from collections.abc import Callable
from ctypes import Structure

from portakern._contract import (
    AttentionCall,
    Results,
    SparseCall,
    dtype_name,
    sum_dtype,
)
from portakern_cupy.jobs import ABSENT, ForwardJob, MergeJob, Shape
from portakern_cupy.launch.operands import tensor
from portakern_cupy.launch.tiling import TiledKernel, count_splits
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

_FEWEST_KEYS_IN_SPLIT = 128  # Below this, filling the pipeline and merging dominate.
_MOST_SPLITS = 256
_MERGE_COST_IN_KEYS = 1024  # for a row, estimated from instruction counts
_MERGE_COLUMNS = 16  # for each warp


def attend(
    queue: LaunchQueue,
    call: AttentionCall | SparseCall,
    shape: Shape,
    chosen: TiledKernel,
    row_tiles: int,
    keys: int,
    complete: Callable[[ForwardJob], Structure],
) -> Results:
    """Launch a forward kernel whose queries each see at most `keys` keys."""
    batch, heads, q_len, _ = call.q.shape
    value_dim = shape.value_dim
    acc_dtype = sum_dtype(dtype_name(call.q))
    out = call.out
    if out is None:
        dtype = acc_dtype if call.unrounded else call.q.dtype
        out = queue.result((batch, heads, q_len, value_dim), dtype, call.seq_major)
    lse = queue.empty((batch, heads, q_len), acc_dtype) if call.return_lse else None
    inputs = tensor(call.q), tensor(call.k), tensor(call.v)
    final = tensor(out), tensor(lse, "bhs"), tensor(call.sinks, "h")

    slices = ceil_div(value_dim, chosen.tiling.value_width)
    blocks = batch * shape.kv_heads * row_tiles * slices
    most_splits = min(keys // _FEWEST_KEYS_IN_SPLIT, _MOST_SPLITS)
    merge_cost = _MERGE_COST_IN_KEYS / max(keys, 1)
    splits = count_splits(
        blocks, chosen.wave_blocks, range(2, most_splits + 1), merge_cost
    )
    written = final
    if splits > 1:
        rows = (batch * splits, heads, q_len)
        parts = queue.workspace((*rows, value_dim), acc_dtype)
        written = parts, tensor(queue.empty(rows, acc_dtype), "bhs"), ABSENT

    forward = ForwardJob(*inputs, *written, shape, row_tiles, slices, splits)
    queue.launch(
        chosen.kernel, blocks * splits, chosen.tiling.threads, complete(forward)
    )
    if splits > 1:
        warps = batch * heads * q_len * ceil_div(value_dim, _MERGE_COLUMNS)
        merge = MergeJob(*written[:2], *final, warps, heads, q_len, value_dim, splits)
        kernel = Kernel("merge.cu", f"merge_splits<{acc_dtype}>")
        queue.launch_threads(kernel, warps * WARP, merge)
    return out, lse
