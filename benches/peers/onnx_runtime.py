"""Run one ONNX Runtime operator on buffers that are bound once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import portakern as pk
from benches.harness.workload import Array

onnxruntime.disable_telemetry_events()

DTYPES = ("float16", "float32")  # It has no bfloat16 or float64 kernels for these.
MICROSOFT = "com.microsoft"
_OPSETS = {"": 23, MICROSOFT: 1}
_IR_VERSION = 11
_ERRORS_ONLY = 3


def operator(
    name: str,
    inputs: Sequence[Array | None],
    outputs: Sequence[Array],
    domain: str = "",
    **attributes: Any,
) -> Callable[[], Array]:
    """Return a call that fills `outputs` and returns the first. None skips an input.

    An array that is in both lists is updated in place, as a KV cache is.
    """
    names = ["" if array is None else f"in{i}" for i, array in enumerate(inputs)]
    feeds = {
        name: np.asarray(array, order="C")
        for name, array in zip(names, inputs, strict=True)
        if name
    }
    fetches = {f"out{i}": array for i, array in enumerate(outputs)}
    node = helper.make_node(name, names, list(fetches), domain=domain, **attributes)
    session = _session(
        helper.make_graph([node], name, _declare(feeds), _declare(fetches))
    )
    binding = session.io_binding()
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array)
        for name, array in (feeds | fetches).items()
    }
    for key in feeds:
        binding.bind_ortvalue_input(key, values[key])
    for key in fetches:
        binding.bind_ortvalue_output(key, values[key])

    # The binding holds bare addresses, so the call must keep the arrays alive.
    def call(_keep: object = values) -> Array:
        session.run_with_iobinding(binding)
        return outputs[0]

    return call


def merge_heads(array: Array) -> Array:
    """Turn "bhsd" into ``(batch, seq, heads * dim)``."""
    batch, _, seq, _ = array.shape
    return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(batch, seq, -1)


def split_heads(array: Array, heads: int) -> Array:
    return array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2)


def _declare(arrays: Mapping[str, Array]) -> list[Any]:
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in arrays.items()
    ]


def _session(graph: Any) -> Any:
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = pk.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
