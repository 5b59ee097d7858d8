"""Decline a machine, a Python or a NumPy that the kernels would misread."""

import ctypes
import sys
from ctypes import c_char, c_int32, c_int64
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from portakern._contract.backend import DeclinedError
from portakern._contract.shelter import sheltered
from portakern_numba import jobs
from portakern_numba.target import TARGET


@cache
def require_host() -> None:
    if "64" not in TARGET.triple.partition("-")[0]:
        raise DeclinedError(f"it needs a 64-bit target, not {TARGET.triple}")
    if sys.maxsize < 2**32 or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise DeclinedError("it needs a 64-bit Python, and this one is 32-bit")
    if sys.byteorder != "little":
        raise DeclinedError(f"it needs a little-endian target, not {TARGET.triple}")
    if sys.implementation.name != "cpython" or not _objects_are_as_assumed():
        raise DeclinedError(
            f"it cannot read the arrays of NumPy {np.__version__} on "
            f"{sys.implementation.name} {sys.version.split()[0]}; upgrade portakern"
        )
    if not sheltered(lambda: find_spec("numba")):
        raise DeclinedError("Numba is not installed; run: pip install numba")


def _objects_are_as_assumed() -> bool:
    """Read a sample as the kernels would. Pointers come last, once all else fits."""
    array = np.empty((3, 5, 7), np.float32)
    record = None, array

    def read(address: int, offset: int, kind: Any = c_int64) -> Any:
        return kind.from_address(address + offset).value

    def read_axes(offset: int) -> tuple[int, ...]:
        return tuple(read(read(id(array), offset), 8 * i) for i in range(array.ndim))

    return bool(
        read(id(record), jobs.TUPLE_ITEMS + 8) == id(array)
        and read(id(array), jobs.ARRAY_DATA) == array.ctypes.data
        and read(id(array), jobs.ARRAY_RANK, c_int32) == array.ndim
        and read(id(array), jobs.ARRAY_DTYPE) == id(array.dtype)
        and read(id(array.dtype), jobs.DTYPE_CHAR, c_char) == array.dtype.char.encode()
        and read(id(array.dtype), jobs.DTYPE_ITEMSIZE) == array.itemsize
        and read_axes(jobs.ARRAY_SHAPE) == array.shape
        and read_axes(jobs.ARRAY_STRIDES) == array.strides
    )
