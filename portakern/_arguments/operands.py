"""Checks shared by the operations that take queries and keys."""

from typing import Any

from portakern._arguments.casts import unmixed
from portakern._arguments.destination import Destination
from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.mask_hints import mask_hint
from portakern._arguments.scalars import flag, score_cap, softmax_scale
from portakern._contract.calls import AttentionCall, KeyRange, KeyValues, Scoring
from portakern._contract.dtypes import FLOATS
from portakern._plans.tape import Operand, apply


def check_keys(frame: Frame, k: Any) -> KeyValues:
    k = frame.main("k", k)
    q_heads, q_len, q_dim = frame.lead.shape[-3:]
    kv_heads, kv_len, k_dim = k.shape[-3:]
    if k_dim != q_dim:
        raise ValueError(f"k must have q's head size, {q_dim}, got {k_dim}")
    if not _divides(kv_heads, q_heads):
        raise ValueError(
            f"k's head count must divide q's, {q_heads}, got {kv_heads}"
            + frame.layout_hint(_divides(kv_len, q_len))
        )
    return KeyValues(k)


def _divides(kv_heads: int, q_heads: int) -> bool:
    return (q_heads % kv_heads if kv_heads else q_heads) == 0


def check_key_values(frame: Frame, k: Any, v: Any) -> KeyValues:
    k, v = unmixed(check_keys(frame, k).k, frame.main("v", v))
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
        None if mask is None else _check_mask(frame, kv, mask),
        keys,
    )


def _check_mask(frame: Frame, kv: KeyValues, value: Any) -> Operand:
    mask = frame.small("mask", value)
    spelt = "numpy.asarray(mask)" if mask.kind is list else "mask"
    if mask.dtype != "bool" and mask.dtype not in FLOATS:
        raise TypeError(
            f"mask must be boolean (True attends) or float (added to the scores), "
            f"got {mask.dtype}; for ones and zeros, pass {spelt} != 0"
        )
    full = (*frame.lead.shape[:-1], kv.kv_len)
    fits = mask.ndim <= 2 or mask.ndim == frame.rank
    if not (fits and broadcasts(mask.shape, full[len(full) - mask.ndim :])):
        wanted = full[-frame.rank :]
        hint = mask_hint(spelt, mask.shape, wanted, kv.kv_heads)
        exchanged = (*frame.batch, full[-2], full[-3], kv.kv_heads)
        hint += frame.layout_hint(
            _divides(kv.kv_len, full[-2])
            and fits
            and broadcasts(mask.shape, exchanged[len(exchanged) - mask.ndim :])
        )
        raise ValueError(
            f"mask must broadcast to {wanted}, which is (*batch, q_heads, "
            "q_len, kv_len) in either layout, from that rank or from at most 2 axes, "
            f"got {mask.shape}{hint}"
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
