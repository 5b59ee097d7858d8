"""Check ``out=``, and decide whether kernels may write straight into it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from portakern._arguments.frame import Frame
from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._plans.tape import Operand, apply

# Deciding overlap exactly is NP-hard. Past this effort, assume the worst.
_OVERLAP_EFFORT: Any = 10_000


class Destination:
    """An array given as ``out=``. It may be the very argument named `own_input`."""

    def __init__(
        self,
        frame: Frame,
        name: str,
        value: Any,
        shape: tuple[int, ...],
        dtypes: tuple[str, ...],
        own_input: str = "",
    ) -> None:
        array, arguments = frame.sibling(name, value), frame.tape.arguments
        self._frame = frame
        self._given: Operand = arguments[name]
        if array.dtype not in dtypes:
            wanted = " or ".join(dict.fromkeys(dtypes))
            raise TypeError(f"{name} must be {wanted}, got {array.dtype}")
        if array.shape != frame.caller_shape(shape):
            raise ValueError(
                f"{name} must have shape {frame.caller_shape(shape)}, got {array.shape}"
            )
        own = arguments.get(own_input)
        others = (own_input, "out", "out[0]", "out[1]")
        inputs = [x for argument, x in arguments.items() if argument not in others]
        self.view = frame.enter(array).then(
            _if_safe, frame.library, name, self._given, array, own, *inputs
        )

    def keep_apart_from(self, other: "Destination") -> None:
        apply(_check_apart, self._frame.library, self._given, other._given)

    def fill(self, result: Operand) -> Operand:
        """Stand in for the caller's array, once it holds the result."""
        frame = self._frame
        return self._given.then(
            _fill, frame.library, self.view, result, frame.leave(result)
        )


def spared(frame: Frame, array: Operand) -> Operand:
    """Keep an input that a result may overwrite, for a backward pass to read."""
    if not frame.library.saves_inputs:
        return array
    given = [x for x in frame.tape.arguments.values() if x.library is frame.library]
    return array.then(frame.library.spare, *given)


def _if_safe(
    view: Array,
    library: Library,
    name: str,
    out: Array,
    plain: Array,
    own_input: Array | None,
    *inputs: Array,
) -> Array | None:
    """Return the view of `out`, unless writing it could spoil an input."""
    library.check_writable(name, out)
    footprint = library.footprint
    memory = footprint(out)
    if memory is None:
        return None
    if _overlaps_itself(memory):
        raise ValueError(
            f"{name} must not overlap itself, as a broadcast array does; "
            f"got strides {memory.strides}"
        )
    if plain is not out and not _overlap(memory, footprint(plain)):
        return None  # Its plain form is a copy.
    if own_input is not None and own_input is not out:
        own = footprint(own_input)
        if _overlap(memory, own) and not _coincide(memory, own):
            return None
    for array in inputs:
        if _overlap(
            memory, array if isinstance(array, np.ndarray) else footprint(array)
        ):
            return None
    return view


def _check_apart(library: Library, first: Array, second: Array) -> None:
    one, other = library.footprint(first), library.footprint(second)
    if first is second if one is None or other is None else _overlap(one, other):
        raise ValueError("out[0] and out[1] must not overlap each other")


def _fill(
    out: Array, library: Library, view: Array, result: Array, laid_out: Array
) -> Array:
    if result is not view:
        library.assign(out, laid_out)
    return out


def _overlap(first: NDArray[Any], second: NDArray[Any] | None) -> bool:
    return second is None or np.may_share_memory(first, second, _OVERLAP_EFFORT)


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
