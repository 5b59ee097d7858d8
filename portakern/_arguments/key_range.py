"""Lower causal masks, windows, offsets, padding and packing to key ranges."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from portakern._arguments.frame import Frame, broadcasts
from portakern._arguments.scalars import flag, integer, is_int, pair
from portakern._contract.calls import KeyRange, KeyValues
from portakern._contract.dtypes import Array
from portakern._contract.key_range import FAR, clamp, count_from
from portakern._plans.tape import MovingInt, Operand, apply

Window: TypeAlias = Sequence[int | None]
Bounds: TypeAlias = Sequence[Array | int | None]

MOVING = "q_offset", "key_range[0]", "key_range[1]"
_LONGEST_REACH = 2**30  # Beyond it, an offset cannot be saturated to fit int32.


def lower_key_range(
    frame: Frame,
    kv: KeyValues,
    causal: bool,
    window: Window | None,
    q_offset: Any,
    key_range: Bounds | None,
    alibi_slopes: Any = None,
) -> KeyRange:
    (behind, ahead), q_len = reach(causal, window), frame.lead.shape[-2]
    ends = (None, None) if key_range is None else key_range
    start, stop = pair("key_range", ends, "(start, stop)")
    is_placed = causal or window is not None or alibi_slopes is not None
    if q_offset is None and is_placed and kv.block_table is not None:
        raise ValueError(
            "q_offset must be given with causal, window or alibi_slopes and a "
            "block_table: the default puts the queries at the end of the last page. "
            "Pass q_offset=lengths - q_len, or for packed requests, give causal and "
            "window to packed_key_range instead"
        )
    if q_offset is None and is_placed and stop is not None:
        apply(_check_equal_lengths, q_len, kv)
    start, starts = _bound(frame, "key_range[0]", start)
    stop, stops = _bound(frame, "key_range[1]", stop)
    q_offsets, excess = None, 0
    if is_int(q_offset) and not isinstance(q_offset, MovingInt):
        excess = q_offset - clamp(q_offset, -FAR, FAR)  # The window takes it up.
        q_offset -= excess
    elif q_offset is not None and not is_int(q_offset):
        offsets, q_offset = _offsets(frame, q_offset), None

        def edge(shift: int, given: Any, tighter: Any) -> Any:
            xp, kv_len = offsets.library.xp, apply(getattr, kv, "kv_len")
            keys = offsets.like(apply(count_from, xp, offsets, shift, q_len, kv_len))
            keys = frame.place(keys)
            return keys if given is None else apply(tighter, keys, given)

        if behind is not None and behind > _LONGEST_REACH:
            starts, behind = edge(-behind, starts, frame.library.xp.maximum), None
        if ahead is not None and ahead > _LONGEST_REACH:
            stops, ahead = edge(ahead + 1, stops, frame.library.xp.minimum), None
        q_offsets = frame.place_indices(offsets)
    behind = None if behind is None else clamp(behind - excess, -2 * FAR, 2 * FAR)
    ahead = None if ahead is None else clamp(ahead + excess, -2 * FAR, 2 * FAR)
    return KeyRange(q_offset, behind, ahead, start, stop, q_offsets, starts, stops)


def reach(causal: bool, window: Any) -> tuple[int | None, int | None]:
    """Say how many keys a query sees behind and ahead of its own position."""
    causal = flag("causal", causal)
    if window is None:
        return None, 0 if causal else None
    if is_int(window):
        raise ValueError(
            f"window={window} is ambiguous: pass (left, right), the number of keys "
            "seen on each side, such as (size - 1, 0) for a causal sliding window"
        )
    left, right = pair("window", window, "(left, right)")
    behind = None if left is None else integer("window[0]", left)
    ahead = None if right is None else integer("window[1]", right)
    if min(behind or 0, ahead or 0) < 0:
        raise ValueError(
            f"window must not be negative, got {window}; None means unbounded"
        )
    return behind, 0 if causal else ahead


def _offsets(frame: Frame, value: Any) -> Operand:
    """Check an array of offsets: one for each batch row, or for each query."""
    offsets, q_len = frame.integers("q_offset", value), frame.lead.shape[-2]
    by_row, by_query = frame.batch, (*frame.batch, q_len)
    if broadcasts(offsets.shape, by_query):
        return frame.per_batch("q_offset", offsets, q_len)
    if offsets.ndim and not broadcasts(offsets.shape, by_row):
        raise ValueError(
            f"q_offset must have shape {by_row}, or {by_query} to place each query, "
            f"where axes of size 1 broadcast, got {offsets.shape}"
        )
    return frame.per_batch("q_offset", offsets).expand(0, 1)


def _bound(frame: Frame, name: str, value: Any) -> tuple[Any, Any]:
    """Sort one end of ``key_range`` into a number or an array."""
    if value is None or isinstance(value, MovingInt):
        return value, None
    if is_int(value):
        return clamp(int(value), 0, FAR), None
    bounds = frame.per_batch(name, frame.integers(name, value), frame.lead.shape[-2])
    return None, frame.place_indices(bounds)


def _check_equal_lengths(q_len: int, kv: KeyValues) -> None:
    if q_len != kv.kv_len:
        raise ValueError(
            "q_offset must be given with causal, window or alibi_slopes, a key_range "
            f"stop, and q_len ({q_len}) != kv_len ({kv.kv_len}): the default puts the "
            "queries at the end of k, not at the stop. For a partly filled cache, pass "
            "q_offset=lengths - q_len"
        )
