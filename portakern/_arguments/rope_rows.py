"""Check RoPE's tables, and work out which of their rows each token uses."""

from typing import Any, NamedTuple

from portakern._arguments.frame import Frame
from portakern._arguments.integers import (
    as_index,
    counting_up,
    extremes,
    shift_and_clip,
)
from portakern._arguments.key_range import batch_offsets
from portakern._arguments.scalars import integer, is_int
from portakern._contract import Array


class TableRows(NamedTuple):
    cos: Array
    sin: Array
    positions: Array | None
    offset: int


def check_tables(
    frame: Frame,
    cos: Any,
    sin: Any,
    positions: Any,
    offset: Any,
    rotary_dim: int | None,
) -> TableRows:
    cos, sin = frame.floats("cos", cos), frame.floats("sin", sin)
    if sin.shape != cos.shape:
        raise ValueError(
            f"sin must have the shape of cos, {tuple(cos.shape)}, "
            f"got {tuple(sin.shape)}"
        )
    seq, dim = frame.lead.shape[-2:]
    _check_width(frame, tuple(cos.shape), dim, rotary_dim)
    cos, sin = frame.place(cos), frame.place(sin)
    has_offset = not is_int(offset) or offset != 0

    if cos.ndim > 2:
        if positions is not None or has_offset:
            raise ValueError(
                "positions and offset need tables of shape (rows, rotary_dim / 2), but "
                f"cos has shape {tuple(cos.shape)}, which gives each token its own row"
            )
        _check_length(frame, "cos", cos.shape[-2], seq)
        return TableRows(frame.per_batch("cos", cos, *cos.shape[-2:]), sin, None, 0)

    rows = cos.shape[0]
    cos, sin = frame.for_all_batches(cos), frame.for_all_batches(sin)
    if positions is not None:
        if has_offset:
            raise ValueError("give positions or offset, not both; add it to positions")
        return TableRows(cos, sin, _check_positions(frame, positions, seq, rows), 0)
    if is_int(offset):
        offset = int(offset) if seq else 0
        _check_span(frame, "offset", (offset, offset), seq, rows)
        return TableRows(cos, sin, None, offset)
    offsets = batch_offsets(frame, "offset", offset)
    _check_span(frame, "offset", extremes(offsets), seq, rows)
    positions = counting_up(shift_and_clip(offsets, 0, -seq, rows), seq)
    return TableRows(cos, sin, frame.place(positions), 0)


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
                f"; for doubled tables, pass cos[..., :{columns // 2}], and so for sin"
            )
        elif 2 * columns <= dim:
            cure = f"; to rotate part of each head, pass rotary_dim={2 * columns}"
        raise ValueError(
            f"cos and sin must have rotary_dim / 2 = {rotated // 2} columns, "
            f"got shape {shape}{cure}"
        )


def _check_positions(frame: Frame, positions: Any, seq: int, rows: int) -> Array:
    if is_int(positions):
        raise TypeError(
            f"positions must hold one integer for each token, got the int {positions}; "
            "to start from that position, pass offset="
        )
    positions = frame.integers("positions", positions)
    if positions.ndim == 1:
        positions = frame.for_all_batches(positions)
    else:
        positions = frame.per_batch("positions", positions, seq)
    _check_length(frame, "positions", positions.shape[-1], seq)
    _check_span(frame, "positions", extremes(positions), 1, rows)
    return frame.place(as_index(positions, rows))


def _check_length(frame: Frame, name: str, length: int, seq: int) -> None:
    if length != seq:
        raise ValueError(
            f"{name} must cover the {seq} tokens of {frame.name}, got {length}"
            + frame.layout_hint
        )


def _check_span(
    frame: Frame, name: str, firsts: tuple[int, int] | None, count: int, rows: int
) -> None:
    """Check that `count` rows exist after the least and the greatest first row."""
    if firsts is None or count == 0:
        return
    low, high = firsts[0], firsts[1] + count - 1
    if low < 0 or high >= rows:
        cure = "; build longer tables" + frame.layout_hint if high >= rows else ""
        raise ValueError(
            f"{name} must keep every token within the {rows} rows of cos and sin, "
            f"got positions from {low} to {high}{cure}"
        )
