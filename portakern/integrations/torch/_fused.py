"""The operator behind the fused evaluation of PyTorch's transformer layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from portakern._ops.attention import attention
from portakern._ops.packed import packed_key_range
from portakern.integrations.torch._choice import ON_AMX, are_ours, is_worth_fusing

_PADDING = 1  # the `mask_type` of (batch, keys); any other mask has the scores' axes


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
    if not is_worth_fusing(x, width, heads):
        return None

    def attend(tokens: Tensor, **options: Any) -> Tensor:
        projected = torch.unflatten(linear(tokens, weight, bias), -1, (3, heads, -1))
        q, k, v = projected.unbind(-3)
        out = attention(q, k, v, layout="bshd", **options)
        return linear(out.flatten(-2), out_weight, out_bias)

    if x.is_nested:
        x = x.contiguous()
        sizes = x._nested_tensor_size()
        ends = torch.nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        out = attend(x.values().view(-1, width), key_range=packed_key_range(ends))
        places = sizes, x._nested_tensor_strides(), ends[:-1] * width
        return torch._nested_view_from_buffer(out.flatten(), *places), None
    # This operator hides a key wherever the mask is not zero, even a float one.
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    return attend(x, mask=mask), None
