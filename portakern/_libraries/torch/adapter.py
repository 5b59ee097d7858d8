"""The adapter for PyTorch tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from numpy.typing import NDArray
from torch import _C
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils.dlpack import from_dlpack

from portakern._contract import Array, Call, DeclinedError, Results, dtype_name
from portakern._dispatch import dispatch, execute
from portakern._libraries.base import Library, device_footprint, import_cupy
from portakern._libraries.torch.operator import run_as_operator, without_autocast
from portakern._libraries.torch.views import (
    PLAIN,
    as_stored,
    borrow,
    borrow_option,
    check_storage,
    exchange,
    from_numpy,
    to_numpy,
    unwrapped,
    view_for_kernel,
)
from portakern._records import SCALARS, arrays_in, lead_array, map_arrays

_PRE_DISPATCH = _C.DispatchKey.PreDispatch


class TorchLibrary(Library):
    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        # Checking and reshaping cost several times less on NumPy views.
        on_kernels = options.get("backend") is None or options["backend"] == "numba"
        if not on_kernels or _is_tracing() or _is_transforming():
            return function(*arguments, **options)
        try:
            views, lent = borrow(arguments), options.copy()
            for name, value in options.items():
                if type(value) not in SCALARS:
                    lent[name] = borrow_option(value, arguments, views)
        except (TypeError, RuntimeError):
            pass  # The general route takes these, or says what is wrong with them.
        else:
            results, adopt = function(*views, **lent), exchange().adopt
            if (out := options.get("out")) is not None:
                return _give_back(adopt, results, out, lent["out"])
            if type(results) is tuple:
                return tuple(map(adopt, results))
            return adopt(results)
        return function(*arguments, **options)

    def accept(self, name: str, array: Array) -> Array:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(
                f"{name} must be a dense tensor, got a sparse or nested one"
            )
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise TypeError(
                f"{name} is being traced by torch.jit.trace, which would record the "
                "result as a constant; use torch.export or torch.compile"
            )
        if array.is_cpu and _has_memory(array):
            check_storage(name, array)  # PyTorch's own operators would crash.
        return array

    def device(self, array: Array) -> Any:
        return array.device

    def quietly(self) -> AbstractContextManager[Any]:
        return nullcontext()  # PyTorch does not warn, and cannot compile errstate.

    def dtype(self, name: str, like: Array) -> Any:
        if name == "float64" and not (like.is_cpu or like.is_cuda):
            return None
        return getattr(torch, name)

    def swap_axes(self, array: Array, first: int, second: int) -> Array:
        return array.transpose(first, second)

    def clip(self, array: Array, low: int, high: int) -> Array:
        return array.clamp(low, high)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        # Autograd would not notice if the caller changed a NumPy array that it saved.
        saved = like.requires_grad and torch.is_grad_enabled()
        tensor = from_numpy(np.require(array, None, ["C", "A", "W"]))
        if like.is_cuda and not _is_tracing():
            # From memory that is not pinned, the copy would wait for the stream.
            return tensor.pin_memory().to(like.device, non_blocking=True)
        return tensor.to(like.device, copy=saved)

    def host_view(self, array: Array) -> NDArray[Any] | None:
        return to_numpy(array) if _has_memory(array) and array.is_cpu else None

    def to_host(self, array: Array) -> NDArray[Any]:
        return to_numpy(array.cpu())

    def footprint(self, array: Array) -> NDArray[Any] | None:
        if not _has_memory(array) or array.is_neg():
            return None
        if not (array.is_cpu or array.is_cuda):
            return None
        array = unwrapped(array)
        size = array.element_size()
        strides = tuple(size * step for step in array.stride())
        return device_footprint(array.data_ptr(), tuple(array.shape), strides, size)

    def check_writable(self, name: str, array: Array) -> None:
        if array.requires_grad and array.is_leaf and torch.is_grad_enabled():
            raise ValueError(
                f"{name} must not be a leaf tensor that requires a gradient; "
                "leave out out=, or call under torch.no_grad()"
            )

    def assign(self, out: Array, result: Array) -> None:
        out.copy_(result)

    def native_backend(self, array: Array) -> str:
        if array.is_cpu:
            return "numba"
        if array.is_cuda:
            return "cupy"
        return "nki" if _is_neuron(array.device) else "portable"

    def run(self, call: Call, backend: str | None) -> Results:
        # This comes first: in forward mode, the operator would give a zero tangent.
        if _is_transforming():
            native = self.native_backend(lead_array(call))
            return dispatch(call, backend, native, self._attempt_transformed)
        if _is_tracing():
            return run_as_operator(call, backend)
        recording = torch.is_grad_enabled()
        for tensor in arrays_in(call):
            if type(tensor) not in PLAIN or (recording and tensor.requires_grad):
                return run_as_operator(call, backend)
        return self.compute(call, backend)

    def compute(self, call: Call, backend: str | None) -> Results:
        """Run a call unseen by autograd and by compilers."""
        return dispatch(
            call, backend, self.native_backend(lead_array(call)), self.attempt
        )

    def attempt(self, call: Call, backend: str) -> Results:
        like = lead_array(call)
        if backend == "portable":
            with without_autocast(like):
                return execute(call, backend)
        self.check_reach(like, backend)
        if backend == "numba":
            return _lend(call, backend, view_for_kernel, exchange().adopt)
        return _run_on_cuda(call) if backend == "cupy" else execute(call, backend)

    def _attempt_transformed(self, call: Call, backend: str) -> Results:
        if backend != "portable":
            raise DeclinedError("torch.func and forward-mode autograd need array code")
        return self.attempt(call, backend)


def _is_tracing() -> bool:
    """Say whether something is recording PyTorch's operators, and must see ours."""
    return (
        is_compiling()
        or _C._len_torch_dispatch_stack() > 0
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def _is_transforming() -> bool:
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _has_memory(tensor: Array) -> bool:
    if _is_tracing() or _is_transforming() or type(tensor) not in PLAIN:
        return False
    return not torch._is_functional_tensor(unwrapped(tensor))


def _is_neuron(device: torch.device) -> bool:
    if device.type != "xla":
        return device.type == "neuron"
    from torch_xla.core.xla_model import xla_device_kind

    return str(xla_device_kind()).startswith("NC_")  # TPUs are XLA devices too.


def _lend(
    call: Call,
    backend: str,
    view: Callable[[Array], Array],
    wrap: Callable[[Array], Array],
) -> Results:
    """Run a back end on views of the tensors in its own kind of array."""
    lent = map_arrays(view, call)
    out, lent_out = (getattr(each, "out", None) for each in (call, lent))
    results: Results = _give_back(wrap, execute(lent, backend), out, lent_out)
    return results


def _give_back(
    wrap: Callable[[Array], Array], results: Any, out: Any, lent_out: Any
) -> Any:
    """Turn results into tensors. Those written through a view are the caller's own."""
    if type(results) is tuple:
        if type(out) is not tuple:  # The first result is the one that has a place.
            spare = (None,) * (len(results) - 1)
            out, lent_out = (out, *spare), (lent_out, *spare)
        return tuple(map(partial(_give_back, wrap), results, out, lent_out))
    if results is None:
        return None
    if results is not lent_out:
        return wrap(results)
    # Autograd refuses a saved tensor whose version has changed.
    _C._increment_version((out,))
    return out


def _run_on_cuda(call: Call) -> Results:
    """Launch on PyTorch's current stream, so that neither side has to wait."""
    cupy, device = import_cupy(), lead_array(call).device

    def view(tensor: Array) -> Array:
        check_storage("a tensor", tensor)
        return cupy.from_dlpack(as_stored(tensor))

    stream = torch.cuda.current_stream(device)
    with torch.cuda.device(device), cupy.cuda.Device(device.index):
        if hasattr(stream, "__cuda_stream__"):
            shared = cupy.cuda.Stream.from_external(stream)
        else:
            shared = cupy.cuda.ExternalStream(stream.cuda_stream)
        with shared:
            return _lend(call, "cupy", view, from_dlpack)


SCALARS.update((torch.SymInt, torch.SymFloat))

# torch.compile can read the table of dtype names, but not add to it.
for _dtype in vars(torch).values():
    if isinstance(_dtype, torch.dtype):
        dtype_name(SimpleNamespace(dtype=_dtype))

LIBRARY = TorchLibrary(array_api_compat.torch)
