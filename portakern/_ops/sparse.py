"""The public call for sparse attention."""

from typing import Any

from portakern._arguments.frame import Frame, Layout
from portakern._arguments.integers import as_index, extremes
from portakern._arguments.operands import attend, check_keys, check_sinks, check_values
from portakern._arguments.scalars import flag, softmax_scale
from portakern._contract import Array, SparseCall
from portakern._dispatch import check_backend
from portakern._entry import entry_point


@entry_point
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    *,
    scale: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    layout: Layout = "bhsd",
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """Compute attention in which each query sees only the keys listed for it.

    The cost follows the number of indices, not the number of keys.

    Parameters
    ----------
    q, k, v : arrays
        As in `attention`, with a head axis.
    indices : integers, shape ``(*batch, kv_heads or 1, q_len, n)``
        That shape in either layout, in any order. A negative value is an unused
        slot, and a repeated one counts each time. A value of ``kv_len`` or more
        raises `ValueError`, or gives a row of NaN where checking would stall a
        device or a trace.
    scale, sinks, return_lse, layout, out, backend
        As in `attention`.

    Returns
    -------
    out, or (out, lse)
        As in `attention`.

    Examples
    --------
    >>> q, k = np.zeros((1, 1, 4)), np.zeros((1, 3, 4))
    >>> v = np.array([[[1.0], [10.0], [3.0]]])
    >>> pk.sparse_attention(q, k, v, [[[2, 0, -1]]])
    array([[[2.]]])
    """
    check_backend(backend)
    with Frame("q", q, layout, min_rank=3) as frame:
        q, k = frame.lead, check_keys(frame, k)
        call = SparseCall(
            q,
            k,
            check_values(frame, k, v),
            _check_indices(frame, k, indices),
            softmax_scale(scale, q.shape[-1], frame.sum_dtype),
            check_sinks(frame, sinks),
            flag("return_lse", return_lse),
            unrounded=False,
            seq_major=frame.seq_major,
            out=None,
        )
        return attend(frame, call, out, backend)


def _check_indices(frame: Frame, k: Array, indices: Any) -> Array:
    indices = frame.integers("indices", indices)
    kv_heads, kv_len, _ = k.shape[-3:]
    q_len = frame.lead.shape[-2]
    shapes = [(*frame.batch, heads, q_len) for heads in (kv_heads, 1)]
    if tuple(indices.shape[:-1]) not in shapes:
        raise ValueError(
            f"indices must have shape (*batch, kv_heads or 1, q_len, n) in either "
            f"layout, so begin with {shapes[0]}, got {tuple(indices.shape)}"
        )
    span = extremes(indices)
    if span is not None and span[1] >= kv_len:
        raise ValueError(
            f"indices must be below kv_len, {kv_len}, or negative for an unused slot, "
            f"got {span[1]}"
        )
    return frame.add_axes(frame.place(as_index(indices, kv_len)))
