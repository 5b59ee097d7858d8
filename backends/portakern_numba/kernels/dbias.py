"""Add the logits' gradients to those of a bias."""

from portakern_numba.jobs import BackwardJob, BackwardScratch
from portakern_numba.kernels.blocks import Block, Region, list_rows
from portakern_numba.kernels.tile import cut, transpose
from portakern_numba.simd import (
    Tensor,
    extra,
    lane_sum,
    lanes,
    load,
    rebase,
    store,
)
from portakern_numba.simd.matrices import Matrix


@extra
def add_to_dbias(
    dlogits: Matrix, job: BackwardJob, scratch: BackwardScratch, region: Region
) -> None:
    """Rows that share a row of ``dbias`` add to it in turn."""
    dbias: Tensor = job.dbias
    if not dbias.address:
        return
    (batch, kv_head, group, first, rows, _), count = region.block, region.keys
    copy = batch % job.chains.batch
    if dbias.shape[1] == 1:
        copy = copy * job.chains.kv_heads + kv_head % job.chains.kv_heads
    block = Block(copy, kv_head, group, first, rows, 0)
    list_rows(scratch.dbias_rows, dbias, block, region.first)
    by_row = Matrix(scratch.staging, job.tiling.tile_pitch)
    transpose(by_row, dlogits, count, rows)
    whole, left = count - count % lanes(dlogits.data), count % lanes(dlogits.data)
    for row in range(rows):
        terms = cut(by_row, row, 0).data
        sums, tail = rebase(terms, scratch.dbias_rows[row]), load(terms + whole, left)
        if dbias.step:
            for key in range(0, whole, lanes(terms)):
                store(sums + key, load(sums + key) + load(terms + key))
            if left:
                store(sums + whole, load(sums + whole, left) + tail, left)
        else:  # One number serves all the keys.
            total = tail
            for key in range(0, whole, lanes(terms)):
                total += load(terms + key)
            sums[0] = sums[0] + lane_sum(total)
