"""What the backward calls of dense and sparse attention share."""

from typing import Any

from portakern._arguments.casts import in_dtype
from portakern._arguments.frame import Frame
from portakern._arguments.scalars import flag
from portakern._contract.calls import AttentionCall, BackwardCall
from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._plans.tape import Operand


def differentiate(
    frame: Frame,
    forward: AttentionCall,
    results: tuple[Any, Any, Any, Any],
    given: tuple[Any, Any, Any],
    return_dbias: bool,
    backend: str | None,
) -> tuple[Array, ...]:
    """Finish a backward call, and return what the public one does.

    `results` are ``out``, ``dout``, ``lse`` and ``dlse``, and `given` are ``k``, ``v``
    and ``bias``, all as the caller passed them.
    """
    (out, dout, lse, dlse), (k, v, bias) = results, given
    return_dbias = flag("return_dbias", return_dbias)
    if return_dbias and bias is None:
        cure = "; to learn a float mask, pass it as bias="
        raise ValueError(
            f"return_dbias needs a bias{cure if forward.indices is None else ''}"
        )
    shape = (*frame.lead.shape[:-1], forward.kv.value_dim)
    call = BackwardCall(
        forward.q,
        forward.kv,
        forward.scoring,
        result=_like_result(frame, "out", out, shape),
        dout=_like_result(frame, "dout", dout, shape),
        lse=frame.per_query("lse", lse),
        dlse=None if dlse is None else frame.per_query("dlse", dlse),
        seq_major=frame.seq_major,
        return_dbias=return_dbias,
        indices=forward.indices,
        q_block=forward.q_block,
        k_block=forward.k_block,
    )
    dq, dk, dv, *dbias = frame.run(call, backend, len(call.results))
    if k.dtype != v.dtype:  # as under autocast, where both were widened
        dk, dv = in_dtype(dk, k.dtype), in_dtype(dv, v.dtype)
    gradients = frame.leave(dq), frame.leave(dk), frame.leave(dv)
    return (*gradients, _like_bias(frame, dbias[0], bias)) if dbias else gradients


def _like_bias(frame: Frame, dbias: Operand, value: Any) -> Operand:
    bias = frame.floats("bias", value)
    dbias = dbias.squeeze(dbias.ndim - bias.ndim)
    return dbias.then(_cast_like, frame.library, bias.dtype, dtype=bias.dtype)


def _cast_like(dbias: Array, library: Library, name: str) -> Array:
    """A NumPy bias may have a dtype that the call's library lacks."""
    dtype = library.dtype(name, dbias)
    with library.quietly():
        return dbias if dtype is None else library.xp.astype(dbias, dtype, copy=False)


def _like_result(
    frame: Frame, name: str, value: Any, shape: tuple[int, ...]
) -> Operand:
    array = frame.main(name, value)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have the shape of attention's result, "
            f"{frame.caller_shape(shape)}, got {frame.caller_shape(array.shape)}"
        )
    return array if array.dtype == frame.dtype else frame.summable(array)
