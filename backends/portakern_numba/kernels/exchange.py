"""Turn tensors into NumPy arrays and back, as the contract's `Exchange` says.

`view` and `adopt` are built-in functions of Python, whose ``self`` is an
`ExchangeLinks`. Objects are addresses here, and returning 0 raises the pending error.
"""

from portakern_numba.jobs import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_RANK,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    ExchangeLinks,
)
from portakern_numba.simd import inline
from portakern_numba.simd.atomics import read, write
from portakern_numba.simd.foreign import c_function, call_address, stack_words

__all__ = ["adopt", "release", "view"]

# These lend a reference, and a missing key gives 0 with no error.
_item, _dict_get = c_function("PyTuple_GetItem"), c_function("PyDict_GetItem")
# These give a new reference, or raise.
_subscript, _boxed = c_function("PyObject_GetItem"), c_function("PyLong_FromLongLong")
_integer, _length = c_function("PyLong_AsLongLong"), c_function("PyObject_Size")
_hold, _drop = c_function("Py_IncRef"), c_function("Py_DecRef")
_allocate, _free = c_function("PyMem_Calloc"), c_function("PyMem_Free")
_lock, _unlock = c_function("PyGILState_Ensure"), c_function("PyGILState_Release")
_is_running, _no_memory = c_function("Py_IsInitialized"), c_function("PyErr_NoMemory")

_link = ExchangeLinks._fields.index
_DESCRIBE, _WRAP, _RELEASE = _link("describe"), _link("wrap"), _link("release")
_NEW_ARRAY, _SET_BASE = _link("new_array"), _link("set_base")
_DTYPES, _CODES = _link("dtypes"), _link("codes")
_NDARRAY, _NONE = _link("ndarray"), _link("none")

# The words of a DLTensor. A *code* is a DLDataType, the upper half of its word.
_DATA, _DEVICE, _RANK_AND_CODE, _SHAPE, _STEPS, _BYTE_OFFSET, _TENSOR_WORDS = range(7)
# The words of a DLManagedTensorVersioned, up to its DLTensor.
_VERSION, _OWNER, _DELETER, _FLAGS, _TENSOR = range(5)
_VERSION_1_0 = _CPU_0 = 1  # Each is two halves of a word: 1, then 0.
_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE
_C_INT = 0xFFFFFFFF  # the bits of a word that a C int fills


def view(links: int, arguments: int, count: int) -> int:
    tensor, storage = read(arguments, 0), read(arguments, 1)
    described = stack_words(_TENSOR_WORDS)
    if call_address(_address(links, _DESCRIBE), tensor, described) & _C_INT:
        return 0
    rank_and_code = read(described, _RANK_AND_CODE)
    rank, code = rank_and_code & _C_INT, rank_and_code >> 32
    data, shape = read(described, _DATA), read(described, _SHAPE)
    strides, itemsize = stack_words(rank), _itemsize(code)
    skipped = _integer(read(arguments, 2)) * itemsize
    needed = skipped + itemsize
    for axis in range(rank):
        stride = read(read(described, _STEPS), axis) * itemsize
        write(strides, axis, stride)
        needed += (read(shape, axis) - 1) * stride

    key = _boxed(code)
    if not key:
        return 0
    dtype = _dict_get(_item(links, _DTYPES), key)
    _drop(key)
    # A tensor with no memory has a null address, to which its offset may be added.
    if not dtype or not data or data == skipped or needed > _length(storage):
        return _held(_item(links, _NONE))

    new_array, kind = _address(links, _NEW_ARRAY), _item(links, _NDARRAY)
    data += read(described, _BYTE_OFFSET)
    array: int = call_address(
        new_array, kind, _held(dtype), rank, shape, strides, data, _WRITEABLE, 0
    )
    if array:
        call_address(_address(links, _SET_BASE), array, _held(storage))
    return array


def adopt(links: int, arguments: int, count: int) -> int:
    array = read(arguments, 0)
    boxed_code = _subscript(_item(links, _CODES), read(array + ARRAY_DTYPE, 0))
    if not boxed_code:
        return 0
    code, rank = _integer(boxed_code), read(array + ARRAY_RANK, 0) & _C_INT
    _drop(boxed_code)
    managed = _allocate(_TENSOR + _TENSOR_WORDS + rank, 8)
    if not managed:
        return _no_memory()
    write(managed, _VERSION, _VERSION_1_0)
    write(managed, _OWNER, _held(array))
    write(managed, _DELETER, _address(links, _RELEASE))

    described = managed + 8 * _TENSOR
    strides, steps = read(array + ARRAY_STRIDES, 0), described + 8 * _TENSOR_WORDS
    for axis in range(rank):
        write(steps, axis, read(strides, axis) // _itemsize(code))
    write(described, _DATA, read(array + ARRAY_DATA, 0))
    write(described, _DEVICE, _CPU_0)
    write(described, _RANK_AND_CODE, rank | code << 32)
    write(described, _SHAPE, read(array + ARRAY_SHAPE, 0))
    write(described, _STEPS, steps)

    tensor = stack_words(1)
    failed = call_address(_address(links, _WRAP), managed, tensor) & _C_INT
    adopted: int = 0 if failed else read(tensor, 0)
    return adopted


def release(managed: int) -> int:
    """Let go of an adopted array. Any thread may call this, even after Python ends."""
    if _is_running() & _C_INT:
        state = _lock()
        _drop(read(managed, _OWNER))
        _free(managed)
        _unlock(state)
    return 0


@inline
def _address(links: int, index: int) -> int:
    return _integer(_item(links, index))


@inline
def _held(python_object: int) -> int:
    """Return a new reference, for a function that takes one over."""
    _hold(python_object)
    return python_object


@inline
def _itemsize(code: int) -> int:
    return (code >> 8 & 0xFF) // 8
