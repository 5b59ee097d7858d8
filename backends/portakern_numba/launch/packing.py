"""Find the sequences of a packed call, so that no block of rows spans two.

A *sequence* is a run of queries in which neighbours share at least half of the shorter
range, or in which none sees a key.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from portakern._contract.calls import KeyedCall, KeyRange
from portakern._contract.dtypes import Array
from portakern._contract.key_range import band_of, bounds_of, ranges_on_host
from portakern_numba.jobs import Listed, Tiling
from portakern_numba.launch.attention_plan import KEYS_PER_ROW, ROWS_PER_READ

_LENGTHS = 8 ** np.arange(4, 12)  # Keys are split alike only between two of these.


class Sequences(NamedTuple):
    """Each field has a number for each sequence."""

    batch: Array
    first: Array  # query
    queries: Array
    keys: Array  # from the first that a query sees to the last
    is_step: Array  # It has few enough rows to decode.

    def by_kind(self) -> Iterator["Sequences"]:
        """Yield those that one launch can take: prompts or steps, of like lengths."""
        kinds = 2 * np.searchsorted(_LENGTHS, self.keys) + self.is_step
        for kind in np.flatnonzero(np.bincount(kinds)):
            yield Sequences(*(field[kinds == kind] for field in self))


class Packing(NamedTuple):
    """Sequences that one launch takes. Split results lie side by side, in one row."""

    blocks: Array  # see `AttentionJob`
    batch: Array  # of each of those results
    query: Array  # likewise


def may_be_packed(keys: KeyRange) -> bool:
    """Say whether queries may each start somewhere else. In a form, any array may."""
    starts, offsets = keys.starts, None if keys.behind is None else keys.q_offsets
    return any(x is not None and x.shape[1] != 1 for x in (starts, offsets))


def ranges_of(call: KeyedCall) -> tuple[Array, Array]:
    """Return each query's start and stop, as ``(batch, q_len)``."""
    batch, _, q_len, _ = call.q.shape
    ranges = ranges_on_host(band_of(call), slice(0, q_len), *bounds_of(call))
    start, stop = (np.broadcast_to(x, (batch, q_len)) for x in ranges)
    return start, stop


def find_sequences(call: KeyedCall, step_rows: int, panel: int) -> Sequences | None:
    """Return None if a regular grid of blocks is the same, or halves the work.

    That is so if queries take turns at the same keys. A block of more than `step_rows`
    rows fills whole panels.
    """
    (batch, q_heads, q_len, _), (start, stop) = call.q.shape, ranges_of(call)
    widths = np.maximum(stop - start, 0)
    shared = np.minimum(stop[:, 1:], stop[:, :-1]) - np.maximum(
        start[:, 1:], start[:, :-1]
    )
    fewest = np.maximum(np.minimum(widths[:, 1:], widths[:, :-1]), 1)
    begins = np.ones(widths.shape, bool)
    begins[:, 1:] = (2 * shared < fewest) & (widths[:, 1:] + widths[:, :-1] > 0)
    firsts = np.flatnonzero(begins)
    if len(firsts) == batch:
        return None

    start, stop = np.where(widths, start, call.kv.kv_len), np.where(widths, stop, 0)
    group, queries = q_heads // call.kv.kv_heads, np.diff(firsts, append=widths.size)
    keys, rows = _spans(start.ravel(), stop.ravel(), firsts), queries * group
    is_step = rows <= step_rows
    mean = np.add.reduceat(widths.ravel(), firsts, dtype=float) / queries
    work = np.where(is_step, rows, rows + -rows % panel) * (mean + KEYS_PER_ROW)
    work += ROWS_PER_READ * (keys + KEYS_PER_ROW)
    together = min(q_len, max(1, panel // group))
    walked = _spans(start, stop, np.arange(0, q_len, together)) + KEYS_PER_ROW
    if work.sum() > 2 * (together * group + ROWS_PER_READ) * walked.sum(dtype=float):
        return None
    return Sequences(*np.divmod(firsts, q_len), queries, keys, is_step)


def _spans(start: Array, stop: Array, firsts: Array) -> Array:
    """Count the keys from the first that a run of queries sees to the last."""
    last = np.maximum.reduceat(stop, firsts, -1)
    return np.maximum(last - np.minimum.reduceat(start, firsts, -1), 0)


def pack(sequences: Sequences, group: int, tiling: Tiling) -> Packing:
    """Cut sequences into blocks, and put those with the most work first."""
    batch, first, queries, keys, _ = sequences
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
