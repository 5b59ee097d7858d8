"""The operator behind the fused evaluation of PyTorch's transformer layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from portakern._ops.attention import attention
from portakern._ops.packed import packed_key_range
from portakern.integrations.torch._choice import ON_AMX, are_ours, is_worth_fusing

_PADDING, _FULL = 1, 2  # the values of `mask_type` that the layers pass


def attempt(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    """Do as ``torch._native_multi_head_attention`` does, or return None."""
    if need_weights or not (x is key is value) or x.dim() != 3:
        return None
    others = weight, bias, out_weight, out_bias, *(() if mask is None else (mask,))
    if not (are_ours(x, nested=mask is None) and are_ours(*others)):
        return None
    if x.dtype in ON_AMX or (ON_AMX and torch.is_autocast_enabled("cpu")):
        return None
    if not (heads > 0 and is_worth_fusing(x, width, heads)):
        return None
    if not _are_valid(x, width, heads, (weight, bias, out_weight, out_bias)):
        return None
    if mask is not None and mask.shape != _mask_shape(x, heads, mask_type):
        return None

    def attend(tokens: Tensor, **options: Any) -> Tensor:
        projected = torch.unflatten(linear(tokens, weight, bias), -1, (3, heads, -1))
        q, k, v = projected.unbind(-3)
        out = attention(q, k, v, layout="bshd", **options)
        return linear(out.flatten(-2), out_weight, out_bias)

    if x.is_nested:
        sizes = x._nested_tensor_size()
        ends = torch.nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        out = attend(x.values().view(-1, width), key_range=packed_key_range(ends))
        places = sizes, x._nested_tensor_strides(), ends[:-1] * width
        return torch._nested_view_from_buffer(out.flatten(), *places), None
    # This operator hides a key wherever the mask is not zero, even a float one.
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    return attend(x, mask=mask), None


def _are_valid(x: Tensor, width: int, heads: int, weights: tuple[Tensor, ...]) -> bool:
    shapes = [(3 * width, width), (3 * width,), (width, width), (width,)]
    if width % heads or [w.shape for w in weights] != shapes:
        return False
    is_mixed = any(w.dtype != x.dtype for w in weights)
    if not x.is_floating_point() or (is_mixed and not torch.is_autocast_enabled("cpu")):
        return False
    if not x.is_nested:
        return x.shape[2] == width
    is_packed = x.is_contiguous() and x.values().numel() == x.numel()
    return is_packed and bool((x._nested_tensor_size()[:, 1] == width).all())


def _mask_shape(x: Tensor, heads: int, mask_type: int | None) -> tuple[int, ...] | None:
    batch, length, _ = x.shape
    if mask_type == _PADDING:
        return batch, length
    return (batch, heads, length, length) if mask_type == _FULL else None
