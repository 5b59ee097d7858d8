"""Device memory: poisoned host memory between pages that cannot be touched."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

_ALIGNMENT = 16  # The most that any access needs.
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_bytes(size, misalignment=0, poison=True, at_start=False):
    """Allocate bytes of 0xff, which are NaN in every float type and -1 as integers.

    They end at a guard page, or `at_start` begin at one, as nearly as alignment allows.
    """
    page = mmap.PAGESIZE
    inner = -(-(size + _ALIGNMENT) // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    if poison:
        whole[page:-page] = 0xFF
    for guard in (0, page + inner):
        assert _mprotect(whole.ctypes.data + guard, page, 0) == 0
    start = misalignment
    if not at_start:
        start += (inner - size - misalignment) // _ALIGNMENT * _ALIGNMENT
    return whole[page + start : page + start + size]


def empty(shape, dtype, poison=True):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return np.ndarray(shape, dtype, guarded_bytes(size, poison=poison))


def copy_with_layout(array):
    """Copy an array with its strides and alignment. Its gaps are poisoned."""
    if array.size == 0:
        return empty(array.shape, array.dtype)
    low, high = byte_bounds(array)
    # An overrun of a reversed array goes downwards.
    reversed_ = min(array.strides, default=0) < 0
    buffer = guarded_bytes(high - low, low % _ALIGNMENT, at_start=reversed_)
    offset = array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, buffer, offset, array.strides)
    copy[...] = array
    return copy
