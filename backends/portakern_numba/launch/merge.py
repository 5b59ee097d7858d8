"""Plan and launch ``merge_attention``."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from portakern._contract.backend import allocate
from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import Spec
from portakern_numba.jobs import PartsScratch
from portakern_numba.launch.planning import ceil_div, precision_of
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_TASK_ELEMENTS = 1 << 15
_WORK_PER_ELEMENT = 8
_ELEMENTS_PER_ROW = 64  # Finding a row and its weight costs about as much as these.

_Run = Callable[[Results, Array | None], Results]


def merge_parts(
    outs: Results, lses: Results, sinks: Array | None, seq_major: bool
) -> Results:
    """Return ``(out, lse)``, or decline.

    `outs` share a dtype and a shape, with any number of batch axes. `lses` and `sinks`
    have the accumulation dtype.
    """
    run = _prepare(outs[0].shape, outs[0].dtype, len(outs), seq_major)
    # The kernel reads their strides without the GIL, so no other thread may hold them.
    return run(tuple(map(np.ndarray.view, outs + lses)), sinks)


@lru_cache(maxsize=256)
def _prepare(shape: tuple[int, ...], dtype: Any, parts: int, seq_major: bool) -> _Run:
    *batch, heads, q_len, width = shape
    precision = precision_of(Spec(shape, dtype.name))
    kernel = load_kernel("merge_parts.merge", precision.acc_dtype, dtype.name)
    folded, acc_dtype = (
        (prod(batch), heads, q_len, width),
        np.dtype(precision.acc_dtype),
    )
    per_row = (width + _ELEMENTS_PER_ROW) * (parts + 1)
    rows = ceil_div(_TASK_ELEMENTS, per_row)
    # Follow the result's memory, unless a head has too few queries to fill a task.
    group = max(heads, 1) if seq_major or q_len < rows else 1
    blocks = ceil_div(group * q_len, rows)
    sizes = parts, len(batch), group, rows, blocks
    scratch = PartsScratch(
        values=rows * parts,
        weights=rows * parts,
        rests=parts,
        steps=parts,
        staging=parts * width,
        addresses=rows,
        row_max=rows,
        row_sum=rows,
    )
    tasks = folded[0] * heads // group * blocks
    work = prod(shape[:-1]) * per_row * _WORK_PER_ELEMENT

    def run(arrays: Results, sinks: Array | None) -> Results:
        out = allocate(np.empty, folded, dtype, seq_major)
        lse = np.empty(folded[:3], acc_dtype)
        # A plain tuple in the order of PartsJob, which is faster to build.
        launch(kernel, (id(arrays), *sizes, sinks, out, lse), scratch, tasks, work)
        if len(batch) > 1:
            return out.reshape(shape), lse.reshape(shape[:-1])
        return out, lse

    return run
