"""Add the steps that change an argument's float dtype."""

from typing import Any

from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._plans.tape import Operand

_AUTOCAST_DTYPES = ("float16", "bfloat16", "float32")  # It leaves float64 alone.


def in_dtype(array: Operand, dtype: str) -> Operand:
    if array.dtype == dtype:
        return array
    return array.then(_cast, array.library, dtype, dtype=dtype)


def unmixed(*arrays: Any) -> tuple[Any, ...]:
    """Under autocast, widen arrays that must share a dtype and do not."""
    if not all(isinstance(x, Operand) and x.dtype in _AUTOCAST_DTYPES for x in arrays):
        return arrays
    first = arrays[0]
    is_mixed = any(x.dtype != first.dtype for x in arrays)
    if is_mixed and any(x.autocast for x in first.tape.arguments.values()):
        return tuple([in_dtype(x, "float32") for x in arrays])
    return arrays


def _cast(array: Array, library: Library, dtype: str) -> Array:
    with library.quietly():
        return library.xp.astype(array, getattr(library.xp, dtype), copy=False)
