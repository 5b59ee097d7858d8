"""Attention in PyTorch, ONNX Runtime, OpenVINO and NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from benches.harness.workload import Array, Inputs, Workload
from benches.peers import flex, onnx_runtime, open_vino
from benches.peers.base import Peer, to_numpy, to_torch
from benches.peers.blocked_numpy import blocked_attention
from benches.peers.onnx_runtime import MICROSOFT, merge_heads, operator, split_heads


def reference(work: Workload, inputs: Inputs) -> list[Array]:
    return [_numpy(work, inputs)()]


def peers(work: Workload, inputs: Inputs) -> dict[str, Peer]:
    in_numpy, dtype = _numpy(work, inputs), inputs["q"].dtype
    found = {"NumPy": Peer(lambda: in_numpy().astype(dtype, copy=False))}
    if not work.softcap:
        found["PyTorch"] = _pytorch(work, inputs, widen=False)
        if work.is_half:
            found["PyTorch via float32"] = _pytorch(work, inputs, widen=True)
        if work.dtype == "bfloat16" and open_vino.has_bfloat16():
            found["OpenVINO"] = _open_vino(work, inputs)
        if work.window is not None and not work.mask:
            qkv = [to_torch(inputs[name]) for name in "qkv"]
            found[flex.NAME] = Peer(flex.attention(qkv, work.key_range()))
    if work.dtype not in onnx_runtime.DTYPES:
        return found
    found["ONNX Runtime Attention"] = _onnx_attention(work, inputs)
    if work.dtype == "float32" and not work.softcap:
        found["ONNX Runtime MultiHeadAttention"] = _onnx_multi_head(work, inputs)
    is_causal = work.causal or work.window is not None or work.q_len == 1
    fits_cache = work.batch == 1 or work.q_len in (1, work.kv_len)
    if is_causal and fits_cache and not work.mask and work.dim % 8 == 0:
        found["ONNX Runtime GroupQueryAttention"] = _onnx_group_query(work, inputs)
    return found


def _numpy(work: Workload, inputs: Inputs) -> Callable[[], Array]:
    key_range, bias = work.key_range(), _mask_as_bias(inputs, work.sum_dtype)

    def call() -> Array:
        q, k, v = (inputs[name].astype(work.sum_dtype, copy=False) for name in "qkv")
        return blocked_attention(q, k, v, *key_range, bias, work.softcap)

    return call


def _mask_as_bias(inputs: Inputs, dtype: Any) -> Array | None:
    if "mask" not in inputs:
        return None
    mask = inputs["mask"]
    return (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(dtype)


def _lower(work: Workload, inputs: Inputs) -> tuple[Array, Array | None, bool]:
    """Return the q, bias and causal flag for a peer that has no key ranges.

    Where it can, this folds a group's heads into rows, so that K and V are read once.
    """
    q = inputs["q"]
    starts, stops = work.key_range()
    bias = _mask_as_bias(inputs, q.dtype)
    if starts.any() or stops.min() < work.kv_len:
        if work.q_len == work.kv_len and work.window is None and bias is None:
            return q, None, True
        keys = np.arange(work.kv_len)
        visible = (keys >= starts[:, None]) & (keys < stops[:, None])
        bias = np.where(visible, 0 if bias is None else bias, -np.inf).astype(q.dtype)
    if bias is not None:
        bias = np.tile(bias, (work.group, 1))
    return q.reshape(work.batch, work.kv_heads, -1, work.dim), bias, False


def _unfolder(inputs: Inputs) -> Callable[[Any], list[Array]]:
    return lambda out: [to_numpy(out)[0].reshape(inputs["q"].shape)]


def _pytorch(work: Workload, inputs: Inputs, widen: bool) -> Peer:
    folded, bias, causal = _lower(work, inputs)
    q, k, v = map(to_torch, (folded, inputs["k"], inputs["v"]))
    mask = None if bias is None else to_torch(bias)
    attend = partial(
        scaled_dot_product_attention,
        attn_mask=mask.float() if widen and mask is not None else mask,
        is_causal=causal,
        enable_gqa=q.shape[1] != k.shape[1],
    )

    def widened() -> torch.Tensor:
        return attend(q.float(), k.float(), v.float()).to(q.dtype)

    return Peer(widened if widen else partial(attend, q, k, v), _unfolder(inputs))


def _open_vino(work: Workload, inputs: Inputs) -> Peer:
    q, bias, causal = _lower(work, inputs)
    repeats = q.shape[1] // work.kv_heads
    k, v = (inputs[name].repeat(repeats, axis=1) for name in "kv")
    return Peer(open_vino.attention(q, k, v, bias, causal), _unfolder(inputs))


def _onnx_attention(work: Workload, inputs: Inputs) -> Peer:
    q, bias, causal = _lower(work, inputs)
    call = operator(
        "Attention",
        [q, inputs["k"], inputs["v"], bias],
        [np.empty(q.shape, q.dtype)],
        is_causal=int(causal),
        softcap=work.softcap or 0.0,
    )
    return Peer(call, _unfolder(inputs))


def _onnx_multi_head(work: Workload, inputs: Inputs) -> Peer:
    q, bias, causal = _lower(work, inputs)
    heads, unfold = q.shape[1], _unfolder(inputs)
    k, v = (inputs[name].repeat(heads // work.kv_heads, axis=1) for name in "kv")
    q = merge_heads(q)
    call = operator(
        "MultiHeadAttention",
        [q, k, v, None, None, None if bias is None else bias[None, None]],
        [np.empty_like(q)],
        MICROSOFT,
        num_heads=heads,
        unidirectional=int(causal),
    )
    return Peer(call, lambda out: unfold(split_heads(out, heads)))


def _onnx_group_query(work: Workload, inputs: Inputs) -> Peer:
    q = merge_heads(inputs["q"])
    newest = [merge_heads(inputs[name][:, :, -work.q_len :]) for name in "kv"]
    cache = [inputs[name].copy(order="C") for name in "kv"]
    last_keys = np.full(work.batch, work.kv_len - 1, np.int32)
    call = operator(
        "GroupQueryAttention",
        [q, *newest, *cache, last_keys, np.array(work.kv_len, np.int32)],
        [np.empty_like(q), *cache],
        MICROSOFT,
        num_heads=work.q_heads,
        kv_num_heads=work.kv_heads,
        local_window_size=-1 if work.window is None else work.window + 1,
        softcap=work.softcap or 0.0,
    )
    return Peer(call, lambda out: [split_heads(out, work.q_heads)])
