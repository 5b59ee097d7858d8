"""Attention's gradients, in five products per tile.

To keep many cores busy on few heads, a head's blocks of rows and its tiles of keys
are each divided among ``splits`` splits, and the kernel runs that many rounds. In
each, task ``i`` pairs split ``i`` of the rows with split ``i + round`` of the keys.
No two tasks then add to the same gradient, the order of the additions is fixed, and
no partial copies are needed.

With lists, a block's rows share one, and a round takes those of its keys that lie in
the round's tiles.

Heads that add to the same part of ``dbias`` are *chained*: one task takes them in turn.
"""

from math import nan

from portakern_numba.jobs import (
    CLOSE_FOR_ROWS,
    CLOSE_STRIDE,
    BackwardJob,
    BackwardScratch,
    Gradient,
)
from portakern_numba.kernels.addends import read_addends
from portakern_numba.kernels.blocks import (
    Block,
    Region,
    block_at,
    count_blocks,
    list_keys,
    list_rows,
    listed,
    part_of,
    read_block,
)
from portakern_numba.kernels.dbias import add_to_dbias
from portakern_numba.kernels.dropout import draw, drop, kept_factor
from portakern_numba.kernels.gradients import (
    add_rows,
    key_sums,
    read_statistics,
    through_softmax,
)
from portakern_numba.kernels.key_range import find_ranges, seen_by_any
from portakern_numba.kernels.lists import (
    Share,
    Walk,
    chosen_keys,
    follow_list,
    sharing_queries,
)
from portakern_numba.kernels.operands import (
    begin_tile,
    by_channel,
    early_factor,
    operand,
    pack_columns,
    pack_rows,
    packed_copy,
    packed_row,
    round_as_packed,
    stage_if_far,
)
from portakern_numba.kernels.pages import Keys, list_stored
from portakern_numba.kernels.rows import write_rows
from portakern_numba.kernels.scores import only_seen, to_logits
from portakern_numba.kernels.tasks import tile_at
from portakern_numba.kernels.tile import (
    cut,
    fill,
    is_finite,
    panel_at,
    panel_width,
    prefetching_product,
    product,
    rows_of,
    transpose,
)
from portakern_numba.simd import (
    Pointer,
    Tensor,
    address_of,
    cancelled,
    extra,
    inline,
    lanes,
    load,
    rebase,
    routine,
    select,
    store,
    stored_pointer,
)
from portakern_numba.simd.matrices import Matrix, Rows
from portakern_numba.simd.prefetching import Upcoming


def differentiate(job: BackwardJob, scratch: BackwardScratch, task: int) -> None:
    chains = job.chains
    batch, kv_heads, _, _ = job.kv.k.shape
    chain, split = divmod(task, job.tiling.splits)
    row, kv_head = divmod(chain, chains.kv_heads)
    group = job.q.shape[1] // kv_heads
    while row < batch and not cancelled(scratch):
        head = Block(row, kv_head, group, 0, group * job.q.shape[2], 0)
        _differentiate_head(job, scratch, head, split)
        kv_head += chains.kv_heads
        if kv_head >= kv_heads:
            row, kv_head = row + chains.batch, kv_head % chains.kv_heads


@inline
def _differentiate_head(
    job: BackwardJob, scratch: BackwardScratch, head: Block, split: int
) -> None:
    tiling, kv_len = job.tiling, job.kv.k.shape[2]
    batch, kv_head, group, _, rows, _ = head
    key_split, stride = (split + job.round) % tiling.splits, tiling.splits * tiling.keys
    tiles = range(key_split * tiling.keys, kv_len, stride)

    fill(scratch.zeros, job.kv.k.width, 0.0)
    if job.round == 0:
        for first in tiles:
            _clear_keys(job.dk, scratch, head, first, min(tiling.keys, kv_len - first))
            _clear_keys(job.dv, scratch, head, first, min(tiling.keys, kv_len - first))
    run = group * sharing_queries(job.q.shape[2], job)
    blocks = count_blocks(rows, run, tiling.rows)
    for number in range(split, blocks, tiling.splits):
        if cancelled(scratch):
            return
        row, length = block_at(number, rows, run, tiling.rows)
        block = Block(batch, kv_head, group, row, length, 0)
        row, length = block_at(number + tiling.splits, rows, run, tiling.rows)
        length *= number + tiling.splits < blocks
        following = Block(batch, kv_head, group, row, length, 0)
        share = Share(key_split, tiling.splits)
        _differentiate_block(job, scratch, block, share, following)
    if job.round == tiling.splits - 1:
        for first in tiles:
            _write_keys(job.dk, scratch, head, first, min(tiling.keys, kv_len - first))
            _write_keys(job.dv, scratch, head, first, min(tiling.keys, kv_len - first))


@inline
def _differentiate_block(
    job: BackwardJob,
    scratch: BackwardScratch,
    block: Block,
    tiles: Share,
    following: Block,
) -> None:
    size = job.tiling.keys
    find_ranges(scratch, job, block)
    start, stop = seen_by_any(scratch, block, 0, job.kv.k.shape[2])
    stride = size if address_of(chosen_keys(job, scratch)) else size * tiles.parts
    start = tiles.part * size + max(0, start - tiles.part * size) // stride * stride
    start, stop, overshot = follow_list(
        Walk(start, stop, False), job, scratch, block, Share(0, 1), tiles
    )
    if start >= stop and 0 < job.round < tiles.parts - 1:
        return
    tainted = _begin_block(job, scratch, block, nan if overshot else 0.0)
    for first in range(start, stop, stride):
        if cancelled(scratch):
            return
        if first + stride < stop:
            next_tile = tile_at(job, scratch, block, first + stride, stop)
            ahead = _upcoming_keys(job, scratch, next_tile)
        else:
            ahead = _upcoming_rows(job, scratch, following)
        _differentiate_tile(job, scratch, block, first, tainted, ahead)
    _finish_block(job, scratch, block)


@inline
def _upcoming_keys(
    job: BackwardJob, scratch: BackwardScratch, tile: Keys
) -> tuple[Upcoming, Upcoming]:
    of_k, of_v = scratch.upcoming, scratch.upcoming + job.tiling.tile_pitch
    list_stored(of_k, job.kv.k, job.kv, tile)
    list_stored(of_v, job.kv.v, job.kv, tile)
    return rows_of(job.kv.k, of_k, tile.length), rows_of(job.kv.v, of_v, tile.length)


@inline
def _upcoming_rows(
    job: BackwardJob, scratch: BackwardScratch, block: Block
) -> tuple[Upcoming, Upcoming]:
    of_q, rows = scratch.upcoming, block.rows
    list_rows(of_q, job.q, block, 0)
    list_rows(of_q + rows, job.dout, block, 0)
    list_rows(of_q + 2 * rows, job.result, block, 0)
    return rows_of(job.q, of_q, rows), rows_of(job.dout, of_q + rows, 2 * rows)


@routine
def _begin_block(
    job: BackwardJob, scratch: BackwardScratch, block: Block, initial: float
) -> bool:
    """Load a block's rows in both layouts. Say whether any is not finite.

    ``dq`` begins as `initial`: zero, or NaN after a bad index.
    """
    tiling, addresses = job.tiling, scratch.addresses
    queries = Matrix(scratch.query_rows, tiling.key_pitch)
    douts = Matrix(scratch.dout_rows, tiling.value_pitch)
    read_block(
        queries, job.q, block, addresses, early_factor(scratch, job.scoring.scale)
    )
    read_block(douts, job.dout, block, addresses, 1.0)
    # The two terms of a logit's gradient cancel only if they share their dout.
    round_as_packed(scratch, douts, block.rows, job.kv.v.width)
    _pack_panels(scratch.queries, queries, scratch, block, job.q.width)
    _pack_panels(scratch.douts, douts, scratch, block, job.kv.v.width)
    padded = block.rows + -block.rows % panel_width(scratch.queries)
    fill(scratch.dqueries, padded * tiling.key_pitch, initial)
    fill(scratch.seeing, padded, initial)

    results = Matrix(scratch.staging, tiling.value_pitch)
    for first in range(0, block.rows, panel_width(scratch.queries)):
        panel = part_of(block, first, panel_width(scratch.queries))
        read_statistics(job, scratch, panel, cut(douts, first, 0), results)
    tainted = not (
        is_finite(listed(addresses, queries, block.rows), block.rows, job.q.width)
        and is_finite(listed(addresses, douts, block.rows), block.rows, job.kv.v.width)
    )
    pack_rows(scratch, queries, block.rows, job.q.width)
    pack_rows(scratch, douts, block.rows, job.kv.v.width)
    return tainted


@routine
def _pack_panels(
    panels: Pointer, source: Matrix, scratch: BackwardScratch, block: Block, width: int
) -> None:
    """Turn a block's rows into columns of panels: one row to each lane."""
    for row in range(0, block.rows, panel_width(panels)):
        rows = min(panel_width(panels), block.rows - row)
        panel = panel_at(panels, row, source.pitch)
        transpose(panel, cut(source, row, 0), rows, width)
        pack_rows(scratch, panel, width, rows)


@routine
def _differentiate_tile(
    job: BackwardJob,
    scratch: BackwardScratch,
    block: Block,
    first: int,
    tainted: bool,
    ahead: tuple[Upcoming, Upcoming],
) -> None:
    """The last two products prefetch what is `ahead`."""
    tiling, width = job.tiling, panel_width(scratch.queries)
    first, stop = seen_by_any(scratch, block, first, first + tiling.keys)
    count = stop - first
    keys = Matrix(scratch.keys, tiling.key_pitch)
    values = Matrix(scratch.values, tiling.value_pitch)
    tile = Keys(block, first, count, chosen_keys(job, scratch))
    list_stored(scratch.key_rows, job.kv.k, job.kv, tile)
    list_stored(scratch.value_rows, job.kv.v, job.kv, tile)
    stage_if_far(scratch, keys, job.kv.k, scratch.key_rows, count, CLOSE_STRIDE)
    stage_if_far(scratch, values, job.kv.v, scratch.value_rows, count, CLOSE_FOR_ROWS)
    begin_tile(scratch)

    finite = False  # The keys are known to be.

    low, high = block.rows, 0  # the rows that see any of these keys
    for row in range(0, block.rows, width):
        panel = part_of(block, row, width)
        sees, finite = _differentiate_panel(job, scratch, panel, (first, stop), finite)
        if sees:
            low, high = min(low, row), row + panel.rows
    if low >= high:
        return
    seeing = part_of(block, low, high - low)
    # Tainted rows are read anew for each tile, and so begin at the top.
    top, scale = 0 if tainted else packed_row(scratch, low), job.scoring.scale
    queries = cut(Matrix(scratch.query_rows, tiling.key_pitch), top, 0)
    douts = cut(Matrix(scratch.dout_rows, tiling.value_pitch), top, 0)
    if tainted:
        _read_seeing(queries, job.q, scratch, seeing, early_factor(scratch, scale))
        _read_seeing(douts, job.dout, scratch, seeing, 1.0)
    weights = Matrix(scratch.weights + low, job.block_pitch)
    dscores = Matrix(scratch.dscores + low, job.block_pitch)
    of_dout, of_q = operand(scratch, douts, 1.0), operand(scratch, queries, scale)
    depth = seeing.rows
    _add_to_keys(
        job.dv, job, scratch, tile, (weights, of_dout, depth), values, ahead[0]
    )
    _add_to_keys(job.dk, job, scratch, tile, (dscores, of_q, depth), keys, ahead[1])


@inline
def _add_to_keys(
    gradient: Gradient,
    job: BackwardJob,
    scratch: BackwardScratch,
    tile: Keys,
    factors: tuple[Matrix, Matrix, int],
    spare: Matrix,
    upcoming: Upcoming,
) -> None:
    """Add a product of some depth to a tile's sums, through `spare` if it is listed."""
    left, right, depth = factors
    pack_columns(scratch, left, tile.length, depth)
    is_run, width = not address_of(tile.chosen), gradient.sums.width
    sums = key_sums(gradient, scratch, tile.block, tile.first) if is_run else spare
    prefetching_product(
        sums, left, right, (tile.length, depth, width), is_run, upcoming
    )
    _add_to_listed(spare, gradient, job, scratch, tile)


@extra
def _add_to_listed(
    terms: Matrix,
    gradient: Gradient,
    job: BackwardJob,
    scratch: BackwardScratch,
    tile: Keys,
) -> None:
    if address_of(tile.chosen):
        list_stored(scratch.addresses, gradient.sums, job.kv, tile)
        add_rows(scratch.addresses, terms, tile.length, gradient.sums.width)


@inline
def _differentiate_panel(
    job: BackwardJob,
    scratch: BackwardScratch,
    panel: Block,
    tile: tuple[int, int],
    finite: bool,
) -> tuple[bool, bool]:
    """Fill a panel's columns of the weights and ``dscores``, and add to its ``dq``.

    Say whether it sees any key, and pass `finite` on.
    """
    tiling = job.tiling
    first, stop = seen_by_any(scratch, panel, tile[0], tile[1])
    count, skipped = stop - first, first - tile[0]
    region = Region(panel, first, count, False, False)
    addends = read_addends(job, scratch, region)
    if addends.hide_all:
        count = 0
    weights = Matrix(scratch.weights + panel.scratch_row, job.block_pitch)
    dscores = Matrix(scratch.dscores + panel.scratch_row, job.block_pitch)
    if count < tile[1] - tile[0]:
        for key in range(tile[1] - tile[0]):
            fill(cut(weights, key, 0).data, panel.rows, 0.0)
            fill(cut(dscores, key, 0).data, panel.rows, 0.0)
    if count == 0:
        return False, finite

    weights, dscores = cut(weights, skipped, 0), cut(dscores, skipped, 0)
    key_rows = scratch.key_rows + skipped
    keys, values = (
        Rows(weights.data, key_rows),
        Rows(weights.data, scratch.value_rows + skipped),
    )
    queries = panel_at(scratch.queries, panel.scratch_row, tiling.key_pitch)
    scaled = operand(scratch, queries, job.scoring.scale)
    product(weights, keys, scaled, (count, job.q.width, panel.rows), False)
    cap_gradients = Matrix(scratch.cap_gradients, panel_width(scratch.cap_gradients))
    if to_logits(weights, job, scratch, region, addends, cap_gradients):
        every = Rows(stored_pointer(scratch), scratch.key_rows)
        finite = finite or is_finite(every, tile[1] - tile[0], job.kv.k.width)
        if not finite:
            key_rows = only_seen(scratch, key_rows, weights, region)

    douts = panel_at(scratch.douts, panel.scratch_row, tiling.value_pitch)
    shape = count, job.kv.v.width, panel.rows
    product(dscores, values, operand(scratch, douts, 1.0), shape, False)
    draws, factor = draw(weights, job, scratch, region), kept_factor(1.0, job)
    drop(dscores, job, draws, region, factor)
    _through_softmax(weights, dscores, scratch, panel, count)
    drop(weights, job, draws, region, factor)
    add_to_dbias(dscores, job, scratch, region)
    _through_cap(dscores, job, cap_gradients, region)
    dqueries = panel_at(scratch.dqueries, panel.scratch_row, tiling.key_pitch)
    channels = by_channel(scratch, key_rows, count, job.q.width, tiling.key_pitch)
    packed = packed_copy(scratch, dscores, count, panel.rows)
    product(dqueries, channels, packed, (job.q.width, count, panel.rows), True)
    return True, finite


@routine
def _through_softmax(
    logits: Matrix, dweights: Matrix, scratch: BackwardScratch, panel: Block, count: int
) -> None:
    """Turn logits into weights, and the weights' gradients into the logits'."""
    for lane in range(0, panel.rows, lanes(logits.data)):
        scratch_row = panel.scratch_row + lane
        lse, delta = load(scratch.lse + scratch_row), load(scratch.delta + scratch_row)
        seeing = load(scratch.seeing + scratch_row)
        for key in range(count):
            at, gradient_at = cut(logits, key, lane).data, cut(dweights, key, lane).data
            hidden = through_softmax(at, gradient_at, lse, delta)
            seeing = select(hidden, seeing, 1.0)
        store(scratch.seeing + scratch_row, seeing)


@extra
def _through_cap(
    dlogits: Matrix, job: BackwardJob, cap_gradients: Matrix, region: Region
) -> None:
    if not job.scoring.softcap:
        return
    for lane in range(0, region.block.rows, lanes(dlogits.data)):
        for key in range(region.keys):
            at, factors = (
                cut(dlogits, key, lane).data,
                cut(cap_gradients, key, lane).data,
            )
            # The factor of a hidden key may be NaN.
            store(at, select(load(at) == 0.0, 0.0, load(at) * load(factors)))


@inline
def _read_seeing(
    target: Matrix,
    tensor: Tensor,
    scratch: BackwardScratch,
    block: Block,
    factor: float,
) -> None:
    """Read rows again, with zeros for those that have seen no key: they may be NaN."""
    read_block(target, tensor, block, scratch.addresses, factor)
    for row in range(block.rows):
        if not scratch.seeing[block.scratch_row + row]:
            fill(cut(target, row, 0).data, tensor.width, 0.0)
    pack_rows(scratch, target, block.rows, tensor.width)


@routine
def _finish_block(job: BackwardJob, scratch: BackwardScratch, block: Block) -> None:
    """Add a block's share to ``dq``, and narrow it to its dtype in the last round."""
    rows, width = (
        Matrix(scratch.staging, job.tiling.key_pitch),
        panel_width(scratch.staging),
    )
    rounded: Tensor = job.dq.rounded
    is_final = rounded.address and job.round == job.tiling.splits - 1
    for first in range(0, block.rows, width):
        panel = part_of(block, first, width)
        transpose(
            rows, panel_at(scratch.dqueries, first, rows.pitch), job.q.width, panel.rows
        )
        list_rows(scratch.addresses, job.dq.sums, panel, 0)
        for row in range(panel.rows):
            share, sums = (
                cut(rows, row, 0).data,
                rebase(rows.data, scratch.addresses[row]),
            )
            if not scratch.seeing[first + row]:
                fill(share, job.q.width, 0.0)
            for at in range(0, job.q.width, lanes(share)):
                total = load(share + at) * job.scoring.scale
                if job.round:
                    total += load(sums + at)
                store((share if is_final else sums) + at, total)
        if is_final:
            list_rows(scratch.addresses, rounded, panel, 0)
            write_rows(rounded, scratch.addresses, rows, panel.rows)


@inline
def _clear_keys(
    gradient: Gradient, scratch: BackwardScratch, head: Block, first: int, count: int
) -> None:
    sums = key_sums(gradient, scratch, head, first)
    for key in range(count):
        fill(cut(sums, key, 0).data, gradient.sums.width, 0.0)


@inline
def _write_keys(
    gradient: Gradient, scratch: BackwardScratch, head: Block, first: int, count: int
) -> None:
    rounded: Tensor = gradient.rounded
    if rounded.address:
        list_keys(scratch.key_rows, rounded, head, first, count)
        write_rows(
            rounded, scratch.key_rows, key_sums(gradient, scratch, head, first), count
        )
