"""Check array arguments, and move them into and out of the canonical layout."""

from typing import Any, Literal, Self, TypeAlias

import numpy as np

from portakern._contract import LOWEST, Array, dtype_name, sum_dtype
from portakern._libraries import NUMPY, find_library, library_of
from portakern._libraries.numpy import without_repeats

Layout: TypeAlias = Literal["bhsd", "bshd"]

_FLOATS = "float16, bfloat16, float32 or float64"
_INTEGERS = frozenset(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32, 64))


class Frame:
    """The library, device, layout and batch axes that a call's first array sets.

    Arrays leave a frame as ``(*batch, heads, seq, dim)`` with at least one batch
    axis, whatever the caller's layout and rank. Inside ``with``, the device is the
    current one.
    """

    __slots__ = (
        "_scope",
        "_type",
        "batch",
        "device",
        "dtype",
        "headless",
        "layout",
        "lead",
        "library",
        "name",
        "rank",
        "seq_major",
        "sum_dtype",
    )

    def __init__(self, name: str, array: Array, layout: str, min_rank: int = 2) -> None:
        if layout not in ("bhsd", "bshd"):
            raise ValueError(f"layout must be 'bhsd' or 'bshd', got {layout!r}")
        self.name = name
        self.layout = layout
        self.library = library_of(name, array)
        self._type = type(array)
        array = self.library.accept(name, array)
        self.device = self.library.device(array)
        self.dtype = float_dtype(name, array)
        self.sum_dtype = sum_dtype(self.dtype)
        self.rank: int = array.ndim
        if self.rank < min_rank:
            raise ValueError(
                f"{name} must have shape {self.axes}, got {tuple(array.shape)}"
            )
        self.batch: tuple[int, ...] = tuple(array.shape)[:-3]
        self.headless = self.rank == 2
        self.seq_major = layout == "bshd" and not self.headless
        self.lead = array if self.rank > 3 and not self.seq_major else self.enter(array)

    def __enter__(self) -> Self:
        self._scope = self.library.device_scope(self.lead)
        if self._scope is not None:
            self._scope.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._scope is not None:
            self._scope.__exit__(*error)

    @property
    def axes(self) -> str:
        order = "heads, seq" if self.layout == "bhsd" else "seq, heads"
        return f"(*batch, {order}, dim)"

    @property
    def layout_hint(self) -> str:
        """The likely cure for a mismatch of heads or lengths."""
        if self.headless:
            return ""
        other = "bshd" if self.layout == "bhsd" else "bhsd"
        return f"; shapes were read as {self.axes}: did you mean layout={other!r}?"

    def main(self, name: str, array: Array) -> Array:
        """Check another float array of the first one's rank and batch axes."""
        array = self.sibling(name, array)
        if array.dtype is not self.lead.dtype:
            float_dtype(name, array)
        if array.ndim != self.rank or array.shape[:-3] != self.batch:
            raise ValueError(
                f"{name} must have {self.rank} axes and the batch axes {self.batch}, "
                f"as {self.name} has (they do not broadcast), "
                f"got shape {tuple(array.shape)}"
            )
        return self.enter(array)

    def sibling(self, name: str, array: Array) -> Array:
        """Check that an array is of the first one's library and device."""
        library = self.library
        if type(array) is not self._type and library_of(name, array) is not library:
            raise TypeError(
                f"{name} must be a {self.library.name} array, as {self.name} is, "
                f"got a {library_of(name, array).name} array"
            )
        device = library.device(array)
        if not (device is None or self.device is None or device == self.device):
            raise TypeError(
                f"{name} must be on {self.device}, as {self.name} is, got {device}"
            )
        return library.accept(name, array)

    def small(self, name: str, value: Any) -> Array:
        """Check an argument that may also be a list or a NumPy array.

        Those come back as NumPy arrays, whose values are free to read. `place`
        moves them to the device.
        """
        library = find_library(value)
        if library is None:
            return as_numpy(name, value)
        if library is NUMPY:
            return library.accept(name, value)
        return self.sibling(name, value)

    def floats(self, name: str, value: Any) -> Array:
        array = self.small(name, value)
        if isinstance(value, (list, tuple)) and dtype_name(array) in _INTEGERS:
            return array.astype(np.float64)
        float_dtype(name, array)
        return array

    def integers(self, name: str, value: Any) -> Array:
        return integer_array(name, self.small(name, value), value)

    def place(self, array: Array) -> Array:
        """Put a small argument on the call's device, in a dtype that it has."""
        if self.library.takes_host_arguments or type(array) is not np.ndarray:
            return array
        compact = without_repeats(array)
        if self.library.dtype(dtype_name(array), self.lead) is None:
            compact = _in_32_bits(compact)
        placed = self.library.from_host(compact, self.lead)
        if compact.shape == array.shape:
            return placed
        return self.library.xp.broadcast_to(placed, array.shape)

    def summable(self, array: Array) -> Array:
        """Place a float argument and give it the sum dtype."""
        array = self.place(array)
        if dtype_name(array) == self.sum_dtype:
            return array
        xp = self.library.xp
        with self.library.quietly():
            return xp.astype(array, getattr(xp, self.sum_dtype))

    def enter(self, array: Array) -> Array:
        if self.seq_major:
            array = self.library.swap_axes(array, -3, -2)
        return array if self.rank > 3 else self.add_axes(array)

    def leave(self, array: Array) -> Array:
        array = self.drop_axes(array)
        return self.library.swap_axes(array, -3, -2) if self.seq_major else array

    def add_axes(self, array: Array) -> Array:
        """Supply the batch axis and head axis that the caller left out."""
        if self.batch:
            return array
        return array[None, None, ...] if self.headless else array[None, ...]

    def drop_axes(self, array: Array) -> Array:
        if self.batch:
            return array
        return array[0, 0, ...] if self.headless else array[0, ...]

    def caller_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Say what a canonical shape is in the caller's layout."""
        if self.seq_major:
            shape = (*shape[:-3], shape[-2], shape[-3], shape[-1])
        return tuple(shape)[-self.rank :]

    def per_query(self, name: str, value: Any) -> Array:
        """Check a float argument with one value per head and query, such as lse."""
        array = self.floats(name, value)
        expected = tuple(self.lead.shape)[-self.rank : -1]
        if array.shape != expected:
            raise ValueError(
                f"{name} must have shape {expected}, which is (*batch, q_heads, q_len) "
                f"in either layout, got {tuple(array.shape)}"
            )
        return self.add_axes(self.summable(array))

    def per_batch(self, name: str, array: Array, *tail: int) -> Array:
        """Check that an array broadcasts to ``(*batch, *tail)`` at that very rank."""
        expected = (*self.batch, *tail)
        if not broadcasts(array.shape, expected):
            raise ValueError(
                f"{name} must have shape {expected}, where axes of size 1 broadcast, "
                f"got {tuple(array.shape)}"
            )
        return array if self.batch else array[None, ...]

    def for_all_batches(self, array: Array) -> Array:
        """Give batch axes of size 1 to an array that has none."""
        if len(self.batch) < 2:
            return array[None, ...]
        return array[(None,) * len(self.batch) + (...,)]


def _in_32_bits(array: Array) -> Array:
    """Narrow a NumPy array. Integers saturate, so that a bad index stays bad."""
    if dtype_name(array) in _INTEGERS:
        return np.clip(array, -(2**31), 2**31 - 1).astype(np.int32)
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def float_dtype(name: str, array: Array) -> str:
    dtype = dtype_name(array)
    if dtype not in LOWEST:
        raise TypeError(f"{name} must be {_FLOATS}, got {dtype}; cast it to float32")
    return dtype


def integer_array(name: str, array: Array, given: object) -> Array:
    if dtype_name(array) in _INTEGERS:
        return array
    if isinstance(given, list | tuple) and array.size == 0:
        return array.astype(np.int64)
    raise TypeError(f"{name} must hold integers, got {dtype_name(array)}; cast it")


def as_numpy(name: str, value: object) -> Array:
    if not isinstance(value, list | tuple | range):
        raise TypeError(
            f"{name} must be an array or a list, got {type(value).__name__}"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular list of numbers") from error
    if array.dtype.hasobject:
        raise TypeError(f"{name} must hold numbers that fit in 64 bits")
    return array


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) != len(target):
        return False
    return shape == target or all(
        size in (1, wanted) for size, wanted in zip(shape, target, strict=True)
    )
