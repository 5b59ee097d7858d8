"""Check ``out=``, and decide whether kernels may write straight into it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portakern._arguments.frame import Frame
from portakern._contract import Array, dtype_name
from portakern._libraries import NUMPY

# Deciding overlap exactly is NP-hard. Past this effort, assume the worst.
_OVERLAP_EFFORT = 10_000


class Destination:
    """An array given as ``out=``."""

    __slots__ = ("_array", "_footprint", "_frame", "dtype", "view")

    def __init__(
        self,
        frame: Frame,
        name: str,
        array: Array,
        shape: tuple[int, ...],
        dtypes: tuple[str, ...],
    ) -> None:
        plain = frame.sibling(name, array)
        frame.library.check_writable(name, array)
        self.dtype = dtype_name(plain)
        if self.dtype not in dtypes:
            wanted = " or ".join(dict.fromkeys(dtypes))
            raise TypeError(f"{name} must be {wanted}, got {self.dtype}")
        if array.shape != frame.caller_shape(shape):
            raise ValueError(
                f"{name} must have shape {frame.caller_shape(shape)}, "
                f"got {tuple(array.shape)}"
            )
        self._frame, self._array = frame, array
        view = frame.enter(array)
        self._footprint = frame.library.footprint(view)
        if self._footprint is not None and _overlaps_itself(self._footprint):
            raise ValueError(
                f"{name} must not overlap itself, as a broadcast array does; "
                f"got strides {self._footprint.strides}"
            )
        swapped = frame.library is NUMPY and not array.dtype.isnative
        self.view: Array | None = None
        if not swapped:
            self.view = view if plain is array else frame.enter(plain)

    def is_safe(self, inputs: Iterable[Array], own_input: Array | None = None) -> bool:
        """Say whether writing `view` spares the inputs. It may *be* its own input."""
        if self.view is None or self._footprint is None:
            return False
        footprint = self._frame.library.footprint
        if own_input is not None and own_input is not self.view:
            own = footprint(own_input)
            if _overlap(self._footprint, own) and not _coincide(self._footprint, own):
                return False
        for array in inputs:  # noqa: SIM110 - a generator would double the cost
            if _overlap(self._footprint, footprint(array)):
                return False
        return True

    def collides_with(self, other: "Destination") -> bool:
        if self._footprint is None or other._footprint is None:
            return self._array is other._array
        return _overlap(self._footprint, other._footprint)

    def fill(self, result: Array) -> Array:
        """Return the caller's array, holding the result."""
        if result is not self.view:
            self._frame.library.assign(self._array, self._frame.leave(result))
        return self._array


def needs_no_care(
    out: Array, shape: tuple[int, ...], dtype: Any, inputs: Iterable[NDArray[Any]]
) -> bool:
    """Say whether `out` is a valid NumPy destination that any kernel can write."""
    if type(out) is not np.ndarray or out.shape != shape or out.dtype != dtype:
        return False
    for array in inputs:
        if np.may_share_memory(out, array):
            return False
    if out.strides[-1] != out.itemsize:
        return False
    return bool(out.flags.writeable) and not _overlaps_itself(out)


def _overlap(first: NDArray[Any], second: NDArray[Any] | None) -> bool:
    if second is None:
        return True
    return np.may_share_memory(first, second, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def _coincide(first: NDArray[Any], second: NDArray[Any] | None) -> bool:
    if second is None or first.ctypes.data != second.ctypes.data:
        return False
    axes = zip(first.shape, first.strides, second.strides, strict=True)
    return all(size == 1 or one == other for size, one, other in axes)


def _overlaps_itself(array: NDArray[Any]) -> bool:
    if array.flags.c_contiguous or array.size == 0:
        return False
    # The common case: each axis steps over the whole extent of the finer ones.
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent:
            break
        extent += stride * (size - 1)
    else:
        return False
    # Two elements that meet first differ on some axis; shift one to index 0 there.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if _overlap(rest[:1], rest[1:]):
            return True
    return False
