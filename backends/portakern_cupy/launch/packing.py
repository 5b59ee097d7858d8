"""Give each sequence of a packed call its own blocks, without reading the ranges."""

from portakern._contract.calls import AttentionCall
from portakern_cupy.jobs import KeyRange, PackingJob, Tensor
from portakern_cupy.launch.operands import Sizes
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

# The grid has blocks for every cut that may be made, and even an idle one takes time.
# This many sequences fill any GPU, so beyond them a few neighbours may share a tile.
CERTAIN_CUTS = 512
_QUERIES_FOR_EACH_CUT = 8

_PLANNER = Kernel("packing.cu", "plan_tiles", 4 * WARP)
_HEADER = 2  # the ints of TilePlan in tile_plan.cuh


def is_packed(call: AttentionCall, keys: KeyRange) -> bool:
    """Say whether tiles should be cut where the ranges of keys part.

    Packed prompts, as in training, have no more keys than queries. Their tiles are
    full and many as they are, and one that holds two sequences does the work of two.
    """
    if not (keys.starts.seq_stride or keys.q_offsets.seq_stride):
        return False
    return call.kv.is_cache or call.kv.kv_len > call.q.shape[2]


def plan_tiles(
    queue: LaunchQueue, sizes: Sizes, keys: KeyRange, tile_rows: int, splits: int
) -> tuple[Tensor, int]:
    """Return the plans, and a bound on the tiles times the splits of each."""
    q_len, group = sizes.q_len, sizes.group
    uncut = ceil_div(q_len * group, tile_rows)
    cuts = min(q_len, max(CERTAIN_CUTS, q_len // _QUERIES_FOR_EACH_CUT))
    plans = queue.workspace((sizes.batch, 1, 1), _HEADER + uncut + cuts + 1, "int32")
    job = PackingJob(plans, keys, q_len, group, tile_rows, cuts, splits)
    queue.launch(_PLANNER, sizes.batch, min(ceil_div(q_len, WARP), WARP) * WARP, job)
    # Rounding the splits up adds less than a block for each tile.
    return plans, uncut + cuts + (uncut * splits if splits > 1 else 0)
