"""The three routes of ``nki.jit``. Host tensors stand in for a device's."""

import sys

import ml_dtypes
import numpy as np
from array_api_compat import is_jax_array, is_numpy_array, is_torch_array

from .errors import Rule, require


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

    results = run([unwrap(argument) for argument in arguments])
    return tuple(map(wrap, results)) if isinstance(results, tuple) else wrap(results)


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
