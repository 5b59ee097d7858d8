"""Checks shared by the operations that take queries and keys."""

from typing import Any

from portakern._arguments.destination import Destination
from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.scalars import flag, score_cap, softmax_scale
from portakern._contract.calls import AttentionCall, KeyRange, KeyValues, Scoring
from portakern._contract.dtypes import FLOATS
from portakern._plans.tape import Operand, apply


def check_keys(frame: Frame, k: Any) -> KeyValues:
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
    return KeyValues(k)


def check_key_values(frame: Frame, k: Any, v: Any) -> KeyValues:
    k, v = check_keys(frame, k).k, frame.main("v", v)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v must match the shape of k, {frame.caller_shape(k.shape)}, in all but "
            f"the last axis, got {frame.caller_shape(v.shape)}"
        )
    if v.dtype != k.dtype:
        raise TypeError(
            f"v must have k's dtype, {k.dtype}, got {v.dtype}; cast one of them"
        )
    return KeyValues(k, v)


def check_sinks(frame: Frame, sinks: Any) -> Operand | None:
    if sinks is None:
        return None
    sinks, q_heads = frame.floats("sinks", sinks), frame.lead.shape[-3]
    if sinks.shape != (q_heads,):
        raise ValueError(
            f"sinks must have shape (q_heads,) = ({q_heads},), got {sinks.shape}"
        )
    return frame.summable(sinks)


def lower_scoring(
    frame: Frame,
    kv: KeyValues,
    keys: KeyRange,
    scale: Any,
    softcap: Any = None,
    mask: Any = None,
) -> Scoring:
    return Scoring(
        apply(softmax_scale, scale, frame.lead.shape[-1], frame.acc_dtype),
        apply(score_cap, softcap, frame.acc_dtype),
        None if mask is None else _check_mask(frame, kv.kv_len, mask),
        keys,
    )


def _check_mask(frame: Frame, kv_len: int, value: Any) -> Operand:
    mask = frame.small("mask", value)
    if mask.dtype != "bool" and mask.dtype not in FLOATS:
        raise TypeError(
            f"mask must be boolean (True attends) or float (added to the scores), "
            f"got {mask.dtype}; for ones and zeros, pass mask != 0"
        )
    full = (*frame.lead.shape[:-1], kv_len)
    fits = mask.ndim <= 2 or mask.ndim == frame.rank
    if not (fits and broadcasts(mask.shape, full[len(full) - mask.ndim :])):
        raise ValueError(
            f"mask must broadcast to {full[-frame.rank :]}, which is (*batch, q_heads, "
            "q_len, kv_len) in either layout, from that rank or from at most 2 axes, "
            f"got {mask.shape}; insert axes of size 1, as in mask[:, None, None]"
        )
    return frame.place(mask, is_mask=True).expand(len(full) - mask.ndim)


def attend(
    frame: Frame,
    call: AttentionCall,
    sinks: Any,
    return_lse: bool,
    out: Any,
    backend: str | None,
) -> Any:
    """Finish dense or sparse attention, and return what the public call does."""
    call = call._replace(
        sinks=check_sinks(frame, sinks),
        return_lse=flag("return_lse", return_lse),
        seq_major=frame.seq_major,
    )
    finish: Any = frame.leave
    if out is not None:
        dtypes = frame.dtype, frame.acc_dtype
        destination = Destination(frame, "out", out, call.results[0].shape, dtypes)
        call = call._replace(out=destination.view, unrounded=out.dtype != frame.dtype)
        finish = destination.fill
    result, *lse = frame.run(call, backend, 2 if call.return_lse else 1)
    return (finish(result), frame.drop_axes(*lse)) if lse else finish(result)
