"""Lower causal masks, windows, offsets, padding and packing to key ranges."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from portakern._arguments.frame import Frame, as_numpy, integer_array
from portakern._arguments.integers import clamp, counting_up, shift_and_clip
from portakern._arguments.scalars import flag, integer, is_int, pair
from portakern._contract import Array, KeyRange
from portakern._libraries import NUMPY, find_library

Window: TypeAlias = Sequence[int | None]
Bounds: TypeAlias = Sequence[Array | int | None]


def lower_key_range(
    frame: Frame,
    q_len: int,
    kv_len: int,
    causal: bool,
    window: Window | None,
    q_offset: Array | int | None,
    key_range: Bounds | None,
) -> KeyRange:
    behind, ahead = _reach(causal, window)
    first, last, starts, stops = 0, kv_len, None, None
    if key_range is not None:
        start, stop = pair("key_range", key_range, "(start, stop)")
        banded = causal or window is not None
        if q_offset is None and banded and stop is not None and q_len != kv_len:
            raise ValueError(
                "q_offset must be given with causal or window, a key_range stop, and "
                f"q_len ({q_len}) != kv_len ({kv_len}): the default puts the queries "
                "at the end of k, not at the stop. For a partly filled cache, pass "
                "q_offset=lengths - q_len"
            )
        first, starts = _bound(frame, "key_range[0]", start, 0, q_len, kv_len)
        last, stops = _bound(frame, "key_range[1]", stop, kv_len, q_len, kv_len)

    if q_offset is None:
        offset = kv_len - q_len
    elif is_int(q_offset):
        offset = int(q_offset)
    else:
        offsets = batch_offsets(frame, "q_offset", q_offset)
        keys = KeyRange(-q_len, kv_len, first, last, starts, stops)
        return _cut_by_bands(frame, keys, offsets, behind, ahead, q_len, kv_len)
    return KeyRange(
        -q_len if behind is None else clamp(offset - behind, -q_len, kv_len),
        kv_len if ahead is None else clamp(offset + ahead + 1, -q_len, kv_len),
        first,
        last,
        starts,
        stops,
    )


def batch_offsets(frame: Frame, name: str, value: Any) -> Array:
    """Check integers of shape ``batch``, or a 0-d array that stands for them all."""
    offsets = frame.integers(name, value)
    if offsets.ndim == 0:
        return frame.for_all_batches(offsets)
    return frame.per_batch(name, offsets)


def _reach(causal: bool, window: Window | None) -> tuple[int | None, int | None]:
    """Say how many keys a query sees behind and ahead of its own position."""
    causal = flag("causal", causal)
    if window is None:
        return None, 0 if causal else None
    if is_int(window):
        raise ValueError(
            f"window={window} is ambiguous: pass (left, right), the number of keys "
            "seen on each side, such as (size - 1, 0) for a causal sliding window"
        )
    left, right = pair("window", window, "(left, right)")
    behind = None if left is None else integer("window[0]", left)
    ahead = None if right is None else integer("window[1]", right)
    if min(behind or 0, ahead or 0) < 0:
        raise ValueError(
            f"window must not be negative, got {window}; None means unbounded"
        )
    return behind, 0 if causal else ahead


def _bound(
    frame: Frame, name: str, value: Any, default: int, q_len: int, kv_len: int
) -> tuple[int, Array | None]:
    """Sort one end of ``key_range`` into a scalar or an array."""
    if value is None:
        return default, None
    if is_int(value):
        return clamp(int(value), 0, kv_len), None
    bounds = frame.integers(name, value)
    if bounds.ndim == 0:
        bounds = frame.for_all_batches(bounds[None])
    else:
        bounds = frame.per_batch(name, bounds, q_len)
    return default, frame.place(shift_and_clip(bounds, 0, 0, kv_len))


def _cut_by_bands(
    frame: Frame,
    keys: KeyRange,
    offsets: Array,
    behind: int | None,
    ahead: int | None,
    q_len: int,
    kv_len: int,
) -> KeyRange:
    """Turn a band that differs between batch rows into bounds for each query."""
    xp, lowest = frame.library.xp, min(1 - q_len, 0)

    def edge(shift: int) -> Array:
        edges = counting_up(shift_and_clip(offsets, shift, lowest, kv_len), q_len)
        return frame.place(shift_and_clip(edges, 0, 0, kv_len) if q_len > 1 else edges)

    starts, stops = keys.starts, keys.stops
    if behind is not None:
        starts = edge(-behind) if starts is None else xp.maximum(starts, edge(-behind))
    if ahead is not None:
        stops = edge(ahead + 1) if stops is None else xp.minimum(stops, edge(ahead + 1))
    return keys._replace(starts=starts, stops=stops)


def packed_key_range(
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
) -> tuple[Array, Array]:
    """Build the ``key_range`` that keeps packed sequences apart.

    Each sequence's queries are aligned with the end of its keys. Give `causal`
    and `window` here, and not again to `attention`, where they would count
    positions from the start of the whole pack.

    Parameters
    ----------
    cu_seqlens_q : integers, shape (sequences + 1,)
        Cumulative query counts, starting at 0. They are read on the host, so a
        device array makes the call wait for its device.
    cu_seqlens_k : integers, shape (sequences + 1,), optional
        Cumulative key counts. By default the same as the queries'.
    causal, window
        As in `attention`, within each sequence.

    Returns
    -------
    start, stop : integer arrays, shape (total_q,)
        In the library and on the device of the cumulative counts.

    Examples
    --------
    >>> pk.packed_key_range([0, 2, 5], causal=True)
    (array([0, 0, 2, 2, 2]), array([1, 2, 3, 4, 5]))
    """
    behind, ahead = _reach(causal, window)
    q_ends = k_ends = _boundaries("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is not None:
        k_ends = _boundaries("cu_seqlens_k", cu_seqlens_k)
    if len(k_ends) != len(q_ends):
        raise ValueError(
            f"cu_seqlens_k must have {len(q_ends)} entries, as cu_seqlens_q has, "
            f"got {len(k_ends)}"
        )
    sequence = np.repeat(np.arange(len(q_ends) - 1), np.diff(q_ends))
    first, last = k_ends[sequence], k_ends[sequence + 1]
    position = np.arange(len(sequence)) - q_ends[sequence + 1] + last
    start, stop = first, last
    unbounded = int(q_ends[-1]) + int(k_ends[-1])
    if behind is not None:
        start = np.clip(position - min(behind, unbounded), first, last)
    if ahead is not None:
        stop = np.clip(position + min(ahead, unbounded) + 1, first, last)

    for like in (cu_seqlens_q, cu_seqlens_k):
        library = find_library(like)
        if library is not None and library is not NUMPY:
            dtype = np.int32 if library.dtype("int64", like) is None else np.int64
            start, stop = (
                library.from_host(x.astype(dtype), like) for x in (start, stop)
            )
            break
    return start, stop


def _boundaries(name: str, value: Any) -> NDArray[np.int64]:
    library = find_library(value)
    if library is None:
        ends = as_numpy(name, value)
    else:
        ends = library.to_host(library.accept(name, value))
    ends = integer_array(name, ends, value)
    if ends.ndim != 1 or ends.size == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {ends.shape}")
    if ends[0] != 0 or np.any(ends[1:] < ends[:-1]) or int(ends[-1]) >= 2**61:
        raise ValueError(
            f"{name} must be cumulative lengths, which start at 0 and never fall, "
            f"got {ends}; make them with numpy.cumsum([0, *lengths])"
        )
    return np.asarray(ends, np.int64)
