"""Arithmetic and checks on index arrays of any integer dtype, free of overflow."""

from portakern._contract import Array, dtype_name
from portakern._libraries import Library, library_of
from portakern._libraries.numpy import without_repeats

# Below this size, Python finds an array's extremes sooner than NumPy does.
_FEW = 32


def clamp(value: int, low: int, high: int) -> int:
    return low if value < low else high if value > high else value


def shift_and_clip(array: Array, shift: int, low: int, high: int) -> Array:
    """Return ``clip(array + shift, low, high)`` exactly, in a signed index dtype."""
    library, dtype = _library(array), dtype_name(array)
    bits = 32 if library.dtype("int64", array) is None else 64
    if dtype != f"int{bits}":
        array = library.xp.astype(array, library.dtype(f"int{bits}", array))

    def clipped(shift: int) -> Array:
        least, greatest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        floor = clamp(low - shift, least, greatest)
        within = library.clip(array, floor, clamp(high - shift, least, greatest))
        lowest = clamp(floor + shift, low, high)
        return within if lowest == floor else within - floor + lowest

    if dtype != f"uint{bits}":
        return clipped(shift)
    # The cast wraps the upper half of the range; few libraries can compare before it.
    return library.xp.where(array < 0, clipped(shift + 2**bits), clipped(shift))


def as_index(array: Array, size: int) -> Array:
    """Return indices into `size` items as int32 or int64. Bad ones stay bad."""
    if dtype_name(array) in ("int32", "int64"):
        return array
    return shift_and_clip(array, 0, -1, size)


def counting_up(start: Array, count: int) -> Array:
    """Add a last axis that holds ``start, start + 1, ...``."""
    if count == 1:
        return start[..., None]
    library = _library(start)
    steps = library.xp.arange(count, dtype=start.dtype, device=library.device(start))
    return start[..., None] + steps


def extremes(array: Array) -> tuple[int, int] | None:
    """Return the least and greatest value, unless reading them would stall."""
    values = _library(array).host_view(array)
    if values is None or values.size == 0:
        return None
    if values.size < _FEW:
        listed = values.ravel().tolist()
        return min(listed), max(listed)
    values = without_repeats(values)
    return int(values.min()), int(values.max())


def _library(array: Array) -> Library:
    return library_of("an index array", array)
