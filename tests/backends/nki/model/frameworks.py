"""The three routes of ``nki.jit``. Host tensors stand in for a device's."""

import functools
import sys

import ml_dtypes
import numpy as np
from array_api_compat import is_jax_array, is_numpy_array, is_torch_array

from .errors import Rule, require

_traced = []  # the launches in torch's graphs


def call(run, arguments):
    """Run a kernel on NumPy's view of the arguments, and return their own kind."""
    routes = {
        route
        for belongs, route in (
            (is_numpy_array, _call_numpy),
            (is_torch_array, _call_torch),
            (is_jax_array, _call_jax),
        )
        if any(map(belongs, arguments))
    }
    require(len(routes) < 2, Rule.TYPES, "arguments from several array libraries")
    return next(iter(routes), _call_numpy)(run, arguments)


def _call_numpy(run, arguments):
    return run(arguments)


def _call_torch(run, arguments):
    torch = sys.modules["torch"]

    def unwrap(tensor):
        if not is_torch_array(tensor):
            return tensor
        tensor = tensor.detach()  # a direct call has no gradient
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    def wrap(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def run_on(tensors):
        tensors = map(unwrap, tensors)
        results = run([next(tensors) if is_torch_array(a) else a for a in arguments])
        return tuple(map(wrap, results)) if type(results) is tuple else wrap(results)

    tensors = list(filter(is_torch_array, arguments))
    if all(type(x) is torch.Tensor for x in tensors):
        return run_on(tensors)
    _traced.append(run_on)
    return tuple(_graph_node()(tensors, len(_traced) - 1))


@functools.cache
def _graph_node():
    """Under ``torch.compile``, a launch becomes one node of the graph."""
    torch = sys.modules["torch"]
    schema = "(Tensor[] tensors, int launch) -> Tensor[]"

    @torch.library.custom_op("nki_model::launch", mutates_args=(), schema=schema)
    def node(tensors, launch):
        return list(_traced[launch](tensors))

    @node.register_fake
    def _(tensors, launch):
        with torch.utils._python_dispatch._disable_current_modes():
            results = _traced[launch](
                [torch.zeros(x.shape, dtype=x.dtype) for x in tensors]
            )
        return [tensors[0].new_empty(x.shape, dtype=x.dtype) for x in results]

    return node


def _call_jax(run, arguments):
    """Like NKI's custom call, this one can be traced but not differentiated."""
    jax = sys.modules["jax"]
    arrays = [argument for argument in arguments if is_jax_array(argument)]

    def run_on(*values):
        values = map(np.array, values)
        return run([next(values) if is_jax_array(a) else a for a in arguments])

    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return jax.tree.map(jax.numpy.asarray, run_on(*arrays))
    shapes = run_on(*(np.zeros(array.shape, array.dtype) for array in arrays))
    return jax.pure_callback(run_on, shapes, *arrays, vmap_method="sequential")
