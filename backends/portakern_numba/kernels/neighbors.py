"""Sparse attention where too few rows share a list to fill a tile, as on a grid."""

from portakern_numba.jobs import NeighborJob, NeighborScratch
from portakern_numba.kernels.blocks import Block, read_block
from portakern_numba.kernels.listed_products import add_from_listed
from portakern_numba.kernels.patches import Patch, first_block, list_patch, score_patch
from portakern_numba.kernels.softmax import begin_rows, finish_rows, weigh_row
from portakern_numba.kernels.tile import cut, fill
from portakern_numba.simd import cancelled, inline
from portakern_numba.simd.matrices import Matrix


def attend(job: NeighborJob, scratch: NeighborScratch, task: int) -> None:
    chain, number = divmod(task, job.patching.blocks)
    batch, kv_head, group, row, rows, _ = first_block(job, chain, number)
    stop = row + rows
    while row < stop and not cancelled(scratch):
        patch = list_patch(
            job, scratch, Block(batch, kv_head, group, row, stop - row, 0), 0
        )
        for head in range(kv_head, kv_head + job.patching.heads):
            block = Block(batch, head, group, row, patch.lists.rows, 0)
            _attend_block(job, scratch, block, patch)
        row += patch.lists.rows


@inline
def _attend_block(
    job: NeighborJob, scratch: NeighborScratch, block: Block, patch: Patch
) -> None:
    """`patch` is that of the first run. With several, any union has room."""
    patching, width = job.patching, job.kv.v.width
    queries = Matrix(scratch.queries, patching.pitch)
    result = Matrix(scratch.result, patching.pitch)
    scores = Matrix(scratch.scores, patching.slot_pitch)
    begin_rows(scratch, block.rows, 0.0)
    fill(result.data, block.rows * result.pitch, 0.0)
    read_block(queries, job.q, block, scratch.addresses, job.scoring.scale)
    for run in range(patching.runs):
        if cancelled(scratch):
            return
        if run:
            patch = list_patch(job, scratch, block, run * patching.slots)
        lists = score_patch(job, scratch, block, patch)
        for row in range(block.rows):
            logits, sums = cut(scores, row, 0).data, cut(result, row, 0).data
            weigh_row(logits, max(1, lists.counts[row]), sums, width, scratch, row)
        add_from_listed(result, scratch.values, scores, lists, width)
    finish_rows(result, job, scratch, block)
