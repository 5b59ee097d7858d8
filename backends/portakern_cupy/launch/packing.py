"""Give each sequence of a packed call its own blocks, without reading the ranges."""

from portakern_cupy.jobs import KeyRange, PackingJob, Tensor
from portakern_cupy.launch.operands import Sizes
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

# The grid has this many tiles to spare for cuts, and even an idle block takes time.
# So many sequences fill any GPU, and beyond them a block takes several tiles in turn.
SPARE_TILES = 512

_PLANNER = Kernel("packing.cu", "plan_tiles", 4 * WARP)
_HEADER = 2  # the ints of TilePlan in tile_plan.cuh


def is_packed(keys: KeyRange) -> bool:
    """Say whether neighbouring queries may belong to different sequences."""
    return bool(keys.starts.seq_stride or keys.q_offsets.seq_stride)


def plan_tiles(
    queue: LaunchQueue, sizes: Sizes, keys: KeyRange, tile_rows: int, splits: int
) -> tuple[Tensor, int]:
    """Return the plans, and how many blocks should share each plan's work."""
    q_len, group = sizes.q_len, sizes.group
    uncut = ceil_div(q_len * group, tile_rows)
    plans = queue.workspace((sizes.batch, 1, 1), _HEADER + uncut + q_len + 1, "int32")
    job = PackingJob(plans, keys, q_len, group, tile_rows, splits)
    queue.launch(_PLANNER, sizes.batch, min(ceil_div(q_len, WARP), WARP) * WARP, job)
    tiles = uncut + min(q_len, SPARE_TILES)
    # Rounding the splits up adds less than a block for each tile.
    return plans, tiles + (uncut * splits if splits > 1 else 0)
