"""The public attention call."""

from typing import Any

from portakern._arguments.dropout import with_dropout
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import MOVING, Bounds, Window, lower_key_range
from portakern._arguments.key_values import check_key_values
from portakern._arguments.operands import attend, lower_scoring
from portakern._contract.calls import AttentionCall
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned


@planned(*MOVING, "seed", growing=True)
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
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
    block_table: Array | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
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

    The steps are: scale, cap, add a float `mask`, `bias` and ALiBi, hide keys, take
    the softmax, and drop weights.

    Parameters
    ----------
    q : array, shape ``(*batch, q_heads, q_len, dim)``
        float16, bfloat16, float32 or float64. A 2-D array is a single head, and
        then `mask` and ``lse`` have no head axis either.
    k : array, shape ``(*batch, kv_heads, kv_len, dim)``
        Query head ``h`` reads head ``h // (q_heads // kv_heads)``. The dtype may
        differ from that of `q`, and with `k_scale` may be int8 or float8_e4m3fn.
    v : array, shape ``(*batch, kv_heads, kv_len, value_dim)``
        Of the same dtype as `k`.
    causal : bool
        See only ``j <= p``.
    window : (left, right), optional
        See only ``p - left <= j <= p + right``. None leaves a side open.
    q_offset : int, or integers of shape batch or ``(*batch, q_len)``, optional
        By default ``kv_len - q_len``: the queries are the newest tokens. It must
        be given when `causal`, `window` or `alibi_slopes` meets a `key_range` stop
        and the two lengths differ, or meets a `block_table`.
    key_range : (start, stop), optional
        See only ``start <= j < stop``. Each is None, an int, or integers of shape
        ``(*batch, q_len)``, where axes of size 1 broadcast.
    mask : array, optional
        Broadcasts to ``(*batch, q_heads, q_len, kv_len)`` in either layout, from
        that rank or from at most 2 axes. A boolean True attends. Floats are added
        to the scores, and hide a key at ``-inf`` or at their dtype's lowest value.
    bias : array, optional
        Floats that broadcast as `mask` does, independently of it, and are added to
        the scores. Only ``-inf`` hides a key.
    alibi_slopes : array, shape (q_heads,), optional
        Constants. ``slope * abs(p - j)`` is taken from each score.
    scale : float, optional
        By default ``1 / sqrt(dim)``.
    softcap : float, optional
        Scores become ``softcap * tanh(s / softcap)``, before anything is added.
    sinks : array, shape (q_heads,), optional
        One more logit in each head's softmax, which carries no value.
    dropout : float
        The share of weights to zero, in ``[0, 1)`` and good to ``2**-16``. The
        others are divided by ``1 - dropout``. It leaves ``lse`` alone.
    seed : int in ``[0, 2**63)``, or an integer array of one element, optional
        With the batch row, the head, ``i`` and ``j``, it alone decides which weights
        are dropped. For tensors, the default comes from PyTorch's generator.
    block_table : integers, shape ``(*batch, n)``, optional
        Makes `k` and `v` pools of shape ``(pages, kv_heads, page_size, dim)``, or
        ``(pages, page_size, kv_heads, dim)`` with ``"bshd"``. Key ``j`` is row
        ``j % page_size`` of page ``block_table[..., j // page_size]``, and ``kv_len``
        is ``n * page_size``. A negative entry hides its keys. One of ``pages`` or
        more raises `ValueError`, or where checking would stall a device or a trace,
        gives NaN to the queries that see its keys.
    k_scale, v_scale : float or array, optional
        Required with 8 bits, and only then: the key is ``k * k_scale``. An array has
        the shape of `k` without its last axis, where axes of size 1 broadcast.
        See `quantize`.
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
    frame = Frame("q", q, layout)
    kv = check_key_values(frame, k, v, block_table, (k_scale, v_scale))
    keys = lower_key_range(frame, kv, causal, window, q_offset, key_range, alibi_slopes)
    scoring = lower_scoring(frame, kv, keys, scale, softcap, mask, bias, alibi_slopes)
    scoring = with_dropout(frame, scoring, dropout, seed, may_draw=True)
    call = AttentionCall(frame.lead, kv, scoring)
    return attend(frame, call, sinks, return_lse, out, backend)
