"""The public RoPE calls."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from portakern._arguments.destination import Destination
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.rope_rows import check_tables
from portakern._arguments.scalars import flag, number, pair
from portakern._contract import Array, Results, RopeCall, dtype_name
from portakern._dispatch import check_backend
from portakern._entry import entry_point
from portakern._libraries.batching import run_batched
from portakern._records import arrays_in
from portakern._shortcut import (
    find_norm_slot,
    find_slot,
    is_repeatable,
    remember_norm_rope,
    remember_rope,
)


@entry_point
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
    options, slot = (rotary_dim, interleaved, inverse, layout, backend), None
    if type(x) is ndarray and type(offset) is int and positions is None:
        slot = find_slot(x, cos, sin, options)
        if slot and (result := slot[0](x, cos, sin, offset, out)) is not None:
            return result

    check_backend(backend)
    with Frame("x", x, layout) as frame:
        call = RopeCall(
            (frame.lead,),
            *check_tables(frame, cos, sin, positions, offset, rotary_dim),
            interleaved=flag("interleaved", interleaved),
            inverse=flag("inverse", inverse),
            weights=None,
            eps=0.0,
            seq_major=frame.seq_major,
            out=None,
        )
        if out is None:
            (result,) = run_batched(frame.library, call, frame.batch, backend)
            result = frame.leave(result)
        else:
            shape = frame.lead.shape
            destination = Destination(frame, "out", out, shape, (frame.dtype,))
            (result,) = _rotate_into(frame, call, backend, destination)
    if slot == [] and cos.ndim == 2 and is_repeatable(options, backend):
        remember_rope(slot, frame, call)
    return result


@entry_point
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
    options, slot = (rotary_dim, interleaved, eps, layout, backend), None
    if type(q) is ndarray and type(offset) is int and positions is None:
        arrays = q, k, q_weight, k_weight, cos, sin
        slot = find_norm_slot(arrays, options)
        if slot and (results := slot[0](arrays, offset, out)) is not None:
            q, k = results
            return q, k

    check_backend(backend)
    with Frame("q", q, layout) as frame:
        q, k = frame.lead, frame.main("k", k)
        if k.shape[-2:] != q.shape[-2:]:
            raise ValueError(
                f"k must have q's length and head size, {tuple(q.shape[-2:])}, "
                f"got {tuple(k.shape[-2:])}{frame.layout_hint}"
            )
        eps = number("eps", eps, frame.sum_dtype)
        if eps < 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        call = RopeCall(
            (q, k),
            *check_tables(frame, cos, sin, positions, offset, rotary_dim),
            interleaved=flag("interleaved", interleaved),
            inverse=False,
            weights=(
                _check_weight(frame, "q_weight", q_weight, q),
                _check_weight(frame, "k_weight", k_weight, k),
            ),
            eps=eps,
            seq_major=frame.seq_major,
            out=None,
        )
        if out is None:
            q, k = run_batched(frame.library, call, frame.batch, backend)
            q, k = frame.leave(q), frame.leave(k)
        else:
            q_out, k_out = pair("out", out, "of arrays, for q and k")
            q, k = _rotate_into(
                frame,
                call,
                backend,
                Destination(frame, "out[0]", q_out, q.shape, (frame.dtype,)),
                Destination(frame, "out[1]", k_out, k.shape, (dtype_name(k),)),
            )
    if slot == [] and cos.ndim == 2 and is_repeatable(options, backend):
        remember_norm_rope(slot, frame, call)
    return q, k


def _check_weight(frame: Frame, name: str, weight: Any, x: Array) -> Array:
    weight = frame.floats(name, weight)
    heads, _, dim = x.shape[-3:]
    if weight.shape not in ((dim,), (heads * dim,)):
        raise ValueError(
            f"{name} must have shape ({dim},) to normalise each head, or "
            f"({heads * dim},) to normalise across heads, got {tuple(weight.shape)}"
        )
    return frame.place(weight)


def _rotate_into(
    frame: Frame, call: RopeCall, backend: str | None, *outs: Destination
) -> Results:
    inputs = arrays_in((call.cos, call.sin, call.positions, call.weights))
    safe = outs[0].is_safe([*call.xs[1:], *inputs], call.xs[0])
    if len(outs) == 2:
        if outs[0].collides_with(outs[1]):
            raise ValueError("out[0] and out[1] must not overlap each other")
        safe = safe and outs[1].is_safe([call.xs[0], *inputs], call.xs[1])
    if safe:
        call = call._replace(out=tuple([out.view for out in outs]))
    results = run_batched(frame.library, call, frame.batch, backend)
    return tuple(map(Destination.fill, outs, results))
