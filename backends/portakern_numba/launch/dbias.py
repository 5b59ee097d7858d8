"""Plan the sums of a bias's gradient, so that no two tasks add to the same one.

Heads that share a part of the bias are chained into one task. If that leaves too few
tasks, the part gets a few copies, each with a chain of its own, which are then added.
"""

import math

import numpy as np

from portakern._contract.calls import BackwardCall
from portakern._contract.dtypes import Array
from portakern_numba.jobs import Chains
from portakern_numba.launch.planning import CORES, ceil_div

Shape = tuple[int, ...]

_FREE_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 23  # in all the copies
_HEADS_PER_COPY = 32  # With these, clearing and adding a copy costs little.


def plan_chains(q_shape: Shape, kv_heads: int, shape: Shape) -> tuple[Chains, Shape]:
    """Return the chains for a bias of this shape, and the shape of their sums."""
    batch, q_heads, q_len, _ = q_shape
    if shape[3] == 1:  # Only its keys keep a split's sums apart from another's.
        return Chains(batch, kv_heads), (batch, q_heads, q_len, 1)
    by_row, by_head = shape[0] > 1, shape[1] > 1
    sharing_rows, sharing_heads = 1 if by_row else batch, 1 if by_head else kv_heads
    copies = _count_copies(shape, batch * kv_heads, sharing_rows * sharing_heads)
    head_copies = _fewest_chains(sharing_heads, copies)
    row_copies = _fewest_chains(sharing_rows, copies // head_copies)
    chains = Chains(
        batch if by_row else row_copies, kv_heads if by_head else head_copies
    )
    return chains, (chains.batch * head_copies, *shape[1:])


def _count_copies(shape: Shape, heads: int, sharing: int) -> int:
    """Of a call's `heads`, `sharing` add to each part of the bias."""
    if shape[2] == 1:
        return sharing  # All the copies together are smaller than dk.
    size, for_all_cores = math.prod(shape), ceil_div(CORES, heads // sharing)
    worthwhile = max(sharing // _HEADS_PER_COPY, _FREE_ELEMENTS // size)
    return max(1, min(for_all_cores, worthwhile, _MOST_ELEMENTS // size))


def _fewest_chains(count: int, most: int) -> int:
    """Take the fewest chains whose longest is no longer than with `most`."""
    return ceil_div(count, ceil_div(count, most))


def begin_sums(call: BackwardCall, shape: Shape) -> Array:
    if call.dbias_out is None or call.dbias_out.shape != shape:
        return np.zeros(shape, call.lse.dtype)
    call.dbias_out[...] = 0
    return call.dbias_out


def finish_sums(call: BackwardCall, sums: Array) -> Array:
    shape = call.results[3].shape
    if sums.shape == shape:
        return sums
    copies = sums.reshape(shape[0], -1, *sums.shape[1:])
    axes = 1, *(axis + 1 for axis in (1, 2) if shape[axis] == 1)
    with np.errstate(all="ignore"):
        return copies.sum(axes).reshape(shape)
