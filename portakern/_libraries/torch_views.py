"""View CPU tensors as NumPy arrays and back, bfloat16 included, without a copy."""

from collections.abc import Iterable
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import bfloat16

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
_INT16 = np.dtype(np.int16)


def as_stored(tensor: Array) -> Array:
    """Return a tensor whose memory says all: DLPack would drop a lazy negation."""
    if tensor.requires_grad or tensor.is_neg():
        return tensor.detach().resolve_neg()
    return tensor


def check_storage(tensor: Array) -> None:
    """Refuse a tensor whose storage has been shrunk, as sharding and offloading do."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    reach = sum((size - 1) * step for size, step in axes)
    needed = (tensor.storage_offset() + reach + 1) * tensor.itemsize
    held = len(tensor.untyped_storage())
    if held < needed and tensor.numel():
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {needed} bytes of storage, "
            f"but its storage has been resized to {held}; restore it before the call"
        )


def to_numpy(tensor: Array) -> NDArray[Any]:
    """View a CPU tensor that has memory. A lazily negated one is copied."""
    view: NDArray[Any] | None = None
    if not tensor.is_neg():
        view = exchange().view(
            tensor, tensor.untyped_storage(), tensor.storage_offset()
        )
    if view is None:
        check_storage(tensor)
        return convert(tensor)
    return view


def convert(tensor: Array) -> NDArray[Any]:
    """Do as `to_numpy` does in PyTorch's operators, which a tracer can follow."""
    tensor = as_stored(tensor)
    if tensor.dtype is bfloat16:
        return convert(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    view: NDArray[Any] = tensor.numpy()
    return view


def borrow(values: Iterable[Any]) -> list[Any]:
    """View arguments' tensors in NumPy, or raise if PyTorch must see the call."""
    views = []
    for value in values:
        kind = type(value)
        if kind in PLAIN and value.is_cpu:
            if value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                raise TypeError
            storage = value.untyped_storage()
            view = exchange().view(value, storage, value.storage_offset())
            views.append(to_numpy(value) if view is None else view)
        elif kind is tuple:
            views.append(tuple(borrow(value)))
        elif kind in SCALARS:
            views.append(value)
        else:
            raise TypeError
    return views


def from_numpy(array: NDArray[Any]) -> Array:
    if array.itemsize == 2 and dtype_name(array) == "bfloat16":
        return torch.from_numpy(array.view(_INT16)).view(bfloat16)
    return torch.from_numpy(array)


@cache
def exchange() -> Exchange:
    """Return the quick ways to and from NumPy, which no tracer can follow."""
    try:
        backend = cast(PreparingBackend, load("numba"))
        return backend.prepare_exchange(torch.Tensor.__dlpack_c_exchange_api__)
    except DeclinedError:
        return Exchange(lambda *_: None, from_numpy)
