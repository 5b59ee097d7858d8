"""The dtypes that arrays may be stored in, and those that arithmetic runs in."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""An array of any library. The array API standard has no static type."""


class Float(NamedTuple):
    acc_dtype: str  # what sums run in when x or q is stored in this dtype
    lowest: float  # the finite value at which a mask hides a key


FLOATS = {
    "float16": Float("float32", -65504.0),
    "bfloat16": Float("float32", -3.3895313892515355e38),
    "float32": Float("float32", -3.4028234663852886e38),
    "float64": Float("float64", -1.7976931348623157e308),
}
EIGHT_BITS = {"int8": 127.0, "float8_e4m3fn": 448.0}  # what `quantize` scales up to
INTEGERS = frozenset(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32, 64))

# NumPy takes microseconds to name a dtype. PyTorch's stay out of this table, or
# torch.compile would compile a graph again whenever it grew.
_names: dict[np.dtype[Any], str] = {}


def dtype_name(array: Array) -> str:
    """Name an array's dtype as NumPy would, whichever library it is from."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return _names.get(dtype) or _names.setdefault(dtype, dtype.name)
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2].lower()


def acc_dtype(array: Array) -> str:
    """Name the dtype in which sums run when this array is ``x`` or ``q``."""
    return FLOATS[dtype_name(array)].acc_dtype
