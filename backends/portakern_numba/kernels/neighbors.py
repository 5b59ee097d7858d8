"""Sparse attention where too few rows share a list to fill a tile, as on a grid."""

from portakern_numba.jobs import NeighborJob, NeighborScratch
from portakern_numba.kernels.blocks import later_head, read_block
from portakern_numba.kernels.listed_products import add_from_listed
from portakern_numba.kernels.patches import first_block, list_patch, score_patch
from portakern_numba.kernels.softmax import begin_rows, finish_rows, weigh_row
from portakern_numba.kernels.tile import cut, fill
from portakern_numba.simd import cancelled
from portakern_numba.simd.matrices import Matrix


def attend(job: NeighborJob, scratch: NeighborScratch, task: int) -> None:
    patching, width = job.patching, job.kv.v.width
    chain, number = divmod(task, patching.blocks)
    first = first_block(job, chain, number)
    queries = Matrix(scratch.queries, patching.pitch)
    result = Matrix(scratch.result, patching.pitch)
    scores = Matrix(scratch.scores, patching.slot_pitch)
    patch = list_patch(job, scratch, first, 0)
    for head in range(patching.heads):
        block = later_head(first, head, 0)
        begin_rows(scratch, block.rows, 0.0)
        fill(result.data, block.rows * result.pitch, 0.0)
        read_block(queries, job.q, block, scratch.addresses, job.scoring.scale)
        for slot in range(0, patching.runs * patching.slots, patching.slots):
            if cancelled(scratch):
                return
            if slot != patch.first:
                patch = list_patch(job, scratch, block, slot)
            lists = score_patch(job, scratch, block, patch)
            for row in range(block.rows):
                logits, sums = cut(scores, row, 0).data, cut(result, row, 0).data
                weigh_row(logits, max(1, lists.counts[row]), sums, width, scratch, row)
            add_from_listed(result, scratch.values, scores, lists, width)
        finish_rows(result, job, scratch, block)
