"""What dense and sparse attention share: results, and splitting the keys."""

from ctypes import Structure
from functools import lru_cache

from portakern._contract.calls import AttentionCall, Results
from portakern_cupy.jobs import ABSENT, ForwardJob, MergeJob, Tensor
from portakern_cupy.launch.operands import prepare_tensor, sizes_of
from portakern_cupy.launch.packing import plan_tiles
from portakern_cupy.launch.tiling import TiledKernel, count_splits
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

_FEWEST_KEYS_IN_SPLIT = 128  # Below this, filling the pipeline and merging dominate.
_MOST_SPLITS = 256
_MERGE_COST_IN_KEYS = 1024  # for a row, estimated from instruction counts
_MERGE_COLUMNS = 16  # for each warp


class ForwardArrays:
    """The arrays of a forward call, prepared for one form."""

    def __init__(self, form: AttentionCall) -> None:
        self._out_result, self._lse_result = out, lse = form.results
        self._q, self._k, self._v = map(prepare_tensor, (form.q, form.kv.k, form.kv.v))
        self._sinks = prepare_tensor(form.sinks, "h")
        self._out = prepare_tensor(out)
        self._lse = prepare_tensor(lse if form.return_lse else None, "bhs")

    def place(
        self, queue: LaunchQueue, call: AttentionCall
    ) -> tuple[Results, tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Allocate the results. Also describe q, k and v, and out, lse and sinks."""
        out = queue.allocate(self._out_result, call.out)
        lse = (
            queue.allocate(self._lse_result, call.lse_out) if call.return_lse else None
        )
        inputs = self._q(call.q), self._k(call.kv.k), self._v(call.kv.v)
        final = self._out(out), self._lse(lse), self._sinks(call.sinks)
        return (out, lse), inputs, final


class ForwardPass:
    """A forward kernel and its merge, prepared for one form."""

    def __init__(
        self,
        form: AttentionCall,
        chosen: TiledKernel,
        row_tiles: int,
        job_type: type[Structure],
    ) -> None:
        self._sizes = sizes = sizes_of(form)
        self._chosen, self._job_type = chosen, job_type
        self._threads = chosen.tiling.threads
        self._out_result, self._lse_result = _, lse = form.results
        self._arrays = ForwardArrays(form)

        slices = ceil_div(sizes.value_dim, chosen.tiling.value_width)
        self._grid = row_tiles, slices
        self._blocks = sizes.batch * sizes.kv_heads * row_tiles * slices
        self._merge = Kernel("merge.cu", f"merge_splits<{lse.dtype}>")

    def enqueue(
        self,
        queue: LaunchQueue,
        call: AttentionCall,
        keys: int,
        *rest: object,
        packed: bool = False,
    ) -> Results:
        """Each query sees at most `keys` keys. `rest` follows ForwardJob in the job."""
        shape = self._sizes.shape(call.kv.kv_len)
        results, inputs, final = self._arrays.place(queue, call)
        written = final

        batch, heads, q_len, value_dim = self._out_result.shape
        splits = count_key_splits(
            self._blocks, self._chosen.wave_blocks, keys // _FEWEST_KEYS_IN_SPLIT
        )
        if splits > 1:
            rows, acc_dtype = (batch * splits, heads, q_len), self._lse_result.dtype
            parts = queue.workspace(rows, value_dim, acc_dtype)
            written = parts, queue.workspace(rows, 2, acc_dtype), ABSENT

        forward = ForwardJob(*inputs, *written, shape, *self._grid, splits)
        job = self._job_type(forward, *rest)
        blocks, plans = self._blocks * splits, ABSENT
        if packed:
            tile_rows = self._chosen.tiling.rows
            plans, job.plan_blocks = plan_tiles(
                queue, self._sizes, job.scoring.keys, tile_rows, splits
            )
            job.plans, job.batch = plans, batch
            blocks = self._blocks // forward.row_tiles * job.plan_blocks
        queue.launch(self._chosen.kernel, blocks, self._threads, job)
        if splits > 1:
            warps = batch * heads * q_len * ceil_div(value_dim, _MERGE_COLUMNS)
            counts = warps, heads, q_len, value_dim, splits
            job = MergeJob(*written[:2], *final, plans, *counts)
            queue.launch_threads(self._merge, warps * WARP, job)
        return results


@lru_cache(maxsize=1024)
def count_key_splits(blocks: int, wave_blocks: int, pieces: int) -> int:
    """Choose how many blocks share `pieces` times the fewest keys of a split.

    Counting in pieces lets a growing cache reuse the answer for many steps.
    """
    choices = range(2, min(pieces, _MOST_SPLITS) + 1)
    merge_cost = _MERGE_COST_IN_KEYS / max(pieces * _FEWEST_KEYS_IN_SPLIT, 1)
    return count_splits(blocks, wave_blocks, choices, merge_cost)
