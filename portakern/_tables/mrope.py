"""M-RoPE, where each frequency follows one of a token's several positions."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from portakern._tables.config import RopeConfig
from portakern._tables.loading import brief

Axes: TypeAlias = NDArray[np.int_]


def position_axes(
    config: RopeConfig, columns: int, shape: tuple[int, ...] | None
) -> Axes | None:
    """Say which axis each frequency follows, or None if positions have no such axes.

    `shape` is that of the positions, or None for a count.
    """
    order = config.model.order
    stated = "mrope_section" in config or config.type == "mrope"
    if not stated and not (config.model.sections or order in ("two axes", "own")):
        return None
    # Checked for plain text too, since a misfit shows that the width is wrong.
    axes = _deal(config, columns) if stated and order != "own" else None
    if shape is None or (len(shape) < 2 and not stated):
        return None
    if order == "own":
        raise ValueError(
            f"config's model_type {brief(config.model_type)} orders M-RoPE's axes in "
            "its own way, which is not supported; for plain text, give an int"
        )
    count, meaning = (
        (2, "row and column") if order == "two axes" else (3, "time, height and width")
    )
    if len(shape) >= 2 and shape[0] == count:
        return _deal(config, columns) if axes is None else axes
    rule = f"be an int or have shape ({count}, ..., seq), for {meaning}"
    if stated:
        raise ValueError(
            f"positions must {rule}, because config has mrope_section; "
            f"got shape {shape}"
        )
    config.doubts.append(
        f"positions should {rule}, because config's model has M-RoPE; "
        f"the tables take shape {shape} as a batch of plain text"
    )
    return None


def _deal(config: RopeConfig, columns: int) -> Axes:
    order, column = config.model.order, np.arange(columns)
    if order == "two axes":
        return column % 2
    in_turns = config.flag("mrope_interleaved", order == "turns")
    # The models that take turns give time whatever their sections leave over.
    sizes = _sections(config, columns, exact=not (in_turns and order == "turns"))
    if order == "time last":
        if sizes[0] != sizes[1]:
            raise ValueError(
                "config's mrope_section must begin with equal sizes for height and "
                f"width, got {sizes.tolist()}"
            )
        return np.where(column < 2 * sizes[0], 1 + column % 2, 0)
    if not in_turns:
        return np.repeat(np.arange(3), sizes)
    turns, axes = np.divmod(column, 3)
    return np.where(turns < sizes[axes], axes, 0)


def _sections(config: RopeConfig, columns: int, exact: bool) -> Axes:
    sizes = config.numbers("mrope_section", 3, config.model.sections)
    if (exact and sum(sizes) != columns) or not all(x.is_integer() for x in sizes):
        raise ValueError(
            f"config's mrope_section must be whole numbers that add up to "
            f"rotary_dim / 2 = {columns}, got {sizes}"
        )
    return np.minimum(sizes, columns).astype(int)
