"""The steps that both backward kernels take."""

from math import inf
from typing import Any

from portakern_numba.jobs import Gradient
from portakern_numba.kernels.blocks import Block, list_rows, read_block
from portakern_numba.kernels.rows import locate
from portakern_numba.kernels.tile import cut, fill
from portakern_numba.simd import (
    Pointer,
    Tensor,
    Vector,
    exp,
    fma,
    inline,
    lane_sum,
    lanes,
    load,
    minimum,
    prefetch,
    rebase,
    routine,
    select,
    splat,
    store,
)
from portakern_numba.simd.matrices import Matrix

_ROWS_AHEAD = 8


@inline
def read_statistics(
    job: Any, scratch: Any, block: Block, douts: Matrix, results: Matrix
) -> None:
    """Give rows their ``lse``, and their ``delta``: ``result . dout - dlse``.

    `douts` holds those rows, and `results` is room for as many.
    """
    lse, delta = scratch.lse + block.scratch_row, scratch.delta + block.scratch_row
    _read_per_row(lse, job.lse, block, scratch.addresses)
    _read_per_row(delta, job.dlse, block, scratch.addresses)
    read_block(results, job.result, block, scratch.addresses, 1.0)
    for row in range(block.rows):
        out, dout = cut(results, row, 0).data, cut(douts, row, 0).data
        dots = splat(out, 0.0)
        for at in range(0, job.kv.v.width, lanes(out)):
            dots = fma(load(out + at), load(dout + at), dots)
        delta[row] = lane_sum(dots) - delta[row]


@inline
def _read_per_row(
    target: Pointer, tensor: Tensor, block: Block, addresses: Pointer
) -> None:
    fill(target, block.rows, 0.0)
    if tensor.address:
        list_rows(addresses, tensor, block, 0)
        for row in range(block.rows):
            target[row] = rebase(target, addresses[row])[0]


@inline
def through_softmax(
    logits: Pointer, dweights: Pointer, lse: Vector, delta: Vector
) -> Vector:
    """Turn logits into weights, and the weights' gradients into the logits'.

    Say which lanes are hidden.
    """
    hidden = load(logits) == -inf
    # Rounding of a huge lse must not lift a weight above 1.
    weights = exp(minimum(0.0, load(logits) - lse))
    store(logits, select(hidden, 0.0, weights))
    store(dweights, select(hidden, 0.0, weights * (load(dweights) - delta)))
    return hidden


@inline
def key_sums(gradient: Gradient, scratch: Any, head: Block, first: int) -> Matrix:
    sums = gradient.sums
    start = rebase(scratch.keys, locate(sums, head.batch, head.kv_head, first))
    return Matrix(start, sums.strides[2] // sums.itemsize)


@routine
def add_rows(addresses: Pointer, terms: Matrix, rows: int, width: int) -> None:
    """Add to listed rows of sums, which may repeat."""
    for row in range(rows):
        sums, of_row = rebase(terms.data, addresses[row]), cut(terms, row, 0).data
        upcoming = rebase(sums, addresses[min(row + _ROWS_AHEAD, rows - 1)])
        for at in range(0, width, lanes(sums)):
            prefetch(upcoming + at)
            total = load(sums + at, width - at) + load(of_row + at)
            store(sums + at, total, width - at)
