"""Join attention over disjoint sets of keys, always in the order of the parts."""

import math
from math import inf
from typing import Any

from portakern_numba.jobs import MergeJob, MergeScratch
from portakern_numba.kernels.blocks import Block
from portakern_numba.kernels.rows import BLANK, locate, write_rows
from portakern_numba.kernels.softmax import finish_softmax
from portakern_numba.simd import (
    Pointer,
    fma,
    inline,
    lanes,
    load,
    rebase,
    select,
    splat,
    store,
)
from portakern_numba.simd.matrices import Matrix


@inline
def weigh_parts(scratch: Any, row: int, parts: int) -> None:
    """Each part counts as one key, whose logit is its ``lse`` and the rest of that.

    A row's `weights` come as its ``lse``. The `values` of an empty part become blank.
    """
    weights, values = scratch.weights + row * parts, scratch.values + row * parts
    row_max, row_sum = scratch.row_max + row, scratch.row_sum + row
    row_max[0], row_sum[0] = -inf, 0.0
    for part in range(parts):
        row_max[0] = max(row_max[0], weights[part])
    for part in range(parts):
        if weights[part] == -inf:
            values[part] = BLANK
        else:
            logit = (weights[part] - row_max[0]) + scratch.rests[part]
            weights[part] = math.exp(logit) if logit else 1.0
            row_sum[0] += weights[part]


@inline
def sum_parts(target: Pointer, scratch: Any, row: int, parts: int, width: int) -> None:
    """After `finish_softmax`, write a row. Its values have the dtype of `target`."""
    weights, values = scratch.weights + row * parts, scratch.values + row * parts
    divisor = splat(target, scratch.row_sum[row])
    factor = select(divisor == 0.0, 0.0, 1.0 / divisor)
    for at in range(0, width, lanes(target)):
        total = splat(target, 0.0)
        for part in range(parts):
            if values[part] != BLANK:
                source = rebase(target, values[part]) + at
                total = fma(load(source, width - at), weights[part], total)
        store(target + at, total * factor, width - at)


def merge(job: MergeJob, scratch: MergeScratch, task: int) -> None:
    """Join the results of tasks that split the keys."""
    _, heads, q_len, width = job.out.shape
    batch, head = divmod(task, heads)
    result = scratch.result
    for query in range(q_len):
        for split in range(job.splits):
            part = batch * job.splits + split
            lse = rebase(result, locate(job.part_lse, part, head, query))
            scratch.weights[split], scratch.rests[split] = lse[0], lse[1]
            scratch.values[split] = locate(job.parts, part, head, query)
        block = Block(batch, head, 1, query, 1, 0)
        weigh_parts(scratch, 0, job.splits)
        finish_softmax(job, scratch, block)
        sum_parts(result, scratch, 0, job.splits, width)
        scratch.values[0] = locate(job.out, batch, head, query)
        write_rows(job.out, scratch.values, Matrix(result, 0), 1)
