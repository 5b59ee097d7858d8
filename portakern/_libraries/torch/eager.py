"""The part of the PyTorch adapter that runs tensors, unseen by autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import _C, get_num_threads
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import destinations, map_fields
from portakern._dispatch import Route
from portakern._libraries.base import (
    SCALARS,
    Library,
    device_footprint,
)
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.torch.autocast import (
    is_autocast,
    with_contract_dtypes,
    without_autocast,
)
from portakern._libraries.torch.cuda import run_on_cuda
from portakern._libraries.torch.views import (
    ORDINARY,
    as_numpy_views,
    check_storage,
    exchange,
    from_numpy,
    to_numpy,
    unwrapped,
    view_for_kernel,
)
from portakern._libraries.torch.writing import check_writable, is_locked
from portakern._threads import calling_library

_PRE_DISPATCH = _C.DispatchKey.PreDispatch


class EagerTorch(Library):
    draws_seeds = True

    def call_on_views(self, function: Any, arguments: Any, options: Any) -> Any:
        # A plan's views and checks cost several times less on NumPy arrays.
        backend = options.get("backend")
        on_kernels = backend is None or (type(backend) is str and backend == "numba")
        if not on_kernels or is_tracing() or is_transforming():
            return None
        if "dropout" in options and _lacks_seed(options):
            return None
        out = options.get("out")
        seen: Any = None if out is None else {}
        try:
            views = as_numpy_views(enumerate(arguments), [*arguments], seen)
            lent = options and as_numpy_views(options.items(), {**options}, seen)
        except (TypeError, RuntimeError):
            return None  # The plan for tensors takes these, or says what is wrong.
        if out is not None and is_locked(out):
            return None
        calling_library.count = get_num_threads
        try:
            results, adopt = function(*views, **lent), exchange().adopt
        except TypeError:
            # Nothing is written yet, and the plan for tensors takes mixed dtypes.
            if not torch.is_autocast_enabled("cpu"):
                raise
            return None
        finally:
            calling_library.count = None
        if out is not None:
            return _give_back(adopt, results, out, lent["out"])
        return tuple(map(adopt, results)) if type(results) is tuple else adopt(results)

    def check(self, name: str, array: Array) -> Any:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(
                f"{name} must be a dense tensor, got a sparse or nested one"
            )
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise TypeError(
                f"{name} is being traced by torch.jit.trace, which would record the "
                "result as a constant; use torch.export or torch.compile"
            )
        if not _has_memory(array):
            return None  # Its shape may be symbolic.
        if array.is_cpu:
            check_storage(name, array)  # PyTorch's own operators would crash.
        return array.device, array._is_zerotensor(), is_autocast(array)

    def is_plain(self, array: Array) -> bool:
        return is_compiling() or not array._is_zerotensor()

    def plain(self, array: Array) -> Array:
        """Give memory to a *zero tensor*, as autograd makes of a gradient of zeros."""
        if self.is_plain(array):
            return array
        return (
            array.clone()
            if array.requires_grad
            else array.new_zeros(()).expand_as(array)
        )

    def is_autocast(self, array: Array) -> bool:
        return is_autocast(array)

    def outside_autocast(self, plan: Callable[..., Any], *values: Any) -> Any:
        # Under autocast, `stack` refuses the other half dtype. No trace needs it.
        with nullcontext() if is_tracing() else _C._DisableAutocast():
            return plan(*values)

    def draw_seed(self, like: Array) -> Array:
        return torch.randint(2**63 - 1, (1,), device=like.device)

    def quietly(self) -> AbstractContextManager[Any]:
        return nullcontext()  # PyTorch does not warn, and cannot compile errstate.

    def dtype(self, name: str, like: Array) -> Any:
        if name == "float64" and not (like.is_cpu or like.is_cuda):
            return None
        return getattr(torch, name)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        # Autograd would not notice if the caller changed a NumPy array that it saved.
        saved = like.requires_grad and torch.is_grad_enabled()
        tensor = from_numpy(np.require(array, None, ["C", "A", "W"]))
        if like.is_cuda and not is_tracing():
            # From memory that is not pinned, the copy would wait for the stream.
            return tensor.pin_memory().to(like.device, non_blocking=True)
        return tensor.to(like.device, copy=saved)

    def host_view(self, array: Array) -> NDArray[Any] | None:
        return to_numpy(array) if _has_memory(array) and array.is_cpu else None

    def to_host(self, array: Array) -> NDArray[Any]:
        # The storage of a functional tensor holds no values, yet `numpy` reads it.
        if not is_compiling() and torch._is_functional_tensor(array):
            torch._functionalize_sync(array)
            array = torch._from_functional_tensor(array)
        try:
            return to_numpy(array.cpu())
        except RuntimeError as error:
            raise TypeError(
                f"a {type(array).__name__} on {array.device} has no values to read "
                "here; pass an ordinary tensor"
            ) from error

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
        check_writable(name, array)

    def assign(self, out: Array, result: Array) -> None:
        out.copy_(result)

    def native_backend(self, array: Array) -> str:
        if array.is_cpu:
            return "numba"
        if array.is_cuda:
            return "cupy"
        return "nki" if _is_neuron(array.device) else "portable"

    def quantize(self, x: Array, dtype: str) -> Results:
        if (view := self.host_view(x)) is None:
            return super().quantize(x, dtype)
        return tuple(map(from_numpy, NUMPY.quantize(view, dtype)))

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        call = with_contract_dtypes(call)
        if backend == "portable":
            with without_autocast(call.q):
                return route.execute(call, backend)
        if is_transforming():
            raise DeclinedError("torch.func and forward-mode autograd need array code")
        self.check_reach(call.q, backend)
        if backend == "numba":
            return _run_on_cpu(route, call)
        if backend == "cupy":
            with without_autocast(call.q):  # An empty call runs as array code.
                return run_on_cuda(route, call)
        return route.execute(call, backend)


def _lacks_seed(options: dict[str, Any]) -> bool:
    rate = options["dropout"]
    return options.get("seed") is None and not (type(rate) in SCALARS and rate == 0)


def is_tracing() -> bool:
    """Say whether something is recording PyTorch's operators, and must see ours."""
    return (
        is_compiling()
        or _C._len_torch_dispatch_stack() > 0
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_transforming() -> bool:
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _has_memory(tensor: Array) -> bool:
    if is_tracing() or is_transforming() or type(tensor) not in ORDINARY:
        return False
    return not torch._is_functional_tensor(unwrapped(tensor))


def _is_neuron(device: torch.device) -> bool:
    if device.type != "xla":
        return device.type == "neuron"
    from torch_xla.core.xla_model import xla_device_kind

    return str(xla_device_kind()).startswith("NC_")  # TPUs are XLA devices too.


def _give_back(
    wrap: Callable[[Array], Array], results: Any, out: Any, lent_out: Any
) -> Any:
    """Turn results into tensors. Those written through a view are the caller's own."""
    if type(results) is tuple:
        places = (out, lent_out) if type(out) is tuple else ((out,), (lent_out,))
        each = zip_longest(results, *(x[: len(results)] for x in places))
        return tuple([_give_back(wrap, *items) for items in each])
    if results is None:
        return None
    if results is not lent_out:
        return wrap(results)
    # Autograd refuses a saved tensor whose version has changed.
    _C._increment_version((out,))
    return out


def _run_on_cpu(route: Route, call: Call) -> Results:
    lent = map_fields(lambda tensor, _: view_for_kernel(tensor), call)
    outs = tuple(destinations(call)), destinations(lent)
    calling_library.count = get_num_threads
    try:
        found = route.execute(lent, "numba")
        results: Results = _give_back(exchange().adopt, found, *outs)
        return results
    finally:
        calling_library.count = None
