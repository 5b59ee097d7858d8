"""One call's allocations and launches."""

from ctypes import Structure, sizeof
from typing import Any, Self

import numpy as np

from portakern import _contract
from portakern._contract import Array, DeclinedError
from portakern_cupy.jobs import Tensor
from portakern_cupy.launch.operands import tensor
from portakern_cupy.runtime.gpu import Kernel, gpu_of

WARP = 32

_MOST_BLOCKS = 2**31 - 1
_FLAT_BLOCK_THREADS = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def by_value(job: Structure) -> Array:
    """CuPy refuses ctypes, but passes a NumPy array of one element by value."""
    return np.ndarray(1, f"V{sizeof(job)}", memoryview(job))


class LaunchQueue:
    """Collects launches, and starts them on the current stream when its block ends.

    By then every kernel is compiled, so a call that declines has written nothing.
    Workspace returns to CuPy's pool at once: the pool reuses it only on this stream.
    """

    def __init__(self, like: Array) -> None:
        self._device = like.device
        self._gpu = gpu_of(self._device)
        self.hardware = self._gpu.hardware
        self._launches: list[tuple[Any, int, int, Structure, int]] = []
        self._arrays: list[Array] = []

    def __enter__(self) -> Self:
        self._device.__enter__()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None:
                self._start()
        finally:
            self._device.__exit__(kind, *details)

    def _start(self) -> None:
        for function, blocks, threads, job, shared_bytes in self._launches:
            struct = by_value(job)
            function((blocks,), (threads,), (struct,), shared_mem=shared_bytes)

    def launch(self, kernel: Kernel, blocks: int, threads: int, job: Structure) -> None:
        """Add a launch. Grids are flat, since only their x axis passes 65,535."""
        if blocks > _MOST_BLOCKS:
            raise DeclinedError(
                f"it needs {blocks} blocks, more than a grid holds; split the batch"
            )
        function = self._gpu.load(kernel)
        self._launches.append((function, blocks, threads, job, kernel.shared_bytes))

    def launch_threads(self, kernel: Kernel, threads: int, job: Structure) -> None:
        """Add a launch of a kernel that indexes by thread, whatever the block size."""
        blocks = ceil_div(threads, _FLAT_BLOCK_THREADS)
        self.launch(kernel, blocks, _FLAT_BLOCK_THREADS, job)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        array = self._gpu.cupy.empty(shape, dtype)
        self._arrays.append(array)
        return array

    def result(self, shape: tuple[int, ...], dtype: Any, seq_major: bool) -> Array:
        return _contract.allocate(self.empty, shape, dtype, seq_major)

    def workspace(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Allocate ``(batch, heads, seq, dim)`` with rows fit for vector access."""
        *rows, dim = shape
        return tensor(self.empty((*rows, ceil_div(dim, 4) * 4), dtype))
