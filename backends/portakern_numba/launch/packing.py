"""Find the sequences of a packed call, so that no block of rows spans two.

A *sequence* is a run of queries of which each shares a key with the one before, or
of which none sees any.
"""

from typing import NamedTuple

import numpy as np

from portakern._contract.calls import AttentionCall, KeyRange
from portakern._contract.dtypes import Array
from portakern._contract.key_range import band_of, bounds_of, ranges_on_host
from portakern_numba.jobs import Listed, Tiling


class Sequences(NamedTuple):
    """Each field has a number for each sequence."""

    batch: Array
    first: Array  # query
    queries: Array
    keys: Array  # from the first that a query sees to the last

    def where(self, chosen: Array) -> "Sequences":
        return Sequences(*(field[chosen] for field in self))


class Packing(NamedTuple):
    """Sequences that one launch takes. Split results lie side by side, in one row."""

    blocks: Array  # see `AttentionJob`
    batch: Array  # of each of those results
    query: Array  # likewise


def may_be_packed(keys: KeyRange) -> bool:
    """Say whether queries may each start somewhere else. In a form, any array may."""
    starts, offsets = keys.starts, None if keys.behind is None else keys.q_offsets
    return any(x is not None and x.shape[1] != 1 for x in (starts, offsets))


def find_sequences(call: AttentionCall) -> Sequences | None:
    """Return None if the regular grid of blocks serves as well."""
    batch, _, q_len, _ = call.q.shape
    ranges = ranges_on_host(band_of(call), slice(0, q_len), *bounds_of(call))
    start, stop = (np.broadcast_to(x, (batch, q_len)).ravel() for x in ranges)
    is_empty = start >= stop
    begins = np.empty(len(start), bool)
    shared = np.minimum(stop[1:], stop[:-1]) - np.maximum(start[1:], start[:-1])
    begins[1:] = (shared <= 0) & ~(is_empty[1:] & is_empty[:-1])
    begins[::q_len] = True
    firsts = np.flatnonzero(begins)
    keys = np.maximum.reduceat(stop, firsts) - np.minimum.reduceat(start, firsts)
    keys[is_empty[firsts]] = 0
    # Where sequences take turns at the same keys, a tile reads them once for all.
    if len(firsts) == batch or keys.sum(dtype=float) > batch * call.kv.kv_len:
        return None
    queries = np.diff(firsts, append=len(start))
    return Sequences(*np.divmod(firsts, q_len), queries, keys)


def pack(sequences: Sequences, group: int, tiling: Tiling) -> Packing:
    """Cut sequences into blocks, and put those with the most work first."""
    batch, first, queries, keys = sequences
    owner, index = _spread(-(-queries * group // tiling.rows))
    offset, joined = index * tiling.rows, np.cumsum(queries) - queries
    rows = np.minimum(queries[owner] * group - offset, tiling.rows)
    places = out_places = batch[owner], first[owner] * group + offset
    if tiling.splits > 1:
        out_places = np.zeros_like(owner), joined[owner] * group + offset
    blocks = np.stack(Listed(*places, rows, *out_places), axis=1, dtype=np.int64)
    # Under a causal mask, a sequence's last rows see the most.
    order = np.lexsort((offset, rows * keys[owner]))[::-1]
    owner, index = _spread(queries)
    return Packing(blocks[order], batch[owner], first[owner] + index)


def _spread(counts: Array) -> tuple[Array, Array]:
    """Give each of some groups' members its group, and its place in that group."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
