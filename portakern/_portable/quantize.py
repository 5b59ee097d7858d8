"""Round rows to 8 bits, a block at a time."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf, nan, prod
from typing import Any

import numpy as np

from portakern._contract.calls import Results
from portakern._contract.dtypes import EIGHT_BITS, FLOATS, Array, acc_dtype
from portakern._portable.blocks import WORTH_RESERVING, runs

_DEVICE_BLOCK = 1 << 22  # elements: enough to hide the launches
_HOST_BLOCK = 1 << 16  # and these stay in a core's cache

_SMALLEST_NORMAL, _SMALLEST = 2.0**-126, 2.0**-149
_LARGEST = -FLOATS["float32"].lowest
_NEXT_LARGEST = _LARGEST - 2.0**104
_LARGE_SCALE = 2.0**118  # Below it, no product with 8 bits overflows.


def in_blocks(
    xp: Any, x: Array, dtype: str, store: Callable[[Array], Array]
) -> Results:
    """`store` gives float32 values the dtype, and rounds those of float8."""
    rows = partial(_any_rows, xp, dtype, store, _DEVICE_BLOCK)
    return _by_rows(xp, rows, _DEVICE_BLOCK, x)


def at_once(xp: Any, x: Array, dtype: str, store: Callable[[Array], Array]) -> Results:
    """Like `in_blocks`, for a compiler that fuses the steps."""
    return _any_rows(xp, dtype, store, None, x)


@np.errstate(all="ignore")
def on_host(x: Array, dtype: str, stored: np.dtype[Any]) -> Results:
    """Give the same bits for a NumPy array, in as few of NumPy's calls as can be."""
    if x.size <= _HOST_BLOCK:
        return _host_rows(dtype, stored, x)
    return _by_rows(np, partial(_host_rows, dtype, stored), _HOST_BLOCK, x)


def _by_rows(
    xp: Any, rows: Callable[[Array], Results], block: int, x: Array
) -> Results:
    size = prod(x.shape)
    if size > WORTH_RESERVING:  # Made in parts, too large a result would fail late.
        xp.empty(x.shape, dtype=xp.int8, device=getattr(x, "device", None))
    if size <= block or size == x.shape[-1]:
        return rows(x)
    axis = min(i for i, length in enumerate(x.shape) if length > 1)
    parts = [
        _by_rows(xp, rows, block, x[(*[slice(None)] * axis, run, ...)])
        for run in runs(x.shape[axis], max(1, block * x.shape[axis] // size))
    ]
    return tuple([xp.concat(each, axis=axis) for each in zip(*parts, strict=True)])


def _host_rows(dtype: str, stored: np.dtype[Any], x: Array) -> Results:
    if 0 < x.size <= _HOST_BLOCK:
        wide = x if x.itemsize > 2 else x.astype(np.float32)
        values = np.abs(wide, order="C")
        scale = np.maximum.reduce(values, -1, keepdims=True)
        scale /= EIGHT_BITS[dtype]
        # Both searches stop at a NaN, and start sooner than `min` and `max` do.
        least, most = scale.item(scale.argmin()), scale.item(scale.argmax())
        if least >= _SMALLEST_NORMAL and most < _LARGE_SCALE:
            scale = scale.astype(np.float32, copy=False)
            np.divide(wide, scale, values)
            if dtype == "int8":
                return np.rint(values, values).astype(stored), scale[..., 0]
            return values.astype(np.float32, copy=False).astype(stored), scale[..., 0]
    results = _any_rows(np, dtype, lambda y: y.astype(stored), _HOST_BLOCK, x)
    return tuple([np.asarray(result, order="C") for result in results])


def _any_rows(
    xp: Any, dtype: str, store: Callable[[Array], Array], block: int | None, x: Array
) -> Results:
    """A row that is longer than `block` is read twice, in pieces."""
    wide = getattr(xp, acc_dtype(x))
    if x.shape[-1] == 0:  # A sum of nothing is zero, and a maximum is an error.
        nothing = xp.astype(x, xp.float32)
        return store(nothing), xp.sum(nothing, axis=-1)

    def largest(piece: Array) -> Array:
        magnitudes = xp.abs(xp.astype(piece, wide, copy=False))
        # XLA's maximum of a large array loses NaN.
        magnitudes = xp.where(xp.isnan(magnitudes), inf, magnitudes)
        return xp.max(magnitudes, axis=-1, keepdims=True)

    def rounded(piece: Array) -> Array:
        values = _divide(xp, xp.astype(piece, wide, copy=False), xp.astype(scale, wide))
        values = xp.where(scale > 0, values, 0.0)
        values = xp.round(values) if dtype == "int8" else values
        # From float64, only some libraries round to float8 in one step.
        return store(xp.astype(values, xp.float32, copy=False))

    pieces = [x] if block is None else [x[..., i] for i in runs(x.shape[-1], block)]
    scale = _scale(xp, reduce(xp.maximum, map(largest, pieces)), EIGHT_BITS[dtype])
    parts = [rounded(piece) for piece in pieces]
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1), scale[..., 0]


def _scale(xp: Any, largest: Array, limit: float) -> Array:
    """No quotient by this scale rounds to more than `limit`, so none is clipped."""
    # Or the scale would round up, and its product with 127 overflow.
    largest = xp.where(largest == _LARGEST, _NEXT_LARGEST, largest)
    scale = xp.astype(_divide(xp, largest, limit), xp.float32)
    # A subnormal scale has so few digits that it must be rounded up.
    is_short = xp.astype(scale, largest.dtype) * limit < largest
    scale = xp.where(is_short & (scale < _SMALLEST_NORMAL), scale + _SMALLEST, scale)
    return xp.where(scale == inf, nan, scale)


def _divide(xp: Any, array: Array, divisor: Array | float) -> Array:
    """Compilers multiply by the reciprocal of a divisor that they see is repeated."""
    return array / xp.where(array == 0, xp.ones_like(array), divisor)
