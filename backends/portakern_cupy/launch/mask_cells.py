"""Find where a mask hides whole tiles, without the host reading it."""

from portakern._contract.key_range import Band
from portakern_cupy.jobs import ABSENT, MaskCellsJob, Tensor
from portakern_cupy.launch.operands import Sizes, broadcast
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

CELL = 16  # kCell in mask_cells.cuh

_FIND = Kernel("mask_cells.cu", "find_live_cells")
_KEYS_IN_ONE_TILE = 64
_MOST_ENTRIES_FOR_A_PAIR = 16


def find_live_cells(
    queue: LaunchQueue, mask: Tensor, sizes: Sizes, kv_len: int, band: Band
) -> Tensor:
    """Summarise a mask, unless the key range leaves too little to gain by that."""
    if not mask.data or band.width <= _KEYS_IN_ONE_TILE:
        return ABSENT
    batch = sizes.batch if mask.batch_stride else 1
    kv_heads, group = (sizes.kv_heads, sizes.group) if mask.head_stride else (1, 1)
    queries = sizes.q_len if mask.seq_stride else 1
    keys = kv_len if mask.dim_stride else 1
    pairs = sizes.batch * sizes.kv_heads * sizes.group * sizes.q_len * band.width
    if batch * kv_heads * group * queries * keys > _MOST_ENTRIES_FOR_A_PAIR * pairs:
        return ABSENT
    rows = batch, kv_heads, ceil_div(queries, CELL)
    cells = queue.workspace(rows, ceil_div(keys, CELL), "bool")
    cells = broadcast(cells, (batch, kv_heads, queries, keys))
    warps = batch * kv_heads * rows[2] * ceil_div(keys, WARP)
    job = MaskCellsJob(mask, cells, warps, kv_heads, group, queries, keys)
    queue.launch_threads(_FIND, warps * WARP, job)
    return cells
