"""Trade memory with another library's tensors, through DLPack's C exchange API.

PyTorch's own conversions take as long as a decoding step's arithmetic, lack
bfloat16, and do not check a tensor against its storage.
"""

import ctypes
from ctypes import c_char_p, c_uint32, c_void_p, py_object

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API

from portakern._contract.backend import DeclinedError, Exchange
from portakern._contract.shelter import import_whole
from portakern_numba.jobs import ExchangeLinks
from portakern_numba.runtime.builtin import builtin
from portakern_numba.runtime.loading import load_exchange

_DLPACK_MAJOR = 1
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # in the table of NumPy 2's C API
_DTYPES_BY_KIND = {  # DLDataTypeCode
    0: ("int8", "int16", "int32", "int64"),
    1: ("uint8", "uint16", "uint32", "uint64"),
    2: ("float16", "float32", "float64"),
    4: ("bfloat16",),
    6: ("bool",),
    10: ("float8_e4m3fn",),
}

_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("prev_api", c_void_p),
        ("managed_tensor_allocator", c_void_p),
        ("managed_tensor_from_py_object_no_sync", c_void_p),
        ("managed_tensor_to_py_object_no_sync", c_void_p),
        ("dltensor_from_py_object_no_sync", c_void_p),  # It may be null.
    )


def prepare_exchange(exchange_api: object) -> Exchange:
    import_whole("ml_dtypes")  # It names two of the dtypes, and is slow to import.
    api = _ExchangeApi.from_address(_open_capsule(exchange_api, b"dlpack_exchange_api"))
    if api.major != _DLPACK_MAJOR or not api.dltensor_from_py_object_no_sync:
        raise DeclinedError("the library's DLPack exchange API cannot describe tensors")
    numpy_api = ctypes.cast(_open_capsule(_ARRAY_API, None), ctypes.POINTER(c_void_p))
    dtypes = {
        _code(kind, bits=8 * dtype.itemsize): dtype
        for kind, names in _DTYPES_BY_KIND.items()
        for dtype in map(np.dtype, names)
    }
    view, adopt, release = load_exchange()
    links = ExchangeLinks(
        describe=api.dltensor_from_py_object_no_sync,
        wrap=api.managed_tensor_to_py_object_no_sync,
        new_array=numpy_api[_NEW_FROM_DESCR],
        set_base=numpy_api[_SET_BASE_OBJECT],
        release=release,
        dtypes=dtypes,
        codes={dtype: code for code, dtype in dtypes.items()},
    )
    return Exchange(builtin("view", view, links), builtin("adopt", adopt, links))


def _code(kind: int, bits: int) -> int:
    """Return a DLDataType's four bytes as one number. Tensors have one lane."""
    return kind | (bits << 8) | (1 << 16)
