"""The adapter for any array-API library, and the base of the specific ones."""

import importlib
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from portakern._contract.backend import DeclinedError, Run
from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array, dtype_name
from portakern._contract.fields import map_fields
from portakern._contract.namespaces import lacking
from portakern._dispatch import Route, load
from portakern._portable import quantize
from portakern._portable.softmax import merge

SCALARS = frozenset({type(None), bool, int, float, str})
DLPACK_CPU = 1
FLOAT8 = "float8_e4m3fn"

THROUGH_QUANTIZE = (
    "quantize has no gradient, and one was asked for through it; it is for inference, "
    "so pass x through detach() or stop_gradient first"
)


class Library:
    """Everything the front end needs that differs between array libraries."""

    takes_batch_axes = False  # `run` accepts any number of batch axes, not only one.
    takes_host_arguments = False  # `run` accepts NumPy arrays for small arguments.
    has_current_device = False  # Array code must run inside ``with array.device``.
    saves_inputs = False  # Its autograd keeps arrays that `out=` could overwrite.
    draws_seeds = False  # It has `draw_seed`.

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.name: str = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]

    def call_on_views(self, function: Any, arguments: Any, options: Any) -> Any:
        """Make a public call on NumPy views of its arrays, or return None not to."""

    def check(self, name: str, array: Array) -> Hashable | None:
        """Refuse an argument, or return what a plan must know beyond shape and dtype.

        None means that a plan for this array must not be kept.
        """
        for feature in ("shape", "dtype", "ndim"):
            if not hasattr(array, feature):
                raise lacking(self.name, feature)
        if any(size is None for size in array.shape):
            raise TypeError(
                f"{name} must have a known shape, since the work is cut into blocks "
                f"by it, got {array.shape}; fix every size"
            )
        return str(self.device(array))

    def is_plain(self, array: Array) -> bool:
        """Say whether every array with this one's signature can skip `plain`."""
        return True

    def plain(self, array: Array) -> Array:
        """Return an argument in the form that back ends take."""
        return array

    def is_autocast(self, array: Array) -> bool:
        """Say whether the library is mixing dtypes now. `check` must tell it too."""
        return False

    def outside_autocast(self, plan: Callable[..., Any], *values: Any) -> Any:
        return plan(*values)

    def spare(self, array: Array, *arguments: Array) -> Array:
        """Copy an input that may be overwritten, if a backward pass may follow."""
        return array

    def constant(self, array: Array, refusal: str) -> Array:
        """Pass an array on. Differentiating through it raises `TypeError`."""
        return array

    def draw_seed(self, like: Array) -> Array:
        """Take a seed for dropout from the library's own generator."""
        raise NotImplementedError

    def accept(self, name: str, array: Array) -> Array:
        self.check(name, array)
        return self.plain(array)

    def device(self, array: Array) -> Any:
        """Return the array's device, or None if it has none yet."""
        return getattr(array, "device", "cpu")

    def quietly(self) -> AbstractContextManager[Any]:
        """Keep array code from warning about infinities and NaN."""
        return np.errstate(all="ignore")

    def for_temporaries(self) -> AbstractContextManager[Any]:
        """Allocate arrays that the caller never sees, so that a graph can hold them."""
        return nullcontext()

    def dtype(self, name: str, like: Array) -> Any:
        """Return the dtype of this name, or None if `like`'s device lacks it."""
        info = self.xp.__array_namespace_info__()
        return info.dtypes(device=self.device(like)).get(name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        if hasattr(array, "swapaxes"):  # The standard lacks it.
            return array.swapaxes(first, second)
        axes = list(range(array.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.xp.permute_dims(array, tuple(axes))

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        """Put a NumPy array, of a dtype that the library has, beside `like`."""
        return self.xp.asarray(array, device=self.device(like))

    def host_view(self, array: Array) -> NDArray[Any] | None:
        """View the array in NumPy, or return None if it is not in host memory."""
        try:
            if array.__dlpack_device__()[0] == DLPACK_CPU:
                return np.from_dlpack(array)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            pass  # Libraries differ in how they refuse.
        return None

    def to_host(self, array: Array) -> NDArray[Any]:
        """Read a small array's values, waiting for its device if need be."""
        view = self.host_view(array)
        if view is None:
            if not (hasattr(array, "to_device") and hasattr(array, "__dlpack__")):
                raise lacking(self.name, "to_device or __dlpack__")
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

    def prepare(self, backend: str | None) -> Run:
        """Return a function that computes calls, which must all have one form."""
        return partial(self.run, Route(backend))

    def run(self, route: Route, call: Call) -> Results:
        """Compute a call. Libraries that record or defer work step in here."""
        return route.dispatch(call, self.native_backend(call.q), self.attempt)

    def merge(
        self, outs: Results, lses: Results, sinks: Array | None, seq_major: bool
    ) -> Results:
        """Join parts. Array code lays out its result as the library sees fit."""
        with self.quietly():
            return merge(self.xp, outs, lses, sinks)

    def quantize(self, x: Array, dtype: str) -> Results:
        xp, stored = self.xp, self.dtype(dtype, x)
        x = self.constant(x, THROUGH_QUANTIZE)
        with self.quietly():
            return quantize.in_blocks(xp, x, dtype, lambda y: xp.astype(y, stored))

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        """Run a call on one back end, lending it the arrays in the form it takes."""
        if backend == "portable":
            try:
                return route.execute(call, backend)
            except AttributeError as error:
                if isinstance(error.obj, type(call.q)):
                    raise lacking(self.name, error.name) from error
                raise
        self.check_reach(call.q, backend)
        # A view of `out` is not the caller's object, so results are always new.
        views = map_fields(lambda x, f: None if f.written else self.host_view(x), call)
        results = route.execute(views, backend)
        return map_results(partial(self.from_host, like=call.q), results)

    def check_reach(self, array: Array, backend: str) -> None:
        """Decline unless the array's memory is the back end's: arrays never move."""
        if backend != self.native_backend(array):
            raise DeclinedError(
                f"it does not take {self.name} arrays on {self.device(array)}; "
                "move them, or leave out backend="
            )


class RecordingLibrary(Library):
    """A library that records its operations, to run or differentiate them later.

    Its memory is never lent, because a kernel's result would be recorded as a constant.
    """

    def __init__(self, xp: Any, read: Callable[[Array], Any]) -> None:
        super().__init__(xp)
        self._read = read

    def device(self, array: Array) -> Any:
        return None

    def dtype(self, name: str, like: Array) -> Any:
        try:
            return getattr(self.xp, name)
        except TypeError:
            return None

    def host_view(self, array: Array) -> None:
        return None

    def to_host(self, array: Array) -> NDArray[Any]:
        if dtype_name(array) == "bfloat16":  # NumPy cannot be handed one.
            array = self.xp.astype(array, self.xp.float32)
        try:
            return np.asarray(self._read(array))
        except ValueError as error:
            raise TypeError(
                f"this call must read the values of a {self.name} array, which has "
                "none yet; pass a list or a NumPy array"
            ) from error

    def check_reach(self, array: Array, backend: str) -> None:
        raise DeclinedError(
            f"{self.name} could not record what its kernels do; leave out backend="
        )


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


# Tracing it would walk sys.modules, which grows if that wakes CuPy's lazy modules.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def loaded_torch() -> Any:
    if not _has_torch():
        return None
    import torch

    return torch


def is_compiling() -> bool:
    """Say whether ``torch.compile`` is tracing. PyTorch may be absent, or too old."""
    compiler: Any = getattr(loaded_torch(), "compiler", None)
    return hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


def map_results(function: Callable[[Array], Array], results: Results) -> Results:
    return tuple([None if result is None else function(result) for result in results])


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
