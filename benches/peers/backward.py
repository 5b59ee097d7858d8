"""Attention's gradients in PyTorch. The forward pass is not timed."""

from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from benches.harness.workload import Array, Inputs, Workload
from benches.peers.base import Peer, to_numpy, to_torch


def reference(work: Workload, inputs: Inputs) -> list[Array]:
    return to_numpy(_gradients(work, inputs, work.sum_dtype)())


def peers(work: Workload, inputs: Inputs) -> dict[str, Peer]:
    found = {"PyTorch": Peer(_gradients(work, inputs, work.dtype))}
    if work.is_half:
        found["PyTorch via float32"] = Peer(_gradients(work, inputs, "float32"))
    return found


def _gradients(work: Workload, inputs: Inputs, dtype: str) -> Callable[[], object]:
    leaves = [to_torch(inputs[name]).requires_grad_() for name in "qkv"]
    q, k, v = (leaf.to(getattr(torch, dtype)) for leaf in leaves)
    out = scaled_dot_product_attention(
        q, k, v, is_causal=work.causal, enable_gqa=work.group > 1
    )
    dout = to_torch(inputs["dout"]).to(out.dtype)
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)
