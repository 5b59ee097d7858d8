"""The public call for attention's gradients."""

from typing import Any

from portakern._arguments.casts import in_dtype
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import MOVING, Bounds, Window, lower_key_range
from portakern._arguments.operands import check_key_values, lower_scoring
from portakern._contract.calls import BackwardCall
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned
from portakern._plans.tape import Operand


@planned(*MOVING)
def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    layout: Layout = "bhsd",
    backend: str | None = None,
) -> tuple[Array, Array, Array]:
    """Compute the gradients of `attention` with respect to `q`, `k` and `v`.

    The probabilities are recomputed from `lse`, a tile at a time. Sinks need no
    argument, because `lse` carries them. Their own gradient is
    ``-sum(exp(sink - lse) * delta)`` over the batch and the queries, where
    ``delta = sum(dout * out, -1) - dlse``.

    Parameters
    ----------
    dout : array, shaped like `out`
        The gradient of the loss with respect to `out`.
    q, k, v : arrays
        The inputs of the forward call.
    out, lse : arrays
        Its results, from ``return_lse=True``. With half-precision `q`, a float32
        `out` gives more accurate gradients.
    dlse : array, shaped like `lse`, optional
        The gradient of the loss with respect to `lse`.
    causal, window, q_offset, key_range, mask, scale, softcap, layout
        The options of the forward call.
    backend : str, optional
        As in `attention`.

    Returns
    -------
    dq, dk, dv : arrays
        Shaped and typed like `q`, `k` and `v`. ``dk`` and ``dv`` are summed over
        each group of query heads.

    Examples
    --------
    >>> q = k = np.zeros((2, 4))
    >>> v = np.ones((2, 1))
    >>> out, lse = pk.attention(q, k, v, causal=True, return_lse=True)
    >>> dq, dk, dv = pk.attention_backward(
    ...     np.ones_like(out), q, k, v, out, lse, causal=True
    ... )
    >>> dv
    array([[1.5],
           [0.5]])
    """
    frame = Frame("q", q, layout)
    kv = check_key_values(frame, k, v)
    keys = lower_key_range(frame, kv, causal, window, q_offset, key_range)
    scoring = lower_scoring(frame, kv, keys, scale, softcap, mask)
    shape = (*frame.lead.shape[:-1], kv.value_dim)
    call = BackwardCall(
        frame.lead,
        kv,
        scoring,
        result=_like_result(frame, "out", out, shape),
        dout=_like_result(frame, "dout", dout, shape),
        lse=frame.per_query("lse", lse),
        dlse=None if dlse is None else frame.per_query("dlse", dlse),
        seq_major=frame.seq_major,
    )
    dq, dk, dv = frame.run(call, backend, 3)
    if k.dtype != v.dtype:  # as under autocast, where both were widened
        dk, dv = in_dtype(dk, k.dtype), in_dtype(dv, v.dtype)
    return frame.leave(dq), frame.leave(dk), frame.leave(dv)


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
