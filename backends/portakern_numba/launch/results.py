"""Make room for the results of a forward call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from portakern._contract.backend import allocate
from portakern._contract.calls import AttentionCall
from portakern._contract.dtypes import Array, acc_dtype


def prepare_results(
    form: AttentionCall,
) -> Callable[[AttentionCall], tuple[Array, Array]]:
    """Give ``out`` and ``lse``, which has a fourth axis if its rest is wanted."""
    wide, rows = np.dtype(acc_dtype(form.q)), form.q.shape[:3]
    shape = *rows, form.kv.value_dim
    return_lse, return_rest = form.return_lse, form.return_rest
    unrounded = form.unrounded
    empty: Any = np.empty
    if form.seq_major:
        empty = partial(allocate, np.empty, seq_major=True)

    def place(call: AttentionCall) -> tuple[Array, Array]:
        out, lse = call.out, call.lse_out
        if out is None:
            out = empty(shape, wide if unrounded else call.q.dtype)
        if return_rest:
            lse = np.empty((*rows, 2), wide)
        elif return_lse and lse is None:
            lse = np.empty(rows, wide)
        return out, lse

    return place
