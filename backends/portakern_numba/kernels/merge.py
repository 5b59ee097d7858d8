"""Join attention over disjoint sets of keys, always in the order of the parts."""

import math
from collections.abc import Callable
from math import inf
from typing import Any

from portakern_numba.jobs import MergeJob, MergeScratch
from portakern_numba.kernels.blocks import Block
from portakern_numba.kernels.rows import locate
from portakern_numba.kernels.softmax import finish_rows
from portakern_numba.kernels.tile import fill
from portakern_numba.simd import Pointer, fma, inline, lanes, load, rebase, store
from portakern_numba.simd.matrices import Matrix

Place = tuple[int, int, int]  # a batch row, a head and a query


def joining(read_part: Callable[..., Any]) -> Callable[..., None]:
    """Make the function that sums one row, for `finish_rows` to finish.

    Each part counts as one key, whose logit is its ``lse`` and the rest of that.
    ``read_part(job, scratch, part, place)`` gives those two, and points at its values.
    """

    def join_row(
        result: Pointer, job: Any, scratch: Any, row: int, place: Place, parts: int
    ) -> None:
        row_max, row_sum, width = (
            scratch.row_max + row,
            scratch.row_sum + row,
            job.out.width,
        )
        row_max[0], row_sum[0] = -inf, 0.0
        fill(result, width, 0.0)
        for part in range(parts):
            row_max[0] = max(row_max[0], read_part(job, scratch, part, place)[0])
        for part in range(parts):
            lse, rest, values = read_part(job, scratch, part, place)
            if lse == -inf:
                continue
            weight = math.exp((lse - row_max[0]) + rest)
            row_sum[0] += weight
            for at in range(0, width, lanes(result)):
                store(
                    result + at,
                    fma(load(values + at, width - at), weight, load(result + at)),
                )

    return inline(join_row)


@inline
def _read_split(
    job: MergeJob, scratch: MergeScratch, split: int, place: Place
) -> tuple[float, float, Pointer]:
    batch, head, query = place
    part, like = batch * job.splits + split, scratch.result
    lse = rebase(like, locate(job.part_lse, part, head, query))
    return lse[0], lse[1], rebase(like, locate(job.parts, part, head, query))


_join_row = joining(_read_split)


def merge(job: MergeJob, scratch: MergeScratch, task: int) -> None:
    """Join the results of tasks that split the keys."""
    batch, head = divmod(task, job.out.shape[1])
    result = scratch.result
    for query in range(job.out.shape[2]):
        _join_row(result, job, scratch, 0, (batch, head, query), job.splits)
        finish_rows(Matrix(result, 0), job, scratch, Block(batch, head, 1, query, 1, 0))
