"""View CPU tensors as NumPy arrays and back, bfloat16 included, without a copy.

Eager calls go through compiled code: `borrow`, `view_for_kernel` and `exchange`.
`to_numpy` and `from_numpy` use PyTorch's operators, which a tracer can follow.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import bfloat16
from torch._C._functorch import is_gradtrackingtensor

from portakern._contract import (
    Array,
    DeclinedError,
    Exchange,
    PreparingBackend,
    dtype_name,
)
from portakern._dispatch import load
from portakern._libraries.numpy import numpy_dtype
from portakern._records import SCALARS

PLAIN = (torch.Tensor, torch.nn.Parameter)


def as_stored(tensor: Array) -> Array:
    """Return a tensor whose memory says all: DLPack would drop a lazy negation."""
    if tensor.requires_grad or tensor.is_neg():
        return tensor.detach().resolve_neg()
    return tensor


def unwrapped(tensor: Array) -> Array:
    """Reach the memory of a tensor that has outlived a ``torch.func`` transform."""
    return tensor.detach() if is_gradtrackingtensor(tensor) else tensor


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
    if tensor.dtype is bfloat16:
        return to_numpy(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    view: NDArray[Any] = tensor.numpy()
    return view


def from_numpy(array: NDArray[Any]) -> Array:
    if array.itemsize == 2 and dtype_name(array) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(bfloat16)
    return torch.from_numpy(array)


def view_for_kernel(tensor: Array) -> NDArray[Any]:
    """View any CPU tensor, after checking it. A lazily negated one is copied."""
    tensor = unwrapped(tensor)
    if torch._is_functional_tensor(tensor):
        raise DeclinedError("a tensor from torch.func.functionalize has no memory")
    view: NDArray[Any] | None = None
    if not tensor.is_neg():
        storage = tensor.untyped_storage()
        view = exchange().view(tensor, storage, tensor.storage_offset())
    if view is None:
        check_storage("a tensor", tensor)
        return to_numpy(tensor)
    return view


def borrow(values: Iterable[Any]) -> list[Any]:
    """View arguments' tensors in NumPy, or raise if the general route must see them."""
    views, view_of = [], None
    for value in values:
        kind = type(value)
        if kind in PLAIN and value.is_cpu:
            if value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                raise TypeError
            view_of = view_of or exchange().view  # Other devices need not compile it.
            view = view_of(value, value.untyped_storage(), value.storage_offset())
            if view is None:
                raise TypeError
            views.append(view)
        elif kind is tuple:
            views.append(tuple(borrow(value)))
        elif kind in SCALARS:
            views.append(value)
        else:
            raise TypeError
    return views


def borrow_option(value: Any, arguments: tuple[Any, ...], views: list[Any]) -> Any:
    """Reuse an argument's view, by which a shortcut knows that a call is in place."""
    if type(value) is tuple:
        return tuple([borrow_option(item, arguments, views) for item in value])
    for place, argument in enumerate(arguments):
        if argument is value:
            return views[place]
    return borrow([value])[0]


@cache
def exchange() -> Exchange:
    """Return the compiled ways to and from NumPy, or stand-ins that view nothing."""
    if api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        with suppress(DeclinedError):
            return cast(PreparingBackend, load("numba")).prepare_exchange(api)
    return Exchange(lambda *_: None, from_numpy)
