"""A mask that is built only if a model computes with it."""

# mypy: allow-untyped-calls

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# What models and torch.compile may ask of a LazyMask without building it.
_METHODS = "dim size stride storage_offset untyped_storage is_conj is_neg _is_view"
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad _base "
    "is_leaf is_nested is_sparse is_quantized is_mkldnn is_meta"
)
_METADATA = {
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
}


class LazyMask(torch.Tensor):
    """A ``(batch, heads, q_len, kv_len)`` mask that is stored in a shorter form.

    Models pass masks around as tensors, and some add them to scores of their own.
    Any such computation gets the dense, additive mask of the eager implementation.
    It may write to that, so from then on the shorter form no longer counts.
    """

    visible: Callable[[], torch.Tensor]  # builds the boolean mask
    additive: torch.Tensor | None = None

    def dense(self) -> torch.Tensor:
        if self.additive is None:
            self.additive = to_additive(self.visible(), self.dtype)
        return self.additive

    def is_intact(self, q_len: int, kv_len: int) -> bool:
        return self.additive is None and self.shape[2:] == (q_len, kv_len)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.contiguous:
            return args[0]
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def to_additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(
        visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min
    )
