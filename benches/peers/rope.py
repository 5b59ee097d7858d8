"""RoPE, with and without QK-norm, in PyTorch and ONNX Runtime."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import rms_norm

from benches.harness.workload import Array, Inputs, Workload
from benches.peers import onnx_runtime
from benches.peers.base import Peer, to_numpy, to_torch

_EPS = 1e-6  # qk_norm_rope's default


def reference(work: Workload, inputs: Inputs) -> list[Array]:
    wide = {name: array.astype(work.sum_dtype) for name, array in inputs.items()}
    return to_numpy(_pytorch(work, wide)())


def peers(work: Workload, inputs: Inputs) -> dict[str, Peer]:
    found = {"PyTorch": Peer(_pytorch(work, inputs))}
    if work.operation == "rope" and work.dtype in onnx_runtime.DTYPES:
        found["ONNX Runtime RotaryEmbedding"] = _onnx(work, inputs)
    return found


def _pytorch(work: Workload, inputs: Inputs) -> Callable[[], object]:
    tensors = {name: to_torch(array) for name, array in inputs.items()}
    q = tensors["q"]
    turns = torch.complex(tensors["cos"], tensors["sin"])
    cos, sin = tensors["cos"].to(q.dtype), tensors["sin"].to(q.dtype)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        if work.interleaved:
            pairs = torch.unflatten(x.to(tensors["cos"].dtype), -1, (-1, 2))
            rotated = torch.view_as_complex(pairs) * turns
            return torch.view_as_real(rotated).flatten(-2).to(x.dtype)
        # Writing into the result's halves spares the usual temporaries and `cat`.
        out = torch.empty_like(x)
        (a, b), (first, second) = x.chunk(2, -1), out.chunk(2, -1)
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
        torch.mul(a, sin, out=second).addcmul_(b, cos)
        return out

    if work.operation == "rope":
        return lambda: rotate(q)
    return lambda: [
        rotate(rms_norm(tensors[name], [work.dim], tensors[f"{name}_weight"], _EPS))
        for name in "qk"
    ]


def _onnx(work: Workload, inputs: Inputs) -> Peer:
    x, merged = inputs["q"], work.layout == "bshd"
    if merged:
        x = onnx_runtime.merge_heads(x)
    tables = [inputs[name].astype(x.dtype) for name in ("cos", "sin")]
    call = onnx_runtime.operator(
        "RotaryEmbedding",
        [x, np.zeros(1, np.int64), *tables],
        [np.empty_like(x)],
        onnx_runtime.MICROSOFT,
        interleaved=int(work.interleaved),
    )
    if merged:
        return Peer(call, lambda out: [onnx_runtime.split_heads(out, work.q_heads)])
    return Peer(call)
