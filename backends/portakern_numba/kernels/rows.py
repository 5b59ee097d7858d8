"""Copy rows between the caller's arrays and scratch, converting their dtype.

Rows are named by a list of addresses. That one device serves strided views,
grouped heads, gathered keys and hidden keys alike, and lets a single compiled
kernel read and write every dtype.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from portakern._contract.key_range import FAR
from portakern_numba.simd import (
    Pointer,
    Tensor,
    address_of,
    as_dtype,
    copy,
    doubled,
    inline,
    itemsize,
    lanes,
    load,
    prefetch,
    rebase,
    routine,
    store,
)
from portakern_numba.simd.matrices import Matrix

BLANK = 0
"""The address of a row that reads as zeros."""

_ROWS_AHEAD = 8
_BOOL, _INT8, _FLOAT16 = (ord(np.dtype(x).char) for x in (bool, np.int8, np.float16))
_as_int8, _as_float8 = as_dtype("int8"), as_dtype("float8_e4m3fn")
_as_saturating = as_dtype("saturating float64")
_as_bool, _as_float16, _as_bfloat16, _as_float32, _as_float64, _as_int32, _as_int64 = (
    map(
        as_dtype,
        ("bool", "float16", "bfloat16", "float32", "float64", "int32", "int64"),
    )
)


@inline
def locate(tensor: Tensor, i: int, j: int, k: int) -> int:
    """Return the address of ``tensor[i, j, k]``, ignoring axes that it lacks."""
    strides = tensor.strides
    address: int = tensor.address + i * strides[0] + j * strides[1] + k * strides[2]
    return address


@inline
def read_index(tensor: Tensor, address: int, like: Pointer) -> int:
    pointer = rebase(like, address)
    index: int = (
        _as_int32(pointer)[0] if tensor.itemsize == 4 else _as_int64(pointer)[0]
    )
    return index


@inline
def read_position(tensor: Tensor, batch: int, query: int, like: Pointer) -> int:
    """Read a position in a sequence, clipped so that sums with it cannot overflow."""
    position = read_index(tensor, locate(tensor, batch, query, 0), like)
    return -FAR if position < -FAR else FAR if position > FAR else position


@inline
def holds_vectors(tensor: Tensor, like: Pointer) -> bool:
    """Say whether an array's rows are whole vectors of the type that `like` loads."""
    size: int = itemsize(like)
    return bool(
        tensor.itemsize == tensor.step == size and not tensor.width % lanes(like)
    )


def _for_any_float(function: Callable[..., None]) -> Callable[..., None]:
    """Call ``function(pointer, tensor, arguments)`` with a pointer to its dtype."""

    def by_dtype(like: Pointer, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
        if tensor.itemsize == 4:
            function(_as_float32(like), tensor, arguments)
        elif tensor.itemsize == 8:
            function(_as_float64(like), tensor, arguments)
        elif tensor.dtype == _FLOAT16:
            function(_as_float16(like), tensor, arguments)
        else:  # Asking ml_dtypes for its code would add a second to compiling.
            function(_as_bfloat16(like), tensor, arguments)

    return inline(by_dtype)


@inline
def _read(like: Pointer, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
    target, addresses, rows, width = arguments
    step = tensor.step
    whole = width - width % lanes(doubled(like))
    for row in range(rows):
        into, address = target.data + row * target.pitch, addresses[row]
        if address != BLANK and step == itemsize(like):
            source = rebase(like, address)
            upcoming = rebase(like, addresses[min(row + _ROWS_AHEAD, rows - 1)])
            for at in range(0, whole, lanes(doubled(like))):
                prefetch(upcoming + at)
                copy(doubled(into + at), doubled(source + at))
            for at in range(whole, width, lanes(like)):
                copy(into + at, source + at, width - at)
        else:
            for at in range(0, width, lanes(like)):
                store(into + at, 0.0)
            if address != BLANK:
                for at in range(width):
                    into[at] = rebase(like, address + at * step)[0]


@inline
def _write(like: Pointer, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
    source, addresses, rows = arguments
    width, step = tensor.width, tensor.step
    for row in range(rows):
        out_of, address = source.data + row * source.pitch, addresses[row]
        if step == itemsize(like):
            for at in range(0, width, lanes(like)):
                store(rebase(like, address) + at, load(out_of + at), width - at)
        else:
            for at in range(width):
                rebase(like, address + at * step)[0] = out_of[at]


@inline
def _pick(like: Pointer, tensor: Tensor, arguments: tuple[Any, ...]) -> None:
    target, addresses, count = arguments
    for at in range(count):
        target[at] = rebase(like, addresses[at])[0]


_read_floats, _write_floats, _pick_floats = map(_for_any_float, (_read, _write, _pick))


@routine
def read_rows(
    target: Matrix, tensor: Tensor, addresses: Pointer, rows: int, width: int
) -> None:
    """Widen rows into `target`. Floats are padded with zeros to whole vectors."""
    arguments = target, addresses, rows, width
    if tensor.dtype == _BOOL:
        _read(_as_bool(target.data), tensor, arguments)
    else:
        _read_floats(target.data, tensor, arguments)


@inline
def read_saturating(
    target: Matrix, tensor: Tensor, addresses: Pointer, rows: int, width: int
) -> None:
    """Like `read_rows`, but a finite float64 stays finite."""
    if tensor.itemsize == 8:
        _read(_as_saturating(target.data), tensor, (target, addresses, rows, width))
    else:
        read_rows(target, tensor, addresses, rows, width)


@inline
def read_8_bits(target: Matrix, tensor: Tensor, addresses: Pointer, rows: int) -> None:
    """Like `read_rows`, which does not compile these dtypes for the sake of caches."""
    arguments = target, addresses, rows, tensor.width
    if tensor.dtype == _INT8:
        _read(_as_int8(target.data), tensor, arguments)
    else:
        _read(_as_float8(target.data), tensor, arguments)


@inline
def read_numbers(
    target: Pointer, tensor: Tensor, addresses: Pointer, count: int
) -> None:
    """Widen one float from each address."""
    _pick_floats(target, tensor, (target, addresses, count))


@routine
def write_rows(tensor: Tensor, addresses: Pointer, source: Matrix, rows: int) -> None:
    """Round rows of `source` into whole rows of `tensor`."""
    _write_floats(source.data, tensor, (source, addresses, rows))


@inline
def stage_rows(target: Matrix, tensor: Tensor, addresses: Pointer, rows: int) -> None:
    """Widen rows into `target`, and list the copies in their place."""
    read_rows(target, tensor, addresses, rows, tensor.width)
    list_copies(addresses, target, rows)


@routine
def stage_halves(target: Matrix, tensor: Tensor, addresses: Pointer, rows: int) -> None:
    """Like `stage_rows`, but bfloat16 is not widened, and the pitch counts pairs."""
    halves = Matrix(_as_bfloat16(target.data), 2 * target.pitch)
    _read(halves.data, tensor, (halves, addresses, rows, tensor.width))
    list_copies(addresses, target, rows)


@inline
def list_copies(addresses: Pointer, target: Matrix, rows: int) -> None:
    for row in range(rows):
        addresses[row] = address_of(target.data + row * target.pitch)
