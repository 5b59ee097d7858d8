"""One call's allocations and launches."""

from collections.abc import Callable
from ctypes import Structure, sizeof
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from portakern._contract.backend import DeclinedError, Run, allocate
from portakern._contract.calls import Call, Result, Results
from portakern._contract.dtypes import Array
from portakern_cupy.jobs import DTYPE_CODES, Tensor
from portakern_cupy.runtime.gpu import Gpu, Hardware, Kernel, gpu_of

WARP = 32

_MOST_BLOCKS = 2**31 - 1
_FLAT_BLOCK_THREADS = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def by_value(job: Structure) -> Array:
    """CuPy refuses ctypes, but passes a NumPy array of one element by value."""
    return np.frombuffer(memoryview(job), _opaque_dtype(sizeof(job)))


@cache
def _opaque_dtype(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


class LaunchQueue:
    """Collects a call's launches, to start them together on the current stream.

    By then every kernel is compiled, so a call that declines has written nothing.
    Workspace returns to CuPy's pool at once: the pool reuses it only on this stream.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._launches: list[tuple[Any, int, int, Structure, int]] = []
        self._workspaces: list[Array] = []

    def start(self) -> None:
        for function, blocks, threads, job, shared_bytes in self._launches:
            function((blocks,), (threads,), (by_value(job),), shared_mem=shared_bytes)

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

    def allocate(self, result: Result, given: Array | None) -> Array:
        """Return the place for a result: the one that the call gave, or a new one."""
        return allocate(self._gpu.cupy.empty, *result) if given is None else given

    def workspace(self, rows: tuple[int, int, int], dim: int, dtype: str) -> Tensor:
        """Allocate ``(batch, heads, seq)`` rows. If `dim` > 1, they suit vectors."""
        vectors = dim > 1
        pitch = ceil_div(dim, 4) * 4 if vectors else 1
        array = self._gpu.cupy.empty((*rows, pitch), dtype)
        self._workspaces.append(array)
        return Tensor(array.data.ptr, *array.strides, DTYPE_CODES[dtype], vectors)


Enqueue: TypeAlias = Callable[[LaunchQueue, Any], Results]
"""Adds a call's launches to a queue, and returns the arrays that they will fill."""


def once_for_each_gpu(
    prepare: Callable[[Hardware, Any], Enqueue],
) -> Callable[[Any], Run]:
    """Put off preparing until a call arrives, since a form does not name its device."""

    def prepare_form(form: Call) -> Run:
        @cache
        def prepared(gpu: Gpu) -> Enqueue:
            return prepare(gpu.hardware, form)

        def run(call: Call) -> Results:
            with call.q.device as device:
                gpu = gpu_of(device)
                queue = LaunchQueue(gpu)
                results = prepared(gpu)(queue, call)
                queue.start()
            return results

        return run

    return prepare_form
