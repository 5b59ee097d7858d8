"""Checks shared by the operations that take queries and keys."""

from typing import Any

from portakern._arguments.destination import Destination
from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.key_values import divides
from portakern._arguments.mask_hints import mask_hint
from portakern._arguments.scalars import flag, score_cap, softmax_scale
from portakern._contract.calls import AttentionCall, KeyRange, KeyValues, Scoring
from portakern._contract.dtypes import FLOATS
from portakern._plans.tape import Operand, apply


def per_head(frame: Frame, name: str, value: Any) -> Operand | None:
    """Check an optional float for each query head, such as its sink."""
    if value is None:
        return None
    array, q_heads = frame.floats(name, value), frame.lead.shape[-3]
    if array.shape != (q_heads,):
        raise ValueError(
            f"{name} must have shape (q_heads,) = ({q_heads},), got {array.shape}"
        )
    return frame.summable(array)


def lower_scoring(
    frame: Frame,
    kv: KeyValues,
    keys: KeyRange,
    scale: Any,
    softcap: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
) -> Scoring:
    return Scoring(
        apply(softmax_scale, scale, frame.lead.shape[-1], frame.acc_dtype),
        apply(score_cap, softcap, frame.acc_dtype),
        None if mask is None else _check_mask(frame, kv, mask),
        keys,
        bias=None if bias is None else _check_bias(frame, kv, bias),
        alibi_slopes=per_head(frame, "alibi_slopes", alibi_slopes),
    )


def _check_mask(frame: Frame, kv: KeyValues, value: Any) -> Operand:
    mask = frame.small("mask", value)
    if mask.dtype != "bool" and mask.dtype not in FLOATS:
        raise TypeError(
            f"mask must be boolean (True attends) or float (added to the scores), "
            f"got {mask.dtype}; for ones and zeros, pass {_spelt('mask', mask)} != 0"
        )
    return _per_pair(frame, kv, "mask", mask)


def _check_bias(frame: Frame, kv: KeyValues, value: Any) -> Operand:
    if frame.small("bias", value).dtype == "bool":
        raise TypeError(
            "bias must hold floats, which are added to the scores, got bool; "
            "to hide keys, pass it as mask="
        )
    return _per_pair(frame, kv, "bias", frame.floats("bias", value))


def _spelt(name: str, array: Operand) -> str:
    return f"numpy.asarray({name})" if array.kind is list else name


def _per_pair(frame: Frame, kv: KeyValues, name: str, array: Operand) -> Operand:
    """Check an array that broadcasts to the scores, and give it their rank."""
    full = (*frame.lead.shape[:-1], kv.kv_len)
    fits = array.ndim <= 2 or array.ndim == frame.rank
    if not (fits and broadcasts(array.shape, full[len(full) - array.ndim :])):
        wanted = full[-frame.rank :]
        hint = mask_hint(_spelt(name, array), array.shape, wanted, kv.kv_heads)
        exchanged = (*frame.batch, full[-2], full[-3], kv.kv_heads)
        hint += frame.layout_hint(
            divides(kv.kv_len, full[-2])
            and fits
            and broadcasts(array.shape, exchanged[len(exchanged) - array.ndim :])
        )
        raise ValueError(
            f"{name} must broadcast to {wanted}, which is (*batch, q_heads, "
            "q_len, kv_len) in either layout, from that rank or from at most 2 axes, "
            f"got {array.shape}{hint}"
        )
    return frame.place(array, name).expand(len(full) - array.ndim)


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
        sinks=per_head(frame, "sinks", sinks),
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
