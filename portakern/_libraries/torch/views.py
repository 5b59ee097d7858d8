"""View CPU tensors as NumPy arrays and back, in any of our dtypes, without a copy.

Eager calls go through compiled code: `as_numpy_views` and `view_for_kernel`.
`to_numpy` and `from_numpy` use PyTorch's operators, which a tracer can follow.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch._C._functorch import is_gradtrackingtensor

from portakern._contract.backend import DeclinedError, Exchange
from portakern._contract.dtypes import Array, dtype_name
from portakern._dispatch import load
from portakern._libraries.base import SCALARS
from portakern._libraries.numpy import numpy_dtype

ORDINARY = (torch.Tensor, torch.nn.Parameter)  # A subclass may do anything.
# PyTorch does not know NumPy's forms of these, so they cross as integers.
_AS_INTEGERS = {"bfloat16": "int16", "float8_e4m3fn": "int8"}


def as_stored(tensor: Array) -> Array:
    """Return a tensor whose memory says all: DLPack would drop a lazy negation."""
    if tensor.requires_grad or tensor.is_neg():
        return tensor.detach().resolve_neg()
    return tensor


def unwrapped(tensor: Array) -> Array:
    """Reach the memory of a tensor that has outlived a ``torch.func`` transform."""
    return tensor.detach() if is_gradtrackingtensor(tensor) else tensor


def with_memory(tensor: Array) -> Array:
    """Unwrap a tensor for a kernel, or decline if it has no memory to lend."""
    if torch._is_functional_tensor(tensor := unwrapped(tensor)):
        raise DeclinedError("a tensor from torch.func.functionalize has no memory")
    return tensor


def check_storage(name: str, tensor: Array) -> None:
    """Refuse a tensor whose storage has been shrunk, as sharding and offloading do."""
    tensor = unwrapped(tensor)
    last = tensor.storage_offset()
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * step
    needed, held = (last + 1) * tensor.itemsize, len(tensor.untyped_storage())
    if held < needed and tensor.numel():
        raise ValueError(
            f"{name}, of shape {tuple(tensor.shape)}, needs {needed} bytes of storage, "
            f"but its storage has been resized to {held}; restore it first"
        )


def to_numpy(tensor: Array) -> NDArray[Any]:
    tensor = as_stored(tensor)
    if (name := dtype_name(tensor)) in _AS_INTEGERS:
        integers = tensor.view(getattr(torch, _AS_INTEGERS[name]))
        return to_numpy(integers).view(numpy_dtype(name))
    view: NDArray[Any] = tensor.numpy()
    return view


def from_numpy(array: NDArray[Any]) -> Array:
    if array.itemsize <= 2 and (name := dtype_name(array)) in _AS_INTEGERS:
        integers = torch.from_numpy(array.view(_AS_INTEGERS[name]))
        return integers.view(getattr(torch, name))
    return torch.from_numpy(array)


def view_for_kernel(tensor: Array) -> NDArray[Any]:
    """View any CPU tensor, after checking it. A lazily negated one is copied."""
    tensor = with_memory(tensor)
    view: NDArray[Any] | None = None
    if not tensor.is_neg():
        storage = tensor.untyped_storage()
        view = exchange().view(tensor, storage, tensor.storage_offset())
    if view is None:
        check_storage("a tensor", tensor)
        return to_numpy(tensor)
    return view


def as_numpy_views(pairs: Iterable[tuple[Any, Any]], into: Any, seen: Any) -> Any:
    """Set ``into[key]`` to each tensor's view, or raise if PyTorch must see the call.

    With `seen`, a tensor given twice has one view, which shows that it is in place.
    """
    for key, value in pairs:
        kind = type(value)
        if kind in SCALARS:
            continue
        if kind is tuple:
            into[key] = tuple(as_numpy_views(enumerate(value), [*value], seen))
            continue
        if kind not in ORDINARY or not value.is_cpu or value.is_neg():
            raise TypeError
        if value.requires_grad and torch.is_grad_enabled():
            raise TypeError
        view = exchange().view(value, value.untyped_storage(), value.storage_offset())
        if view is None:
            raise TypeError
        into[key] = view if seen is None else seen.setdefault(id(value), view)
    return into


@cache
def exchange() -> Exchange:
    """Return the compiled ways to and from NumPy, or stand-ins that view nothing."""
    if api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        with suppress(DeclinedError):
            return cast(Exchange, cast(Any, load("numba")).prepare_exchange(api))
    return Exchange(lambda *_: None, from_numpy)
