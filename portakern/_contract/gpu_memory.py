"""How the CUDA back end reaches a library's arrays, its allocator and its stream."""

import threading
from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple, Protocol

from portakern._contract.dtypes import Array

ALIGNMENT = 16  # What is launched depends on no higher bits of an address.
_LEGACY_STREAMS = (0, 1)  # They cannot capture, and asking them fails while others do.


class GpuMemory(Protocol):
    """A library knows when its own memory is free, across streams and in graphs.

    It allocates while `device`, an index, is the current one.
    """

    def device(self, array: Array) -> int: ...

    def locate(self, array: Array) -> tuple[int, tuple[int, ...]]:
        """Return the address and the strides, in bytes."""

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        """Allocate a contiguous array, at a multiple of `ALIGNMENT`."""

    def workspaces(self, device: int, sizes: list[int]) -> tuple[object, list[int]]:
        """Return their owner, to drop after the launches, and their addresses."""

    def stream(self, device: int) -> int | None:
        """Return the handle of the library's current stream, or None for CuPy's."""


@singledispatch
def memory_of(array: Array) -> GpuMemory | None:
    """Adapters register their arrays' classes. None stands for CuPy's own."""
    return None


def is_captured(stream: Any) -> bool:
    """Say whether a stream of CuPy's is recording a graph.

    CuPy's pool knows nothing of graphs. A replay would overwrite whichever array had a
    temporary's address by then, so the graph must allocate and free it for itself.
    """
    return stream.ptr not in _LEGACY_STREAMS and stream.is_capturing()


class Started(NamedTuple):
    """A call's kernels, which can be launched again on arrays laid out alike."""

    inputs: list[int]  # the addresses of the call's arrays
    results: list[Array]  # those that were allocated
    launch: Callable[[list[int]], None]  # takes the addresses of both


class _Watched(threading.local):
    starts: list[Started] | None = None  # While it is a list, the back end adds to it.


watched = _Watched()
