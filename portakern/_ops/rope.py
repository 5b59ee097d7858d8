"""The public RoPE calls."""

from collections.abc import Sequence
from typing import Any

from portakern._arguments.destination import Destination, spared
from portakern._arguments.frame import Frame, Layout, one_of
from portakern._arguments.rope_rows import lower_rope
from portakern._arguments.scalars import flag, number, pair
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned
from portakern._plans.tape import Operand, apply


@planned("offset")
def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    offset: Array | int = 0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    inverse: bool = False,
    layout: Layout = "bhsd",
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """Apply rotary position embedding.

    Each pair of channels ``(a, b)`` becomes ``(a*cos - b*sin, a*sin + b*cos)``.

    Parameters
    ----------
    x : array, shape ``(*batch, heads, seq, dim)``
        float16, bfloat16, float32 or float64. A 2-D array is a single head.
    cos, sin : arrays, shape (rows, rotary_dim / 2)
        Tables such as `rope_tables` builds, of any float dtype. With shape
        ``(*batch, seq, rotary_dim / 2)``, each token has its own row.
    positions : integers, shape ``(seq,)`` or ``(*batch, seq)``, optional
        The table row of each token. One outside the table raises `ValueError`;
        where checking would stall a device or a trace, the token's rotated
        channels are NaN instead.
    offset : int, or integers of shape batch
        Without `positions`, token ``t`` uses row ``offset + t``.
    rotary_dim : int, optional
        Rotate only this many leading channels, and pass the rest through.
    interleaved : bool
        Pair channels ``(2i, 2i + 1)`` instead of ``(i, i + rotary_dim / 2)``.
    inverse : bool
        Rotate the other way. Applied to a gradient, this is RoPE's backward pass.
    layout : {"bhsd", "bshd"}
        With ``"bshd"``, `x` is ``(*batch, seq, heads, dim)``.
    out : array, optional
        Receives the result. It may be `x` itself, or a slice of a cache.
    backend : str, optional
        As in `attention`.

    Returns
    -------
    array
        Shaped and typed like `x`.

    Examples
    --------
    >>> cos, sin = pk.rope_tables(2, dim=2)
    >>> pk.rope(np.array([[1.0, 0.0], [1.0, 0.0]]), cos, sin).round(3)
    array([[1.   , 0.   ],
           [0.54 , 0.841]])
    """
    frame = Frame("x", x, layout)
    call = lower_rope(frame, cos, sin, positions, offset, rotary_dim)._replace(
        interleaved=flag("interleaved", interleaved), inverse=flag("inverse", inverse)
    )
    if out is None:
        return frame.leave(*frame.run(call, backend, 1))
    into = Destination(frame, "out", out, call.q.shape, (frame.dtype,), "x")
    call = call._replace(q=spared(frame, call.q), q_out=into.view)
    return into.fill(*frame.run(call, backend, 1))


@planned("offset")
def qk_norm_rope(
    q: Array,
    k: Array,
    q_weight: Array,
    k_weight: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    offset: Array | int = 0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    eps: float = 1e-6,
    layout: Layout = "bhsd",
    out: Sequence[Array] | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Apply RMSNorm and then `rope` to queries and keys, in one pass.

    The norm is ``x / sqrt(mean(x*x) + eps) * weight``. Nothing is rounded between
    the two steps.

    Parameters
    ----------
    q, k : arrays, shape ``(*batch, heads, seq, dim)``
        They may differ in their number of heads.
    q_weight, k_weight : arrays, shape ``(dim,)`` or ``(heads * dim,)``
        The first shape normalises each head (Qwen3, Flux); the second normalises
        across a token's heads (Wan, OLMo 2).
    cos, sin, positions, offset, rotary_dim, interleaved, layout, backend
        As in `rope`. Channels past `rotary_dim` are still normalised.
    eps : float
        Added to the mean square. Not negative.
    out : (array, array), optional
        Receive the results. They may be ``(q, k)``, even as slices of one array.

    Returns
    -------
    q, k : arrays
        Shaped and typed like the inputs.

    Examples
    --------
    >>> q = k = np.array([[3.0, 3.0]])
    >>> cos, sin = pk.rope_tables(1, dim=2)
    >>> pk.qk_norm_rope(q, k, [1, 1], [1, 2], cos, sin, eps=0)
    (array([[1., 1.]]), array([[1., 2.]]))
    """
    frame = Frame("q", q, layout)
    q, k = frame.lead, frame.main("k", k)
    if k.shape[-2:] != q.shape[-2:]:
        raise ValueError(
            f"k must have q's length and head size, {q.shape[-2:]}, "
            f"got {k.shape[-2:]}" + frame.layout_hint(k.shape[-3::2] == q.shape[-3::2])
        )
    call = lower_rope(frame, cos, sin, positions, offset, rotary_dim)._replace(
        interleaved=flag("interleaved", interleaved),
        k=k,
        q_weight=_check_weight(frame, "q_weight", q_weight, q),
        k_weight=_check_weight(frame, "k_weight", k_weight, k),
        eps=apply(_check_eps, eps, frame.acc_dtype),
    )
    if out is None:
        q, k = frame.run(call, backend, 2)
        return frame.leave(q), frame.leave(k)
    q_out, k_out = pair("out", out, "of arrays, for q and k")
    q_into = Destination(frame, "out[0]", q_out, q.shape, (q.dtype,), "q")
    k_into = Destination(frame, "out[1]", k_out, k.shape, (k.dtype,), "k")
    q_into.keep_apart_from(k_into)
    call = call._replace(q=spared(frame, q), k=spared(frame, k))
    q, k = frame.run(call._replace(q_out=q_into.view, k_out=k_into.view), backend, 2)
    return q_into.fill(q), k_into.fill(k)


def _check_weight(frame: Frame, name: str, value: Any, x: Operand) -> Operand:
    weight, (heads, _, dim) = frame.floats(name, value), x.shape[-3:]
    if not one_of(weight.shape, (dim,), (heads * dim,)):
        raise ValueError(
            f"{name} must have shape ({dim},) to normalise each head, or "
            f"({heads * dim},) to normalise across heads, got {weight.shape}"
        )
    return frame.place(weight)


def _check_eps(value: object, dtype: str) -> float:
    eps = number("eps", value, dtype)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    return eps
