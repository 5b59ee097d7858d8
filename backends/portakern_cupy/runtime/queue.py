"""Collect a call's allocations and launches, at addresses that are yet to be known."""

from collections.abc import Callable
from ctypes import Structure
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401 (It teaches NumPy the names of its dtypes.)
import numpy as np

from portakern._contract.backend import DeclinedError
from portakern._contract.calls import Result, Results
from portakern._contract.dtypes import Array
from portakern_cupy.jobs import DTYPE_CODES, Tensor
from portakern_cupy.runtime.gpu import Kernel

WARP = 32
SLOT_BITS = 48  # A stand-in's address has its slot above these bits.

_MOST_BLOCKS = 2**31 - 1
_FLAT_BLOCK_THREADS = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class StandIn(NamedTuple):
    """All that launch code may know of an array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any
    address: int  # Only its alignment is true.


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    job: Structure


class LaunchQueue:
    """What a call will do. Its new arrays are listed by their stand-ins' addresses."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.results: dict[int, Result] = {}
        self.workspaces: dict[int, int] = {}  # in bytes
        self._slots = 0

    def stand_in(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: Any,
        alignment: int = 0,
    ) -> StandIn:
        self._slots += 1
        return StandIn(shape, strides, dtype, self._slots << SLOT_BITS | alignment)

    def launch(self, kernel: Kernel, blocks: int, threads: int, job: Structure) -> None:
        """Add a launch. Grids are flat, since only their x axis passes 65,535."""
        if blocks > _MOST_BLOCKS:
            raise DeclinedError(
                f"it needs {blocks} blocks, more than a grid holds; split the batch"
            )
        self.launches.append(Launch(kernel, blocks, threads, job))

    def launch_threads(self, kernel: Kernel, threads: int, job: Structure) -> None:
        """Add a launch of a kernel that indexes by thread, whatever the block size."""
        blocks = ceil_div(threads, _FLAT_BLOCK_THREADS)
        self.launch(kernel, blocks, _FLAT_BLOCK_THREADS, job)

    def allocate(self, result: Result, given: Array | None) -> Array:
        """Return the place for a result: the one that the call gave, or a new one."""
        if given is not None:
            return given
        shape, dtype, seq_major = result
        _, *strides = _spans(_swapped(shape) if seq_major else shape, dtype)
        steps = _swapped(tuple(strides)) if seq_major else tuple(strides)
        array = self.stand_in(shape, steps, dtype)
        self.results[array.address] = result
        return array

    def workspace(self, rows: tuple[int, int, int], dim: int, dtype: str) -> Tensor:
        """Allocate ``(batch, heads, seq)`` rows. If `dim` > 1, they suit vectors."""
        vectors = dim > 1
        shape = *rows, ceil_div(dim, 4) * 4 if vectors else 1
        size, *strides = _spans(shape, dtype)
        address = self.stand_in(shape, tuple(strides), dtype).address
        self.workspaces[address] = size
        return Tensor(address, *strides, DTYPE_CODES[dtype], vectors)


def _spans(shape: tuple[int, ...], dtype: str) -> list[int]:
    """List a contiguous array's bytes, and then its strides."""
    return [*accumulate(reversed(shape), mul, initial=np.dtype(dtype).itemsize)][::-1]


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return sizes[0], sizes[2], sizes[1], sizes[3]


Enqueue: TypeAlias = Callable[[LaunchQueue, Any], Results]
"""Adds the launches of a call on stand-ins, and returns those that they will fill."""
