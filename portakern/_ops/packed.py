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
    start, stop = _ranges(q_ends, k_ends, behind, ahead)

    for like in (cu_seqlens_q, cu_seqlens_k):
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
    q_ends: Array, k_ends: Array, behind: int | None, ahead: int | None
) -> tuple[Array, Array]:
    total, unbounded = int(q_ends[-1]), int(q_ends[-1]) + int(k_ends[-1])
    # One allocation fails at once if it cannot fit. Several would fill memory first.
    start, stop = np.empty((2, total), np.int64)
    for at in range(0, total, _BLOCK):
        run = slice(at, min(at + _BLOCK, total))
        query = np.arange(run.start, run.stop)
        end = np.searchsorted(q_ends, query, side="right")
        start[run], stop[run] = first, last = k_ends[end - 1], k_ends[end]
        position = query - q_ends[end] + last
        if behind is not None:
            start[run] = np.clip(position - min(behind, unbounded), first, last)
        if ahead is not None:
            stop[run] = np.clip(position + min(ahead, unbounded) + 1, first, last)
    return start, stop


def _boundaries(name: str, value: Any) -> NDArray[np.int64]:
    library = find_library(value)
    if library is None:
        ends = as_numpy(name, value)
    else:
        value = library.accept(name, value)
        check_size(name, "entries", math.prod(value.shape), PACKED)
        ends = library.to_host(value)
    if ends.size and dtype_name(ends) not in INTEGERS:
        raise TypeError(f"{name} must hold integers, got {dtype_name(ends)}; cast it")
    if ends.ndim != 1 or ends.size == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {ends.shape}")
    if ends[0] != 0 or np.any(ends[1:] < ends[:-1]):
        raise ValueError(
            f"{name} must be cumulative lengths, which start at 0 and never fall, "
            f"got {ends}; make them with numpy.cumsum([0, *lengths])"
        )
    check_size(name, "tokens", int(ends[-1]), ELEMENTS)
    return np.asarray(ends, np.int64)
