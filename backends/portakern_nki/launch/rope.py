"""Launch the RoPE kernels."""

import numpy as np
from array_api_compat import array_namespace

from portakern._contract.backend import Run
from portakern._contract.calls import Results, RopeCall
from portakern._contract.dtypes import Array
from portakern._contract.key_range import count_from
from portakern_nki.kernels.rope import TILE_WIDTH, qk_norm_rope, rope
from portakern_nki.kernels.tiles import PARTITIONS
from portakern_nki.launch.arrays import (
    MAX_LENGTH,
    cast,
    check_library,
    check_limit,
    check_queries,
    laid_out,
    narrow,
    stored,
    upload,
)
from portakern_nki.launch.program import launch
from portakern_nki.launch.size import check_size, rope_size

MAX_NORM_WIDTH = 14336  # A token's values, squares and weights must fit in SBUF.


def prepare(form: RopeCall) -> Run:
    for x, weight, _ in form.parts:
        check_queries(x)
        if weight is not None:
            check_limit("norm widths", weight.shape[0], MAX_NORM_WIDTH)
    check_limit("RoPE head sizes", form.q.shape[3], TILE_WIDTH)
    return run


def run(call: RopeCall) -> Results:
    check_library(call.q)
    check_limit("table lengths", call.cos.shape[0] * call.cos.shape[1], MAX_LENGTH)
    batch, _, seq, dim = call.q.shape
    xs = tuple(x for x, _, _ in call.parts)
    seq_major = call.seq_major
    # Short sequences would leave partitions idle, so the batch becomes one long one.
    joined = batch > 1 and (seq_major or seq < PARTITIONS)
    check_size(rope_size(call, joined))
    rows = _table_rows(call)
    if joined:
        xs = tuple(x.swapaxes(1, 2).reshape(1, batch * seq, -1, dim) for x in xs)
        rows = array_namespace(rows).broadcast_to(rows, (batch, seq)).reshape(1, -1)
    else:
        xs = tuple(stored(x, seq_major) for x in xs)

    cos, sin = (narrow(t).reshape(-1, t.shape[2]) for t in (call.cos, call.sin))
    weights = [
        None if w is None else narrow(w).reshape(1, -1, dim) for _, w, _ in call.parts
    ]
    flags = call.interleaved, call.inverse, joined or seq_major
    common = cos, sin, rows[..., None], *flags, float(call.eps or 0)
    if len(xs) == 1:
        results = launch(rope, xs[0], weights[0], *common)
    else:
        results = launch(qk_norm_rope, xs[0], xs[1], weights[0], weights[1], *common)

    if not joined:
        return tuple(stored(result, seq_major) for result in results)
    split = (result.reshape(batch, seq, -1, dim).swapaxes(1, 2) for result in results)
    return tuple(laid_out(result, seq_major) for result in split)


def _table_rows(call: RopeCall) -> Array:
    """Number each token's row in the batch's tables laid end to end: (batch|1, seq).

    An offset becomes data too, so that a new one compiles nothing. A bad position
    gets the row past the end, as a gather may do anything with a negative one.
    """
    (tables, length, _), seq = call.cos.shape, call.q.shape[2]
    if call.positions is None and call.offsets is None:
        firsts = np.arange(tables, dtype=np.int32)[:, None] * length + call.offset
        return upload(firsts + np.arange(seq, dtype=np.int32), call.cos)
    xp, rows = array_namespace(call.cos), call.positions
    if rows is None:
        rows = count_from(xp, call.offsets[:, None], call.offset, seq, length)
    return xp.where((rows >= 0) & (rows < length), cast(rows, "int32"), length)
