"""The public call for attention's gradients."""

from portakern._arguments.dropout import with_dropout
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.gradients import differentiate
from portakern._arguments.key_range import MOVING, Bounds, Window, lower_key_range
from portakern._arguments.key_values import check_key_values, refuse_eight_bits
from portakern._arguments.operands import lower_scoring
from portakern._contract.calls import AttentionCall
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned


@planned(*MOVING, "seed")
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
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
    return_dbias: bool = False,
    layout: Layout = "bhsd",
    backend: str | None = None,
) -> tuple[Array, ...]:
    """Compute the gradients of `attention` with respect to `q`, `k`, `v` and `bias`.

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
    causal, window, q_offset, key_range, mask, bias, alibi_slopes
        The options of the forward call.
    scale, softcap, dropout, seed, layout
        Likewise. Dropout always needs its `seed` here.
    return_dbias : bool
        Also return the gradient of `bias`.
    backend : str, optional
        As in `attention`.

    Returns
    -------
    dq, dk, dv : arrays
        Shaped and typed like `q`, `k` and `v`. ``dk`` and ``dv`` are summed over
        each group of query heads.
    dbias : array
        Only with `return_dbias`. Shaped and typed like `bias`, so it is summed over
        the axes that `bias` broadcasts along. It is zero at hidden keys.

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
    refuse_eight_bits("attention_backward", k=k, v=v)
    kv = check_key_values(frame, k, v)
    keys = lower_key_range(frame, kv, causal, window, q_offset, key_range, alibi_slopes)
    scoring = lower_scoring(frame, kv, keys, scale, softcap, mask, bias, alibi_slopes)
    scoring = with_dropout(frame, scoring, dropout, seed)
    forward, results = AttentionCall(frame.lead, kv, scoring), (out, dout, lse, dlse)
    return differentiate(frame, forward, results, (k, v, bias), return_dbias, backend)
