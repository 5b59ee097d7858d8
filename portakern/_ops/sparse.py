"""The public call for sparse attention."""

from typing import Any

from portakern._arguments.frame import Frame, Layout, one_of
from portakern._arguments.key_values import check_key_values
from portakern._arguments.limits import SLOTS, check_size
from portakern._arguments.operands import attend, lower_scoring
from portakern._arguments.placement import greatest
from portakern._contract.calls import AttentionCall, KeyRange, KeyValues
from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._plans.signature import planned
from portakern._plans.tape import Operand, apply


@planned(growing=True)
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    *,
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
    >>> pk.sparse_attention(q, k, v, [[[2, 0, -1]]])
    array([[[2.]]])
    """
    frame = Frame("q", q, layout, min_rank=3)
    kv = check_key_values(frame, k, v, block_table, (k_scale, v_scale))
    indices = _check_indices(frame, kv, indices)
    scoring = lower_scoring(frame, kv, KeyRange(), scale)
    call = AttentionCall(frame.lead, kv, scoring, indices)
    return attend(frame, call, sinks, return_lse, out, backend)


def _check_indices(frame: Frame, kv: KeyValues, value: Any) -> Operand:
    indices, q_len = frame.integers("indices", value), frame.lead.shape[-2]
    shapes = [(*frame.batch, heads, q_len) for heads in (kv.kv_heads, 1)]
    if not one_of(indices.shape[:-1], *shapes):
        raise ValueError(
            f"indices must have shape (*batch, kv_heads or 1, q_len, n) in either "
            f"layout, so begin with {shapes[0]}, got {indices.shape}"
        )
    check_size("indices", "slots for a query", indices.shape[-1], SLOTS)
    apply(_check_values, indices, indices.library, kv)
    return frame.add_axes(frame.place_indices(indices))


def _check_values(indices: Array, library: Library, kv: KeyValues) -> None:
    last = greatest(indices, library)
    if last is not None and last >= kv.kv_len:
        raise ValueError(
            f"indices must be below kv_len, {kv.kv_len}, or negative for an unused "
            f"slot, got {last}"
        )
