"""The adapter for any array-API library, and the base of the specific ones."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, TypeVar

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from portakern._contract import Array, Call, DeclinedError, Results
from portakern._dispatch import dispatch, execute, load
from portakern._portable.softmax import merge
from portakern._records import lead_array, map_arrays, without_out

Returned = TypeVar("Returned")

_DLPACK_CPU = 1


class Library:
    """Everything the front end needs that differs between array libraries."""

    takes_batch_axes = False  # `run` accepts any number of batch axes, not only one.
    takes_host_arguments = False  # `run` accepts NumPy arrays for small arguments.

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.name: str = xp.__name__.rpartition(".")[2]

    def call(
        self,
        function: Callable[..., Returned],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Returned:
        """Make a public call. A library may know a quicker way to the same result."""
        return function(*arguments, **options)

    def accept(self, name: str, array: Array) -> Array:
        """Return an argument in the plain form that back ends take, or refuse it."""
        return array

    def device(self, array: Array) -> Any:
        """Return the array's device, or None if it has none yet."""
        return array_api_compat.device(array)

    def device_scope(self, array: Array) -> AbstractContextManager[Any] | None:
        """Make the array's device current, for libraries that compute on that one."""
        return None

    def quietly(self) -> AbstractContextManager[Any]:
        """Keep array code from warning about infinities and NaN."""
        return np.errstate(all="ignore")

    def dtype(self, name: str, like: Array) -> Any:
        """Return the dtype of this name, or None if `like`'s device lacks it."""
        info = self.xp.__array_namespace_info__()
        return info.dtypes(device=self.device(like)).get(name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        axes = list(range(array.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.xp.permute_dims(array, tuple(axes))

    def clip(self, array: Array, low: int, high: int) -> Array:
        return self.xp.clip(array, low, high)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        """Put a NumPy array, of a dtype that the library has, beside `like`."""
        return self.xp.asarray(array, device=self.device(like))

    def host_view(self, array: Array) -> NDArray[Any] | None:
        """View the array in NumPy, or return None if it is not in host memory."""
        try:
            if array.__dlpack_device__()[0] == _DLPACK_CPU:
                return np.from_dlpack(array)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            pass  # Libraries differ in how they refuse.
        return None

    def to_host(self, array: Array) -> NDArray[Any]:
        """Read a small array's values, waiting for its device if need be."""
        view = self.host_view(array)
        if view is None:
            default = self.xp.__array_namespace_info__().default_device()
            return np.from_dlpack(array.to_device(default), device="cpu")
        return view

    def footprint(self, array: Array) -> NDArray[Any] | None:
        """Return a NumPy array with the same address and strides, if they are known.

        It serves to compare memory, and must never be read.
        """
        return self.host_view(array)

    def check_writable(self, name: str, array: Array) -> None:
        if not array_api_compat.is_writeable_array(array):
            raise TypeError(f"{name} cannot be written to: the array is immutable")

    def assign(self, out: Array, result: Array) -> None:
        out[...] = result

    def native_backend(self, array: Array) -> str:
        """Name the back end that belongs to the array's memory."""
        return "portable" if self.host_view(array) is None else "numba"

    def run(self, call: Call, backend: str | None) -> Results:
        """Compute a call. Libraries that record or defer work step in here."""
        native = self.native_backend(lead_array(call))
        return dispatch(call, backend, native, self.attempt)

    def merge(
        self, outs: Sequence[Array], lses: Sequence[Array], sinks: Array | None
    ) -> tuple[Array, Array]:
        """Join partial results, in the dtype of `lses`."""
        with self.quietly():
            return merge(self.xp, outs, lses, sinks)

    def attempt(self, call: Call, backend: str) -> Results:
        """Run a call on one back end, lending it the arrays in the form it takes."""
        if backend == "portable":
            return execute(call, backend)
        like = lead_array(call)
        self.check_reach(like, backend)
        # A view of `out` is not the caller's object, so results are always new.
        results = execute(map_arrays(self.host_view, without_out(call)), backend)
        return map_arrays(lambda result: self.from_host(result, like), results)

    def check_reach(self, array: Array, backend: str) -> None:
        """Decline unless the array's memory is the back end's: arrays never move."""
        if backend != self.native_backend(array):
            raise DeclinedError(
                f"it does not take {self.name} arrays on {self.device(array)}; "
                "move them, or leave out backend="
            )


def import_cupy() -> Any:
    """Import CuPy, to lend it another library's CUDA arrays, or decline."""
    if sys.modules.get("cupy") is None:
        load("cupy").describe()  # It knows what to install.
    return importlib.import_module("cupy")


def device_footprint(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> NDArray[Any]:
    """Describe any memory as a NumPy array, for `Library.footprint`."""
    interface = {
        "version": 3,
        "data": (address or 1, True),  # An empty array may have a null address.
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
