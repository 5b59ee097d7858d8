"""Checks shared by the operations that take queries and keys."""

from typing import Any

import numpy as np

from portakern._arguments.destination import Destination
from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.scalars import score_cap, softmax_scale
from portakern._contract import (
    LOWEST,
    Array,
    AttentionCall,
    KeyRange,
    Scoring,
    SparseCall,
    dtype_name,
)
from portakern._libraries.batching import run_batched
from portakern._libraries.numpy import without_repeats
from portakern._records import arrays_in


def check_keys(frame: Frame, k: Array) -> Array:
    """Return ``k`` in the canonical layout, if it fits the frame's ``q``."""
    k = frame.main("k", k)
    q_heads, _, q_dim = frame.lead.shape[-3:]
    kv_heads, _, k_dim = k.shape[-3:]
    if k_dim != q_dim:
        raise ValueError(f"k must have q's head size, {q_dim}, got {k_dim}")
    if q_heads % kv_heads if kv_heads else q_heads:
        raise ValueError(
            f"k's head count must divide q's, {q_heads}, got {kv_heads}"
            + frame.layout_hint
        )
    return k


def check_values(frame: Frame, k: Array, v: Array) -> Array:
    v = frame.main("v", v)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v must match the shape of k, {frame.caller_shape(k.shape)}, in all but "
            f"the last axis, got {frame.caller_shape(v.shape)}"
        )
    if v.dtype != k.dtype:
        raise TypeError(
            f"v must have k's dtype, {dtype_name(k)}, got {dtype_name(v)}; "
            "cast one of them"
        )
    return v


def check_sinks(frame: Frame, sinks: Any) -> Array | None:
    if sinks is None:
        return None
    sinks = frame.floats("sinks", sinks)
    q_heads = frame.lead.shape[-3]
    if sinks.shape != (q_heads,):
        raise ValueError(
            f"sinks must have shape (q_heads,) = ({q_heads},), got {tuple(sinks.shape)}"
        )
    return frame.summable(sinks)


def check_scoring(
    frame: Frame,
    kv_len: int,
    keys: KeyRange,
    mask: Any,
    scale: float | None,
    softcap: float | None,
) -> Scoring:
    return Scoring(
        softmax_scale(scale, frame.lead.shape[-1], frame.sum_dtype),
        score_cap(softcap, frame.sum_dtype),
        None if mask is None else _check_mask(frame, kv_len, mask),
        keys,
    )


def _check_mask(frame: Frame, kv_len: int, mask: Any) -> Array:
    mask = frame.small("mask", mask)
    dtype = dtype_name(mask)
    if dtype != "bool" and dtype not in LOWEST:
        raise TypeError(
            f"mask must be boolean (True attends) or float (added to the scores), "
            f"got {dtype}; for ones and zeros, pass mask != 0"
        )
    full = (*frame.lead.shape[:-1], kv_len)
    expected = full[-frame.rank :]
    fits = mask.ndim <= 2 or mask.ndim == frame.rank
    if not (fits and broadcasts(mask.shape, full[len(full) - mask.ndim :])):
        raise ValueError(
            f"mask must broadcast to {expected}, which is (*batch, q_heads, q_len, "
            "kv_len) in either layout, from that rank or from at most 2 axes, "
            f"got {tuple(mask.shape)}; insert axes of size 1, as in mask[:, None, None]"
        )
    if type(mask) is np.ndarray:
        mask = without_repeats(mask)
        if frame.library.dtype(dtype, frame.lead) is None:
            # In the dtype that the device has, the lowest value would not hide.
            mask = np.where(mask == LOWEST[dtype], -np.inf, mask.astype(np.float64))
    return frame.place(mask)[(None,) * (len(full) - mask.ndim) + (...,)]


def attend(
    frame: Frame, call: AttentionCall | SparseCall, out: Array, backend: str | None
) -> Any:
    """Run dense or sparse attention, and return what the public call does."""
    destination = None
    if out is not None:
        shape = (*call.q.shape[:-1], call.v.shape[-1])
        dtypes = frame.dtype, frame.sum_dtype
        destination = Destination(frame, "out", out, shape, dtypes)
        call = call._replace(
            out=destination.view if destination.is_safe(arrays_in(call)) else None,
            unrounded=destination.dtype != frame.dtype,
        )
    result, lse = run_batched(frame.library, call, frame.batch, backend)
    result = frame.leave(result) if destination is None else destination.fill(result)
    return (result, frame.drop_axes(lse)) if call.return_lse else result
