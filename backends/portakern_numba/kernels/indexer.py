"""Score keys for the lightning indexer, with a key to each lane.

The sum over heads then runs down the columns, and needs no shuffles.
"""

from typing import Any

from portakern_numba.jobs import IndexerJob, ScoreScratch
from portakern_numba.kernels.blocks import Block, list_rows, part_of
from portakern_numba.kernels.key_range import (
    find_ranges,
    overlapping,
    seen_by_any,
    share_of,
)
from portakern_numba.kernels.operands import operand, pack_columns, pack_rows
from portakern_numba.kernels.pages import Keys, list_stored
from portakern_numba.kernels.rows import locate, read_rows
from portakern_numba.kernels.scales import OF_K, stage_stored
from portakern_numba.kernels.tile import (
    cut,
    panel_width,
    prefetching_product,
    rows_of,
    transpose,
)
from portakern_numba.simd import (
    Pointer,
    cancelled,
    doubled,
    fma,
    inline,
    lanes,
    load,
    maximum,
    rebase,
    splat,
    store,
)
from portakern_numba.simd.matrices import Matrix


@inline
def queries_of(job: IndexerJob, unit: int) -> Block:
    """Return a unit of this launch, as a block with one row to each query."""
    q_len, size = job.q.shape[2], job.workspace.shape[1]
    rest, index = divmod(job.first_unit + unit, (q_len + size - 1) // size)
    batch, kv_head = divmod(rest, job.kv.k.shape[1])
    return Block(batch, kv_head, 1, index * size, min(size, q_len - index * size), 0)


@inline
def find_held_ranges(scratch: Any, job: IndexerJob, queries: Block) -> None:
    """The ranges fit the workspace, even if another thread has since changed them."""
    find_ranges(scratch, job, queries)
    room = job.workspace.width - 2 * job.margin
    for row in range(queries.rows):
        scratch.stops[row] = min(scratch.stops[row], scratch.starts[row] + room)


def score(job: IndexerJob, scratch: ScoreScratch, task: int) -> None:
    unit, split = divmod(task, job.splits)
    queries = queries_of(job, unit)
    find_held_ranges(scratch, job, queries)
    row = 0
    while row < queries.rows:  # Packed sequences go one by one.
        sequence = part_of(queries, row, overlapping(scratch, row, queries.rows))
        start, stop = seen_by_any(scratch, sequence, 0, job.band.stop)
        start, stop = share_of(start, stop, split, job.splits)
        if start < stop:
            _score_sequence(job, scratch, unit, sequence, start, stop)
        row += sequence.rows


@inline
def _score_sequence(
    job: IndexerJob,
    scratch: ScoreScratch,
    unit: int,
    queries: Block,
    start: int,
    stop: int,
) -> None:
    kv, group = job.kv, job.q.shape[1] // job.kv.k.shape[1]
    batch, kv_head, _, first_query, count, _ = queries
    block = Block(batch, kv_head, group, first_query * group, count * group, 0)
    rows, head_dim = Matrix(scratch.queries, job.pitch), job.q.width
    list_rows(scratch.addresses, job.q, block, 0)
    read_rows(rows, job.q, scratch.addresses, block.rows, head_dim)
    pack_columns(scratch, rows, block.rows, head_dim)
    list_rows(scratch.addresses, job.weights, block, 0)
    weights = Matrix(scratch.weights, lanes(scratch.weights))
    read_rows(weights, job.weights, scratch.addresses, block.rows, 1)

    width = panel_width(scratch.keys)
    staged, keys = Matrix(scratch.staging, job.pitch), Matrix(scratch.keys, width)
    products, addresses = Matrix(scratch.products, width), scratch.addresses
    run = Keys(block, start, min(width, stop - start), rebase(addresses, 0))
    list_stored(addresses, kv.k, kv, run)
    for first in range(start, stop, width):
        if cancelled(scratch):
            return
        key_count = run.length
        stage_stored(staged, addresses, kv, scratch, run, OF_K)
        transpose(keys, staged, key_count, head_dim)
        pack_rows(scratch, keys, head_dim, key_count)
        run = Keys(block, first + width, min(width, stop - first - width), run.chosen)
        list_stored(addresses, kv.k, kv, run)
        for query in range(0, count, job.queries_at_once):
            some = part_of(queries, query, job.queries_at_once)
            shape = some.rows * group, head_dim, key_count
            upcoming = rows_of(kv.k, addresses, 0 if query else run.length)
            heads, packed = cut(rows, query * group, 0), operand(scratch, keys, 1.0)
            prefetching_product(products, heads, packed, shape, False, upcoming)
            for n in range(some.rows):
                row = some.scratch_row + n
                column = first - scratch.starts[row]
                if column <= -key_count or first >= scratch.stops[row]:
                    continue
                place = locate(job.workspace, unit, row, job.margin + column)
                scores = doubled(rebase(keys.data, place))
                factors = cut(weights, (query + n) * group, 0)
                _sum_heads(
                    scores, cut(products, n * group, 0), factors, group, key_count
                )


@inline
def _sum_heads(
    scores: Pointer, products: Matrix, weights: Matrix, group: int, count: int
) -> None:
    for key in range(0, count, lanes(scores)):
        # Two chains, because an FMA takes longer to finish than to start.
        total = other = splat(scores, 0.0)
        for head in range(group):
            relu = maximum(0.0, load(doubled(cut(products, head, key).data)))
            total, other = other, fma(relu, cut(weights, head, 0).data[0], total)
        store(scores + key, total + other, count - key)
