"""Turn a call's lists inside out on the device, for the gradients of its keys."""

from portakern_cupy.jobs import (
    ABSENT,
    KeyRange,
    Listings,
    Lists,
    PiecesJob,
    Shape,
    SortJob,
    SparseBackwardJob,
    StartsJob,
    Tensor,
)
from portakern_cupy.launch.operands import Sizes, broadcast, check_length
from portakern_cupy.runtime.gpu import Kernel
from portakern_cupy.runtime.queue import WARP, LaunchQueue, ceil_div

SORT_SEGMENT = 1024  # kSortSegment in listings.cu
MOST_BINS = 256  # kMostBins

_SORT = Kernel("listings.cu", "sort_listings", 4 * MOST_BINS)
_SCAN = Kernel("listings.cu", "scan_counts")
_FIND_STARTS = Kernel("listings.cu", "find_starts")
_SUM_PIECES = Kernel("sparse_sums.cu", "sum_pieces")

_FEWEST_ROWS_IN_PIECE = 128
_BLOCKS_FOR_A_PIECE = 4  # which keeps the pieces' sums smaller than dk and dv


def find_listings(
    queue: LaunchQueue,
    sizes: Sizes,
    main: SparseBackwardJob,
    dtype: str,
    workers: int,
    most_rows: int,
) -> Listings:
    """Sort the slots, and make room for the sums of crowded blocks in `dtype`.

    It takes `workers` to fill the GPU. A piece stands for at most `most_rows` rows of
    queries, if one listing does, and no worker gets twice as many.
    """
    lists, keys = main.lists, main.backward.inputs.scoring.keys
    entries = ceil_div(sizes.q_len, lists.q_block) * lists.slots
    check_length("the number of indices for a key head", entries)
    batch = sizes.batch if lists.indices.batch_stride else 1
    heads = sizes.kv_heads if lists.indices.head_stride else 1
    key_blocks, rows = lists.key_blocks, lists.q_block * sizes.group

    wanted = max(
        key_blocks // _BLOCKS_FOR_A_PIECE,
        ceil_div(workers, sizes.batch * sizes.kv_heads),
    )
    length = max(ceil_div(entries, wanted), ceil_div(_FEWEST_ROWS_IN_PIECE, rows))
    length = max(1, min(length, most_rows // rows))
    listings = Listings(
        _sort(queue, lists, keys, batch, heads, entries),
        _shared_rows(queue, (batch, heads, key_blocks + 1), "int32"),
        piece_length=length,
    )
    threads = batch * heads * (key_blocks + 1)
    job = StartsJob(listings, threads, heads, entries, key_blocks)
    queue.launch_threads(_FIND_STARTS, threads, job)
    if entries > length:
        listings.pieces = ceil_div(entries, length)
        check_length("the keys of shared sums", listings.pieces * lists.k_block)
        parts = sizes.batch, sizes.kv_heads, listings.pieces * lists.k_block
        listings.dk_pieces = queue.workspace(parts, sizes.head_dim, dtype)
        listings.dv_pieces = queue.workspace(parts, sizes.value_dim, dtype)
    return listings


def add_pieces(
    queue: LaunchQueue,
    listings: Listings,
    lists: Lists,
    gradients: tuple[Tensor, Tensor],
    batch: int,
    shape: Shape,
) -> None:
    """Complete dk and dv for the crowded blocks."""
    rows = batch * shape.kv_heads * listings.pieces * lists.k_block
    if threads := rows * (shape.head_dim + shape.value_dim):
        counts = threads, lists.k_block, lists.key_blocks
        job = PiecesJob(listings, *gradients, shape, *counts)
        queue.launch_threads(_SUM_PIECES, threads, job)


def _sort(
    queue: LaunchQueue,
    lists: Lists,
    keys: KeyRange,
    batch: int,
    heads: int,
    entries: int,
) -> Tensor:
    bits = lists.key_blocks.bit_length()
    passes = ceil_div(bits, MOST_BINS.bit_length() - 1)
    digit, segments = ceil_div(bits, passes), ceil_div(entries, SORT_SEGMENT)
    bins, sets = 2**digit, batch * heads
    counts = queue.workspace((batch, heads, bins), segments + 1, "int32")
    buffers = [
        _shared_rows(queue, (batch, heads, entries), "int64")
        for _ in range(min(passes, 2))
    ]
    source = ABSENT
    for n in range(passes):
        target, numbers = buffers[n % 2], (heads, entries, segments, n * digit, bins)
        count = SortJob(lists, keys, source, ABSENT, counts, *numbers)
        queue.launch(_SORT, sets * segments, WARP, count)
        queue.launch(_SCAN, sets * bins, WARP, count)
        move = SortJob(lists, keys, source, target, counts, *numbers)
        queue.launch(_SORT, sets * segments, WARP, move)
        source = target
    return source


def _shared_rows(queue: LaunchQueue, rows: tuple[int, int, int], dtype: str) -> Tensor:
    """Batch rows and heads that share their lists share these too."""
    return broadcast(queue.workspace(rows, 1, dtype), (*rows, 1))
