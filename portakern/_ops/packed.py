"""The public call that builds the key ranges of packed sequences."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portakern._arguments.key_range import Window, reach
from portakern._arguments.limits import ELEMENTS, PACKED, check_size
from portakern._contract.dtypes import INTEGERS, Array, dtype_name
from portakern._libraries import NUMPY, find_library
from portakern._libraries.numpy import as_numpy

_BLOCK = 1 << 16


def packed_key_range(
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    k_lengths: Array | None = None,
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
    k_lengths : integers, shape (sequences,), optional
        How many keys each sequence has from ``cu_seqlens_k[b]`` on, if it does not
        fill its room, as in a cache.

    Returns
    -------
    start, stop : integer arrays, shape (total_q,)
        In the library and on the device of the cumulative counts.

    Examples
    --------
    >>> pk.packed_key_range([0, 2, 5], causal=True)
    (array([0, 0, 2, 2, 2]), array([1, 2, 3, 4, 5]))
    """
    behind, ahead = reach(causal, window)
    q_ends = k_ends = _boundaries("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is not None:
        k_ends = _boundaries("cu_seqlens_k", cu_seqlens_k)
    if len(k_ends) != len(q_ends):
        raise ValueError(
            f"cu_seqlens_k must have {len(q_ends)} entries, as cu_seqlens_q has, "
            f"got {len(k_ends)}"
        )
    check_size("cu_seqlens_q", "tokens", int(q_ends[-1]), PACKED)
    k_starts, k_stops = k_ends[:-1], k_ends[1:]
    if k_lengths is not None:
        k_stops = k_starts + _lengths(k_lengths, k_stops - k_starts)
    start, stop = _ranges(q_ends, k_starts, k_stops, behind, ahead)

    for like in (cu_seqlens_q, cu_seqlens_k, k_lengths):
        library = find_library(like)
        if library is not None and library is not NUMPY:
            dtype = np.int32 if library.dtype("int64", like) is None else np.int64
            if stop.max(initial=0) > np.iinfo(dtype).max:
                raise ValueError(
                    f"the ranges must fit int32, as {library.name} has no int64 here, "
                    f"got keys up to {stop.max()}; pass lists or NumPy arrays"
                )
            start, stop = (
                library.from_host(x.astype(dtype), like) for x in (start, stop)
            )
            break
    return start, stop


def _ranges(
    q_ends: Array,
    k_starts: Array,
    k_stops: Array,
    behind: int | None,
    ahead: int | None,
) -> tuple[Array, Array]:
    total, unbounded = int(q_ends[-1]), int(q_ends[-1]) + int(k_stops.max(initial=0))
    # One allocation fails at once if it cannot fit. Several would fill memory first.
    start, stop = np.empty((2, total), np.int64)
    for at in range(0, total, _BLOCK):
        run = slice(at, min(at + _BLOCK, total))
        query = np.arange(run.start, run.stop)
        end = np.searchsorted(q_ends, query, side="right")
        start[run], stop[run] = first, last = k_starts[end - 1], k_stops[end - 1]
        position = query - q_ends[end] + last
        if behind is not None:
            start[run] = np.clip(position - min(behind, unbounded), first, last)
        if ahead is not None:
            stop[run] = np.clip(position + min(ahead, unbounded) + 1, first, last)
    return start, stop


def _integers(name: str, value: Any) -> Array:
    library = find_library(value)
    if library is None:
        array = as_numpy(name, value)
    else:
        value = library.accept(name, value)
        check_size(name, "entries", math.prod(value.shape), PACKED)
        array = library.to_host(value)
    if array.size and dtype_name(array) not in INTEGERS:
        raise TypeError(f"{name} must hold integers, got {dtype_name(array)}; cast it")
    return array


def _lengths(value: Any, room: NDArray[np.int64]) -> NDArray[np.int64]:
    lengths = _integers("k_lengths", value)
    if lengths.shape != room.shape:
        raise ValueError(
            f"k_lengths must have shape (sequences,) = {room.shape}, "
            f"got {lengths.shape}"
        )
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > room))).size:
        raise ValueError(
            f"k_lengths[{wrong[0]}] must be between 0 and {room[wrong[0]]}, the room "
            f"that cu_seqlens_k gives that sequence, got {lengths[wrong[0]]}; with a "
            "block_table, cu_seqlens_k counts keys, not pages"
        )
    return np.asarray(lengths, np.int64)


def _boundaries(name: str, value: Any) -> NDArray[np.int64]:
    ends = _integers(name, value)
    if ends.ndim != 1 or ends.size == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {ends.shape}")
    if ends[0] != 0 or np.any(ends[1:] < ends[:-1]):
        raise ValueError(
            f"{name} must be cumulative lengths, which start at 0 and never fall, "
            f"got {ends}; make them with numpy.cumsum([0, *lengths])"
        )
    check_size(name, "tokens", int(ends[-1]), ELEMENTS)
    return np.asarray(ends, np.int64)
