"""The public attention call."""

from typing import Any

from numpy import ndarray

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import Bounds, Window, lower_key_range
from portakern._arguments.operands import (
    attend,
    check_keys,
    check_scoring,
    check_sinks,
    check_values,
)
from portakern._arguments.scalars import flag
from portakern._contract import Array, AttentionCall
from portakern._dispatch import check_backend
from portakern._entry import entry_point
from portakern._shortcut import find_slot, is_repeatable, remember_attention


@entry_point
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    layout: Layout = "bhsd",
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """Compute ``softmax(scale * q @ k.T) @ v`` without storing the scores.

    Query ``i`` stands at position ``p = q_offset + i``, and sees key ``j`` when
    every one of `causal`, `window`, `key_range` and `mask` allows it. A query
    that sees no key gets zeros. A key that no query of its group sees may hold
    anything, NaN included.

    Parameters
    ----------
    q : array, shape ``(*batch, q_heads, q_len, dim)``
        float16, bfloat16, float32 or float64. A 2-D array is a single head, and
        then `mask` and ``lse`` have no head axis either.
    k : array, shape ``(*batch, kv_heads, kv_len, dim)``
        Query head ``h`` reads head ``h // (q_heads // kv_heads)``. The dtype may
        differ from that of `q`.
    v : array, shape ``(*batch, kv_heads, kv_len, value_dim)``
        Of the same dtype as `k`.
    causal : bool
        See only ``j <= p``.
    window : (left, right), optional
        See only ``p - left <= j <= p + right``. None leaves a side open.
    q_offset : int, or integers of shape batch, optional
        By default ``kv_len - q_len``: the queries are the newest tokens. It must
        be given when `causal` or `window` meets a `key_range` stop and the two
        lengths differ.
    key_range : (start, stop), optional
        See only ``start <= j < stop``. Each is None, an int, or integers of shape
        ``(*batch, q_len)``, where axes of size 1 broadcast.
    mask : array, optional
        Broadcasts to ``(*batch, q_heads, q_len, kv_len)`` in either layout, from
        that rank or from at most 2 axes. A boolean True attends. Floats are added
        to the scores, and hide a key at ``-inf`` or at their dtype's lowest value.
    scale : float, optional
        By default ``1 / sqrt(dim)``.
    softcap : float, optional
        Scores become ``softcap * tanh(s / softcap)``, before `mask` is added.
    sinks : array, shape (q_heads,), optional
        One more logit in each head's softmax, which carries no value.
    return_lse : bool
        Also return the natural log of each softmax's denominator.
    layout : {"bhsd", "bshd"}
        With ``"bshd"``, the arrays are ``(*batch, seq, heads, dim)``.
    out : array, optional
        Receives the result. With half-precision `q` it may be float32, which
        keeps the result unrounded.
    backend : {"numba", "cupy", "nki", "portable"}, optional
        By default, the one that belongs to the arrays' memory.

    Returns
    -------
    out : array, shape ``(*batch, q_heads, q_len, value_dim)``
        In the library, layout and dtype of `q`.
    lse : array, shape ``(*batch, q_heads, q_len)``
        Only with `return_lse`. float32, or float64 if `q` is.

    Examples
    --------
    >>> q = k = np.zeros((3, 4), np.float32)
    >>> v = np.array([[3], [6], [0]], np.float32)
    >>> pk.attention(q, k, v, causal=True)
    array([[3. ],
           [4.5],
           [3. ]], dtype=float32)
    """
    # A signature tells 1 from 1.0 and True, but not inside a tuple.
    sides = window if type(window) is tuple and len(window) == 2 else (window,)
    options = causal, q_offset, scale, softcap, return_lse, layout, backend, *sides
    slot = None
    if type(q) is ndarray and key_range is mask is sinks is None:
        slot = find_slot(q, k, v, options)
        if slot and (results := slot[0](q, k, v, out)) is not None:
            return results

    check_backend(backend)
    with Frame("q", q, layout) as frame:
        q, k = frame.lead, check_keys(frame, k)
        v = check_values(frame, k, v)
        q_len, kv_len = q.shape[-2], k.shape[-2]
        keys = lower_key_range(
            frame, q_len, kv_len, causal, window, q_offset, key_range
        )
        call = AttentionCall(
            q,
            k,
            v,
            check_scoring(frame, kv_len, keys, mask, scale, softcap),
            check_sinks(frame, sinks),
            flag("return_lse", return_lse),
            unrounded=False,
            seq_major=frame.seq_major,
            out=None,
        )
        results = attend(frame, call, out, backend)
    if slot == [] and is_repeatable(options, backend):
        remember_attention(slot, frame, call)
    return results
