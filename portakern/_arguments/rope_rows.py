"""Check RoPE's tables, and work out which of their rows each token uses."""

from typing import Any

from portakern._arguments.frame import Frame
from portakern._arguments.limits import check_product
from portakern._arguments.placement import extremes
from portakern._arguments.scalars import integer, is_int
from portakern._contract.calls import RopeCall
from portakern._plans.tape import Operand, apply


def lower_rope(
    frame: Frame,
    cos: Any,
    sin: Any,
    positions: Any,
    offset: Any,
    rotary_dim: int | None,
) -> RopeCall:
    cos, sin = frame.floats("cos", cos), frame.floats("sin", sin)
    if sin.shape != cos.shape:
        raise ValueError(
            f"sin must have the shape of cos, {cos.shape}, got {sin.shape}"
        )
    heads, seq, dim = frame.lead.shape[-3:]
    _check_width(frame, cos.shape, dim, rotary_dim)
    cos, sin = frame.place(cos), frame.place(sin)
    call = RopeCall(frame.lead, cos, sin, 0, seq_major=frame.seq_major)

    if cos.ndim > 2:
        message = (
            "positions and offset need tables of shape (rows, rotary_dim / 2), but "
            f"cos has shape {cos.shape}, which gives each token its own row"
        )
        if positions is not None:
            raise ValueError(message)
        apply(_refuse_offset, offset, message)
        _check_length(frame, "cos", cos.shape[-2], seq)
        frame.per_batch("cos", cos, *cos.shape[-2:])
        return call

    rows = cos.shape[0]
    check_product("cos", "rows", rows)
    call = call._replace(cos=frame.for_all_batches(cos), sin=frame.for_all_batches(sin))
    if positions is not None:
        message = "give positions or offset, not both; add it to positions"
        apply(_refuse_offset, offset, message)
        return call._replace(positions=_check_positions(frame, positions, seq, rows))
    span = "offset", seq, rows, heads, frame.layout_hint()
    if is_int(offset):
        apply(_check_span, offset, None, *span)
        return call._replace(offset=offset if seq else 0)
    offsets = frame.per_batch("offset", frame.integers("offset", offset))
    apply(_check_span, offsets, offsets.library, *span)
    return call._replace(offsets=frame.place_indices(offsets))


def _check_width(
    frame: Frame, shape: tuple[int, ...], dim: int, rotary_dim: int | None
) -> None:
    rotated = dim if rotary_dim is None else integer("rotary_dim", rotary_dim)
    if rotated % 2 or not 0 <= rotated <= dim:
        raise ValueError(
            f"rotary_dim, which defaults to the head size of {frame.name}, must be "
            f"even and between 0 and that size, {dim}, got {rotated}"
        )
    if len(shape) < 2:
        raise ValueError(f"cos must have shape (rows, rotary_dim / 2), got {shape}")
    columns = shape[-1]
    if columns != rotated // 2:
        cure = ""
        if columns == rotated:
            cure = (
                f"; for doubled tables, pass cos[..., :{columns // 2}] if their halves "
                "are equal, or cos[..., ::2] if neighbours are, and so for sin"
            )
        elif 2 * columns <= dim:
            cure = f"; to rotate {2 * columns} channels, pass rotary_dim={2 * columns}"
        if 0 < columns < rotated and columns % 2 == 0 and rotary_dim is None:
            cure += (
                f"; if the tables are doubled, halve them and pass rotary_dim={columns}"
            )
        raise ValueError(
            f"cos and sin must have rotary_dim / 2 = {rotated // 2} columns, "
            f"got shape {shape}{cure}"
        )


def _check_positions(frame: Frame, value: Any, seq: int, rows: int) -> Operand:
    if is_int(value):
        raise TypeError(
            f"positions must hold one integer for each token, got the int {value}; "
            "to start from that position, pass offset="
        )
    positions = frame.integers("positions", value)
    if positions.ndim == 0:
        raise ValueError("positions must have shape (seq,) or (*batch, seq), got ()")
    if positions.ndim == 1:
        positions = frame.for_all_batches(positions)
    else:
        positions = frame.per_batch("positions", positions, seq)
    _check_length(frame, "positions", positions.shape[-1], seq)
    apply(_check_span, positions, positions.library, "positions", 1, rows, 1, "")
    return frame.place_indices(positions)


def _check_length(frame: Frame, name: str, length: int, seq: int) -> None:
    if length != seq:
        raise ValueError(
            f"{name} must cover the {seq} tokens of {frame.name}, got {length}"
            + frame.layout_hint(length == frame.lead.shape[-3])
        )


def _refuse_offset(offset: Any, message: str) -> None:
    if not is_int(offset) or offset != 0:
        raise ValueError(message)


def _check_span(
    firsts: Any, library: Any, name: str, count: int, rows: int, heads: int, hint: str
) -> None:
    """Check that `count` rows exist from each first row: an int, or an array's.

    In the other layout, which `hint` suggests, the count would be `heads`.
    """
    span = (firsts, firsts) if library is None else extremes(firsts, library)
    if span is None or count == 0:
        return
    low, high = span[0], span[1] + count - 1
    if low < 0 or high >= rows:
        cure = "; build longer tables" if low >= 0 else ""
        cure += hint if low >= 0 and span[1] + heads <= rows else ""
        raise ValueError(
            f"{name} must keep every token within the {rows} rows of cos and sin, "
            f"got positions from {low} to {high}{cure}"
        )
