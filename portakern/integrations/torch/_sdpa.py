"""``scaled_dot_product_attention``, with PyTorch's meaning.

Whatever is unusual goes to PyTorch's own, which so raises all the errors.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch._C._nn import scaled_dot_product_attention as original

from portakern._libraries.torch.eager import is_transforming
from portakern._ops.attention import attention
from portakern.integrations.torch._choice import ON_AMX, are_ours, is_tiny, is_worth_it
from portakern.integrations.torch._mapped import attend_mapped
from portakern.integrations.torch._shapes import aligned, is_fused

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_LARGEST_SCALE = torch.finfo(torch.float32).max


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stand in for ``torch.nn.functional.scaled_dot_product_attention``.

    The arguments mean what they do there. So `is_causal` aligns its mask at the top
    left, a float `attn_mask` is only added, and batch axes and heads broadcast. Calls
    that PyTorch runs better, such as small ones, go to PyTorch: see :doc:`dropins`.

    Examples
    --------
    >>> import torch
    >>> from portakern.integrations.torch import scaled_dot_product_attention
    >>> q, k, v = torch.randn(3, 1, 4, 512, 32)
    >>> out = scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> torch.allclose(out[:, :, 0], v[:, :, 0])
    True
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    out = attempt(*arguments, scale, enable_gqa)
    return hand_over(*arguments, scale, enable_gqa) if out is None else out


def hand_over(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Call PyTorch's own, but spare it the masks that its fused kernel gets wrong."""
    if type(mask) is Tensor:
        if mask.dtype is torch.float32 and getattr(q, "dtype", None) is torch.float64:
            mask = mask.double()
        if mask.ndim < 2:
            mask = mask.reshape(1, mask.numel())
    return original(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)


def attempt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Return the result, or None to leave the call to PyTorch."""
    if is_tiny(q, k):
        return None
    if not (are_ours(q, k, v) and _are_plain(dropout, causal, scale, enable_gqa)):
        return None
    if not is_worth_it(q, k, v, dropout, causal):
        return None
    if mask is not None and not are_ours(mask):
        return None
    if torch.is_autocast_enabled("cpu"):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
        mask = mask if mask is None else _autocast(mask)
    if not (q.dtype == k.dtype == v.dtype and q.dtype in _FLOATS):
        return None
    if q.dtype in ON_AMX and not dropout:
        return None
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return None
    if (tensors := aligned(q, k, v, mask, enable_gqa)) is None:
        return None
    fused = not dropout and is_fused(q, k, v, mask, enable_gqa)
    if causal and mask is not None and not fused:
        return None  # Only PyTorch's fused kernel takes both.

    q, k, v, mask = tensors
    # Where PyTorch saves no mask or result, programs overwrite them before `backward`.
    saves = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in tensors
    )
    if saves and mask is not None and (mask.dtype is torch.bool or not fused):
        mask = _copied(mask)
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if causal:
        options |= {"causal": True, "q_offset": 0}
    if dropout:
        options["dropout"] = dropout
    if mask is not None:  # As a mask, a float's lowest value would hide its key.
        options["mask" if mask.dtype is torch.bool else "bias"] = mask
    if is_transforming():
        out = attend_mapped({"q": q, "k": k, "v": v} | options)
    else:
        out = _like_query(q, k, v, options) if fused else attention(q, k, v, **options)
    return cast(Tensor, out.clone() if saves and not fused else out)


def _are_plain(dropout: Any, causal: Any, scale: Any, grouped: Any) -> bool:
    if not (isinstance(causal, bool) and isinstance(grouped, bool)):
        return False
    if not (isinstance(dropout, (float, int)) and 0 <= dropout < 1):
        return False
    is_number = isinstance(scale, (float, int)) and not isinstance(scale, bool)
    return scale is None or (is_number and abs(scale) <= _LARGEST_SCALE)


def _autocast(x: Tensor) -> Tensor:
    is_cast = x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_cast else x


def _copied(mask: Tensor) -> Tensor:
    """Copy a mask, but not along the axes that it was expanded in."""
    if not mask.requires_grad:
        mask = mask[tuple(slice(1 if step == 0 else None) for step in mask.stride())]
    return mask.clone()


def _like_query(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """Order the result's memory as the fused kernel does. Models go on with `view`."""
    if q.is_contiguous() or (like := torch.empty_like(q)).is_contiguous():
        return attention(q, k, v, **options)
    swapped = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = attention(*swapped, layout="bshd", **options).transpose(1, 2)
    return out if like.transpose(1, 2).is_contiguous() else like.copy_(out)
