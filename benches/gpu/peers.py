"""Each operation in PyTorch: its plain formula, and its fused attention kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from benches.harness.workload import ROTATIONS, Array, Inputs, Workload

Tensors: TypeAlias = dict[str, Tensor]
Peer: TypeAlias = Callable[[], tuple[Tensor, ...]]

FLASH, CUDNN, EFFICIENT = "FlashAttention", "cuDNN", "memory-efficient"
FORMULA = "plain formula"

_KERNELS = {
    FLASH: SDPBackend.FLASH_ATTENTION,
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}


def to_torch(inputs: Inputs, device: str) -> Tensors:
    def convert(array: Array) -> Tensor:
        if array.dtype.name == "bfloat16":
            return convert(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).to(device)

    return {name: convert(array) for name, array in inputs.items()}


def to_numpy(results: tuple[Tensor, ...]) -> list[Array]:
    wide = (x.float() if x.is_floating_point() else x for x in results)
    return [x.detach().cpu().numpy() for x in wide]


def reference(work: Workload, tensors: Tensors) -> list[Array]:
    """Apply the formula in float64, a batch row and key head at a time."""
    if work.operation in ROTATIONS:
        return to_numpy(formula(work, {n: x.double() for n, x in tensors.items()}))
    pieces = []
    for row, head in np.ndindex(work.batch, work.kv_heads):
        piece = {
            name: x[row : row + 1].chunk(work.kv_heads, dim=1)[head]
            for name, x in tensors.items()
        }
        wide = {n: x.double() if x.is_floating_point() else x for n, x in piece.items()}
        pieces.append(to_numpy(formula(work, wide)))
    joined = (np.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True))
    return [x.reshape(work.batch, -1, *x.shape[2:]) for x in joined]


def contestants(
    work: Workload, tensors: Tensors
) -> Iterator[tuple[str, Callable[[], Peer]]]:
    """Name each peer, with a function that prepares it or raises RuntimeError."""
    if work.operation in ("attention", "attention_backward"):
        flashes = work.is_half and "mask" not in tensors
        for name in (FLASH, CUDNN) if flashes else (EFFICIENT,):
            yield name, partial(_fused, work, tensors, name)
    else:
        yield FORMULA, lambda: partial(formula, work, tensors)


def formula(work: Workload, x: Tensors) -> tuple[Tensor, ...]:
    if work.operation == "rope":
        return (_rotate(work, x["q"], x),)
    if work.operation == "qk_norm_rope":
        normed = (rms_norm(x[n], (work.dim,), x[f"{n}_weight"], 1e-6) for n in "qk")
        return tuple(_rotate(work, each, x) for each in normed)
    q, k = torch.unflatten(x["q"], 1, (x["k"].shape[1], work.group)), x["k"][:, :, None]
    if work.operation == "lightning_indexer":
        weights = torch.unflatten(x["weights"], 1, q.shape[1:3])[..., None]
        scores = ((q @ k.mT).relu_() * weights).sum(2, dtype=_sums(q))
        return (scores.topk(work.top_k).indices,)
    if work.operation == "sparse_attention":
        return (_gathered(work, q, x),)
    if work.operation == "attention":
        return (_attend(work, x["q"], x["k"], x["v"], mask=x.get("mask")),)
    leaves = [x[name].detach().requires_grad_() for name in "qkv"]
    out = _attend(work, *leaves, mask=x.get("mask"))
    return torch.autograd.grad(out, leaves, x["dout"])


def _sums(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _rotate(work: Workload, x: Tensor, tables: Tensors) -> Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if work.interleaved else x.chunk(2, dim=-1)
    cos, sin = tables["cos"], tables["sin"]
    turned = a * cos - b * sin, a * sin + b * cos
    return (
        torch.stack(turned, dim=-1 if work.interleaved else -2).flatten(-2).to(x.dtype)
    )


def _attend(
    work: Workload, q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None
) -> Tensor:
    rows = torch.unflatten(q, 1, (k.shape[1], work.group)).flatten(2, 3)
    scores = torch.unflatten(rows @ k.mT * work.dim**-0.5, 2, (work.group, work.q_len))
    if work.causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.masked_fill(
            future.triu(work.kv_len - work.q_len + 1), -torch.inf
        )
    if mask is not None:
        scores = scores.masked_fill(~mask[:, :, None], -torch.inf)
    return (scores.softmax(-1).flatten(2, 3) @ v).reshape(q.shape)


def _gathered(work: Workload, q: Tensor, x: Tensors) -> Tensor:
    picks = x["indices"].long().flatten(2)[..., None].expand(-1, -1, -1, work.dim)
    lists = (-1, work.q_len, work.top_k, work.dim)
    k, v = (x[name].gather(2, picks).reshape(lists) for name in "kv")
    out = scaled_dot_product_attention(q.transpose(2, 3).flatten(0, 1), k, v)
    return out.transpose(1, 2).reshape(x["q"].shape)


def _fused(work: Workload, x: Tensors, name: str) -> Peer:
    q, k, v = (x[each].detach() for each in "qkv")
    options: dict[str, Any] = {"is_causal": work.causal}
    if "mask" in x:  # One for all heads, or PyTorch would widen each head's to floats.
        options["attn_mask"] = x["mask"][:1, :1]
    if work.q_len == 1:  # A group's heads become rows.
        q = q.reshape(work.batch, work.kv_heads, work.group, work.dim)
    elif work.group > 1:
        options["enable_gqa"] = True

    def forward() -> tuple[Tensor, ...]:
        with sdpa_kernel(_KERNELS[name]):
            return (
                scaled_dot_product_attention(q, k, v, **options).reshape(x["q"].shape),
            )

    if work.operation == "attention":
        return forward
    leaves = [each.requires_grad_() for each in (q, k, v)]
    return partial(torch.autograd.grad, forward(), leaves, x["dout"], retain_graph=True)
