"""Join the results of tasks that split the keys, always in the same order."""

import math
from math import inf

from portakern_numba.jobs import MergeJob, MergeScratch
from portakern_numba.kernels.blocks import Block
from portakern_numba.kernels.rows import locate
from portakern_numba.kernels.softmax import begin_rows, finish_rows
from portakern_numba.kernels.tile import fill
from portakern_numba.simd import fma, lanes, load, rebase, store
from portakern_numba.simd.matrices import Matrix


def merge(job: MergeJob, scratch: MergeScratch, task: int) -> None:
    """Each part counts as one key, whose logit is its ``lse`` and the rest of that."""
    _, heads, q_len, width = job.out.shape
    batch, head = divmod(task, heads)
    result = scratch.result
    for query in range(q_len):
        begin_rows(scratch, 1, 0.0)
        fill(result, width, 0.0)
        parts = range(batch * job.splits, (batch + 1) * job.splits)
        for part in parts:
            lse = rebase(result, locate(job.part_lse, part, head, query))
            scratch.row_max[0] = max(scratch.row_max[0], lse[0])
        for part in parts:
            lse = rebase(result, locate(job.part_lse, part, head, query))
            if lse[0] == -inf:
                continue
            weight = math.exp((lse[0] - scratch.row_max[0]) + lse[1])
            scratch.row_sum[0] += weight
            values = rebase(result, locate(job.parts, part, head, query))
            for at in range(0, width, lanes(result)):
                store(
                    result + at,
                    fma(load(values + at, width - at), weight, load(result + at)),
                )
        finish_rows(Matrix(result, 0), job, scratch, Block(batch, head, 1, query, 1, 0))
