"""The adapter for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from portakern._contract import Array, Call, Results
from portakern._dispatch import dispatch, execute
from portakern._libraries.base import Library


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes longer to import than the rest of the package.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """Shrink broadcast axes to size 1, so that a copy does not expand them."""
    return array[(*(slice(None if step else 1) for step in array.strides), ...)]


class NumpyLibrary(Library):
    takes_host_arguments = True

    def accept(self, name: str, array: Array) -> Array:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError(
                    f"{name} is a masked array, whose mask would be ignored; "
                    f"pass {name}.filled(...), and hide keys with mask="
                )
            array = np.asarray(array)
        if array.dtype.isnative:
            return array
        swapped = without_repeats(array).astype(array.dtype.newbyteorder("="))
        return np.broadcast_to(swapped, array.shape)

    def device(self, array: Array) -> str:
        return "cpu"

    def dtype(self, name: str, like: Array) -> Any:
        return numpy_dtype(name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        return array.swapaxes(first, second)

    def clip(self, array: Array, low: int, high: int) -> Array:
        # On small arrays this is three times as fast as numpy.clip.
        return np.minimum(np.maximum(array, low), high)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        return array

    def host_view(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    footprint = host_view

    def check_writable(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} must be writable, got a read-only array")

    def native_backend(self, array: Array) -> str:
        return "numba"

    def run(self, call: Call, backend: str | None) -> Results:
        return dispatch(call, backend, "numba", self.attempt)

    def attempt(self, call: Call, backend: str) -> Results:
        # NKI has no array type of its own, and takes NumPy's.
        if backend == "cupy":
            self.check_reach(None, backend)
        return execute(call, backend)


LIBRARY = NumpyLibrary(np)
