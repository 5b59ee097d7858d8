"""Fill tables of cos and sin, in the library and dtype that are asked for."""

import math
from typing import Any

import numpy as np

from portakern._arguments.dtype_option import check_available, dtype_option
from portakern._contract.dtypes import FLOATS, Array
from portakern._libraries import NUMPY, find_library, library_of
from portakern._libraries.numpy import numpy_dtype
from portakern._tables.frequencies import Floats
from portakern._tables.loading import brief
from portakern._tables.mrope import Axes

MAX_ENTRIES = 2**31
# Tables are filled in blocks, so that float64 angles need little memory beside them.
_BLOCK_ENTRIES = 2**18


class Form:
    """The library, device and dtype in which tables are wanted."""

    def __init__(self, dtype: Any, like: Array | None, positions: Any) -> None:
        self.like = positions if like is None else like
        if like is None:
            self.library = find_library(positions) or NUMPY
        else:
            self.library = library_of("like", like)
        self.dtype = "float32" if dtype is None else dtype_option(dtype, FLOATS)
        check_available(self.dtype, self.library, self.like)

    def tables(
        self,
        places: Floats,
        frequencies: Floats,
        axes: Axes | None = None,
        gain: float = 1.0,
    ) -> tuple[Array, Array]:
        """Build tables from `places`, whose last axis each column picks from."""
        *shape, count = places.shape
        rows, columns = places.reshape(-1, count), len(frequencies)
        check_size("positions", len(rows), columns)
        self._check_range(rows, frequencies, gain)
        cos, sin = (
            np.empty((len(rows), columns), numpy_dtype(self.dtype)) for _ in range(2)
        )
        step = _BLOCK_ENTRIES // max(columns, 1)
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            angles = (rows[block] if axes is None else rows[block, axes]) * frequencies
            cos[block], sin[block] = gain * np.cos(angles), gain * np.sin(angles)
        cos, sin = cos.reshape(*shape, columns), sin.reshape(*shape, columns)
        place = self.library.from_host
        return place(cos, self.like), place(sin, self.like)

    def _check_range(self, places: Floats, frequencies: Floats, gain: float) -> None:
        farthest = float(max(places.max(initial=0), -places.min(initial=0)))
        fastest = float(frequencies.max(initial=0))
        if not math.isfinite(farthest * fastest):
            raise ValueError(
                "positions times frequencies must be finite, "
                f"got {farthest:g} times {fastest:g}"
            )
        if not gain <= -FLOATS[self.dtype].lowest:
            raise ValueError(
                f"config's attention factor must be finite in {self.dtype}, "
                f"got {gain:g}"
            )


def check_size(name: str, rows: int, columns: int) -> None:
    if rows * max(columns, 1) > MAX_ENTRIES:
        raise ValueError(
            f"{name} must make tables of at most 2**31 entries each, but there are "
            f"{brief(rows)} of them; build tables only for the {name} in use"
        )
