"""Refuse, before anything is written, the tensors that PyTorch would not write to."""

from typing import Any

import torch
from torch.compiler import is_compiling

from portakern._contract.dtypes import Array
from portakern._libraries.base import SCALARS


def check_writable(name: str, array: Array) -> None:
    if array.requires_grad and torch.is_grad_enabled() and _is_of_leaf(array):
        raise ValueError(
            f"{name} must not be a leaf tensor that requires a gradient, or a view "
            "of one; leave out out=, or call under torch.no_grad()"
        )
    if is_compiling():
        return  # It can ask for neither of these.
    if array._is_zerotensor():
        raise ValueError(
            f"{name} must be writable, got an immutable tensor of zeros that "
            "autograd made; pass a clone of it"
        )
    if is_locked(array):
        raise ValueError(
            f"{name} must not be an inference tensor outside inference mode; "
            "pass a clone of it, or call under torch.inference_mode()"
        )


def _is_of_leaf(tensor: Array) -> bool:
    views = tensor, tensor._base
    return any(x is not None and x.is_leaf and x.requires_grad for x in views)


def is_locked(out: Any) -> bool:
    """Say whether ``out=`` holds an inference tensor, outside inference mode."""
    if type(out) is tuple:
        return any(map(is_locked, out))
    is_inference = type(out) not in SCALARS and out.is_inference()
    return is_inference and not torch.is_inference_mode_enabled()
