"""Run OpenVINO's bfloat16 attention on buffers that are bound once."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import portakern as pk
from benches.harness.workload import Array


@cache
def _core() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino  # With that package, importing it would report the import.

    return openvino.Core()


def has_bfloat16() -> bool:
    """Without instructions for it, OpenVINO computes in float32."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def attention(
    q: Array, k: Array, v: Array, bias: Array | None, causal: bool
) -> Callable[[], Array]:
    core = _core()
    from openvino import Model, Tensor, Type, opset13

    inputs = [np.ascontiguousarray(x) for x in (q, k, v, bias) if x is not None]
    out = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    parameters = [opset13.parameter(list(x.shape), Type.bf16) for x in inputs]
    node = opset13.scaled_dot_product_attention(*parameters, causal=causal)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": pk.get_num_threads(),
    }
    model = core.compile_model(Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()
    *feeds, result = (
        Tensor(x.view(np.uint16), list(x.shape), Type.bf16) for x in (*inputs, out)
    )
    request.set_input_tensors(dict(enumerate(feeds)))
    request.set_output_tensor(result)

    # The tensors hold bare addresses, so the call must keep the arrays alive.
    def call(_keep: object = inputs) -> Array:
        request.infer(share_outputs=True)
        return out

    return call
