"""The adapter for NumPy arrays."""

import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from portakern._contract.backend import DeclinedError, Run
from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._contract.shelter import import_whole
from portakern._dispatch import Route, load, warn_once
from portakern._libraries.base import Library
from portakern._portable import quantize


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in ("bfloat16", "float8_e4m3fn"):
        return np.dtype(name)
    # It takes longer to import than the rest of the package.
    if "ml_dtypes" not in sys.modules:
        import_whole("ml_dtypes")
    import ml_dtypes  # torch.compile can follow only this way to import.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def as_numpy(name: str, value: object) -> Array:
    if not isinstance(value, list | tuple | range | np.generic):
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


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """Shrink broadcast axes to size 1, so that a copy does not expand them."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


class NumpyLibrary(Library):
    takes_host_arguments = True

    def check(self, name: str, array: Array) -> str:
        is_subclass = type(array) is not np.ndarray
        if is_subclass and isinstance(array, import_whole("numpy.ma").MaskedArray):
            lists = name in ("indices", "block_table")
            cure = "(-1)" if lists else "(...), and hide or unlist those keys"
            raise TypeError(
                f"{name} is a masked array, whose mask would be ignored; "
                f"pass {name}.filled{cure}"
            )
        return "cpu"

    def is_plain(self, array: Array) -> bool:
        return type(array) is np.ndarray and array.dtype.isnative

    def plain(self, array: Array) -> Array:
        array = np.asarray(array)
        if array.dtype.isnative:
            return array
        swapped = without_repeats(array).astype(array.dtype.newbyteorder("="))
        return np.broadcast_to(swapped, array.shape)

    def dtype(self, name: str, like: Array) -> Any:
        return numpy_dtype(name)

    # These run in every call's plan, so they are NumPy's own functions, unwrapped.
    swap_axes = staticmethod(np.ndarray.swapaxes)  # type: ignore[assignment]
    host_view = footprint = staticmethod(np.asarray)  # type: ignore[assignment]

    def check_writable(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} must be writable, got a read-only array")

    def quantize(self, x: Array, dtype: str) -> Results:
        return quantize.on_host(x, dtype, numpy_dtype(dtype))

    def prepare(self, backend: str | None) -> Run:
        # Every other back end takes NumPy arrays as they are, even NKI.
        return (
            super().prepare(backend) if backend == "cupy" else Route(backend).dispatch
        )

    def merge(
        self, outs: Results, lses: Results, sinks: Array | None, seq_major: bool
    ) -> Results:
        try:
            kernel = cast(Any, load("numba")).merge_parts
            return cast(Results, kernel(outs, lses, sinks, seq_major))
        except DeclinedError as reason:
            message = f"the numba back end cannot run merge_attention: {reason}"
        warn_once(message)
        return super().merge(outs, lses, sinks, seq_major)


LIBRARY = NumpyLibrary(np)
