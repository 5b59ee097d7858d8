"""The public calls for sparse attention and its gradients."""

from typing import Any

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.gradients import differentiate
from portakern._arguments.key_range import MOVING, Bounds, lower_key_range
from portakern._arguments.key_values import check_key_values, refuse_eight_bits
from portakern._arguments.lists import BlockSize, lower_lists
from portakern._arguments.operands import attend, lower_scoring
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned


@planned(*MOVING, growing=True)
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    *,
    block_size: BlockSize = (1, 1),
    causal: bool = False,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    sinks: Array | None = None,
    block_table: Array | None = None,
    k_scale: Array | float | None = None,
    v_scale: Array | float | None = None,
    return_lse: bool = False,
    layout: Layout = "bhsd",
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """Compute attention in which each query sees only the keys listed for it.

    The cost follows the number of listed keys, not the number of keys.

    Parameters
    ----------
    q, k, v : arrays
        As in `attention`, with a head axis.
    indices : integers, shape ``(*batch, kv_heads or 1, q_len, n)`` or ``(q_len, n)``
        That shape in either layout, where batch axes of size 1 broadcast. The order
        is free. A negative value is an unused slot, and a repeated one counts each
        time. A value past the keys raises `ValueError`, or gives its queries NaN
        where checking would stall a device or a trace. See `neighborhood_indices`
        and `lightning_indexer`.
    block_size : (bq, bk)
        `indices` has one row for each ``bq`` queries, and the value ``b`` stands for
        the keys from ``b * bk`` up to ``(b + 1) * bk``. The last block of either kind
        may be short.
    causal, q_offset, key_range
        As in `attention`. They hide keys among those listed.
    bias : array, optional
        Floats that broadcast to ``(*batch, q_heads, q_len, n)`` in either layout: one
        for each slot, added to its score. With three axes, the first is the heads.
        ``-inf`` hides the slot. It needs ``block_size=(1, 1)``.
    scale, sinks, block_table, k_scale, v_scale, return_lse, layout, out, backend
        As in `attention`. With a table, `indices` still count a row's own keys.

    Returns
    -------
    out, or (out, lse)
        As in `attention`.

    Examples
    --------
    >>> q, k = np.zeros((1, 1, 4)), np.zeros((1, 3, 4))
    >>> v = np.array([[[1.0], [10.0], [3.0]]])
    >>> pk.sparse_attention(q, k, v, [[2, 0, -1]])
    array([[[2.]]])
    >>> pk.sparse_attention(q, k, v, [[0]], block_size=(1, 2))
    array([[[5.5]]])
    """
    frame = Frame("q", q, layout, min_rank=3)
    kv = check_key_values(frame, k, v, block_table, (k_scale, v_scale))
    keys = lower_key_range(frame, kv, causal, None, q_offset, key_range)
    scoring = lower_scoring(frame, kv, keys, scale)
    call = lower_lists(frame, kv, scoring, indices, block_size, bias)
    return attend(frame, call, sinks, return_lse, out, backend)


@planned(*MOVING)
def sparse_attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
    block_size: BlockSize = (1, 1),
    causal: bool = False,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    return_dbias: bool = False,
    layout: Layout = "bhsd",
    backend: str | None = None,
) -> tuple[Array, ...]:
    """Compute the gradients of `sparse_attention`.

    Time and memory are linear in the listed pairs and the arrays. The sums have a
    fixed order, however many queries list a key.

    Parameters
    ----------
    dout, q, k, v, out, lse, dlse, return_dbias
        As in `attention_backward`, with a head axis.
    indices, block_size, causal, q_offset, key_range, bias, scale, layout
        Those of the forward call.
    backend : str, optional
        As in `attention`.

    Returns
    -------
    dq, dk, dv, and with `return_dbias`, dbias
        As in `attention_backward`. A key that no query sees gets zeros, and so does
        the bias of a slot that is unused or hidden.

    Examples
    --------
    >>> q, k, v = np.zeros((1, 2, 4)), np.zeros((1, 3, 4)), np.ones((1, 3, 1))
    >>> indices = [[0, 2], [2, -1]]
    >>> out, lse = pk.sparse_attention(q, k, v, indices, return_lse=True)
    >>> dq, dk, dv = pk.sparse_attention_backward(
    ...     np.ones_like(out), q, k, v, indices, out, lse
    ... )
    >>> dv.ravel()
    array([0.5, 0. , 1.5])
    """
    frame = Frame("q", q, layout, min_rank=3)
    refuse_eight_bits("sparse_attention_backward", k=k, v=v)
    kv = check_key_values(frame, k, v)
    keys = lower_key_range(frame, kv, causal, None, q_offset, key_range)
    scoring = lower_scoring(frame, kv, keys, scale)
    forward = lower_lists(frame, kv, scoring, indices, block_size, bias)
    results = out, dout, lse, dlse
    return differentiate(frame, forward, results, (k, v, bias), return_dbias, backend)
