"""Hand arrays to NKI in the form it takes, or decline them."""

from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    device,
    is_jax_array,
    is_numpy_array,
    is_torch_array,
)
from numpy.typing import NDArray

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import Array, dtype_name

CHIP_DTYPES = ("float32", "bfloat16", "float16")
MAX_LENGTH = 2**24  # The engines compare and copy positions as float32.
MAX_HEAD_DIM = 1024  # what the float32 backward pass can hold in SBUF


def dense(argument: Any) -> Any:
    if is_numpy_array(argument):
        return np.require(argument, requirements=["C", "A"])
    return argument.contiguous() if is_torch_array(argument) else argument


def check_queries(spec: Array) -> None:
    """Decline a form's ``q`` or ``x`` if the kernels cannot take it."""
    _check_dtype(spec)
    check_limit("sequence lengths", spec.shape[2], MAX_LENGTH)


def check_keyed_form(form: KeyedCall) -> None:
    if form.scoring.dropout is not None:
        raise DeclinedError(
            "dropout's pattern is Philox's, which needs 64-bit products of 32-bit "
            "integers, and Neuron's engines have no such multiplication; "
            "use dropout=0 to stay on NKI"
        )
    check_queries(form.q)
    _check_dtype(form.kv.k)
    value_dim = 0 if form.kv.v is None else form.kv.value_dim
    check_limit("head sizes", max(form.q.shape[3], value_dim), MAX_HEAD_DIM)


def check_keyed_call(call: KeyedCall) -> None:
    """Check what a form leaves out."""
    check_library(call.q)
    check_limit("sequence lengths", call.kv.kv_len, MAX_LENGTH)


def check_library(array: Array) -> None:
    if not (is_numpy_array(array) or is_torch_array(array) or is_jax_array(array)):
        kind = type(array).__name__
        raise DeclinedError(f"NKI takes NumPy, torch and JAX arrays, not {kind}")


def _check_dtype(spec: Array) -> None:
    if dtype_name(spec) not in CHIP_DTYPES:
        raise DeclinedError(
            f"Neuron has no {dtype_name(spec)}; cast to one of {', '.join(CHIP_DTYPES)}"
        )


def check_limit(what: str, size: int, limit: int) -> None:
    # The message leaves out the size, so that a growing cache warns only once.
    if size > limit:
        raise DeclinedError(f"the NKI kernels take {what} up to {limit:,}")


def upload(values: NDArray[Any], like: Array) -> Array:
    """Put host values on `like`'s device, as data that no compiler specialises on."""
    return array_namespace(like).asarray(values, device=beside(like))


def beside(array: Array) -> Any:
    """Name the device for arrays used with this one. JAX places them by itself."""
    return None if is_jax_array(array) else device(array)


def cast(array: Array, dtype: str) -> Array:
    xp = array_namespace(array)
    with np.errstate(over="ignore"):
        return xp.astype(array, getattr(xp, dtype), copy=False)


def narrow(array: Array) -> Array:
    """Bring a small float argument to a dtype that Neuron has."""
    return array if dtype_name(array) in CHIP_DTYPES else cast(array, "float32")


def stored(array: Array, seq_major: bool) -> Array:
    """Swap between the contract's axes and the caller's, so that nothing is copied."""
    return array.swapaxes(1, 2) if seq_major else array


def laid_out(array: Array, seq_major: bool) -> Array:
    """Make a result contiguous in the caller's layout, if it is not already."""
    return stored(dense(stored(array, seq_major)), seq_major)


def strides(array: Array) -> tuple[int, ...] | None:
    """Return an array's strides, in any unit. JAX arrays show none."""
    return array.stride() if is_torch_array(array) else getattr(array, "strides", None)
