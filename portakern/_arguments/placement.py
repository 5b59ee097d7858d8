"""Steps that read, convert and place a plan's small arguments when it runs."""

import numpy as np

from portakern._contract.dtypes import FLOATS, INTEGERS, Array, dtype_name
from portakern._contract.key_range import FAR, shift_and_clip
from portakern._libraries import NUMPY, Library
from portakern._libraries.numpy import without_repeats

# Up to this size, even a copy costs less than NumPy's `max` takes to start.
_FEW = 4096


def place(array: Array, library: Library, like: Array, addend: str) -> Array:
    """Put a NumPy array beside `like`, in 32 bits if its device lacks the dtype."""
    compact, dtype = without_repeats(array), dtype_name(array)
    if library.dtype(dtype, like) is None:
        if dtype in INTEGERS:  # They saturate, so that a bad index stays bad.
            compact = np.clip(compact, -(2**31), 2**31 - 1).astype(np.int32)
        elif addend == "bias":  # What is finite stays so.
            lowest = FLOATS["float32"].lowest
            within = np.clip(compact.astype(np.float64), lowest, -lowest)
            compact = np.where(np.isinf(compact), compact, within).astype(np.float32)
        else:
            # In another dtype, a mask's lowest value would not hide.
            hides = (addend == "mask") & (compact == FLOATS[dtype].lowest)
            with np.errstate(over="ignore"):
                compact = np.where(hides, -np.inf, compact.astype(np.float32))
    placed = library.from_host(compact, like)
    if addend == "mask" or compact.shape == array.shape:
        return placed
    return library.xp.broadcast_to(placed, array.shape)


def as_index(array: Array, library: Library) -> Array:
    """Convert integers to a dtype that kernels read. A bad index stays bad."""
    if library is NUMPY and (compact := without_repeats(array)).size < array.size:
        return np.broadcast_to(as_index(compact, library), array.shape)
    if dtype_name(array) in ("uint32", "uint64"):
        return shift_and_clip(library.xp, array, 0, 0, FAR)
    return library.xp.astype(array, library.xp.int32, copy=False)


def greatest(array: Array, library: Library) -> int | None:
    """Return the greatest value, unless there is none or reading it would stall."""
    values = library.host_view(array)
    if values is None or values.size == 0:
        return None
    if values.size < _FEW:
        return values.item(values.argmax())  # type: ignore[no-any-return]
    return int(without_repeats(values).max())


def extremes(array: Array, library: Library) -> tuple[int, int] | None:
    """Likewise return the least and the greatest."""
    values = library.host_view(array)
    if values is None or values.size == 0:
        return None
    if values.size < _FEW:
        return values.item(values.argmin()), values.item(values.argmax())
    values = without_repeats(values)
    return int(values.min()), int(values.max())
