"""CuPy's own arrays, pool and stream."""

from operator import attrgetter
from typing import Any

from portakern._contract.dtypes import Array
from portakern._contract.gpu_memory import is_captured

_ADDRESS = attrgetter("ptr")


class CupyMemory:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    @staticmethod
    def device(array: Array) -> int:
        return int(array.device.id)

    def locate(self, array: Array) -> tuple[int, tuple[int, ...]]:
        return array.data.ptr, array.strides

    def empty(self, device: int, shape: tuple[int, ...], dtype: str) -> Array:
        return self._cupy.empty(shape, dtype)

    def workspaces(self, device: int, sizes: list[int]) -> tuple[object, list[int]]:
        """The pool reuses memory only on the stream that it was allocated on."""
        cuda = self._cupy.cuda
        is_graph = is_captured(cuda.get_current_stream(device))
        pointers = [*map(cuda.malloc_async if is_graph else cuda.alloc, sizes)]
        return pointers, [*map(_ADDRESS, pointers)]

    def stream(self, device: int) -> None:
        return None
