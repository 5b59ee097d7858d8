"""The real GPU, timed by replaying CUDA graphs."""

import timeit
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import cupy

import portakern_cupy
from benches.harness.workload import Array
from portakern._contract.backend import DeclinedError
from portakern._selfcheck.versions import describe_machine

_TURN_SECONDS = 0.02
_MOST_CALLS = 200
_HOST_CALLS = 25


class CudaDevice:
    """CuPy and PyTorch are given one stream, so that CuPy can capture them both."""

    def __init__(self, torch_name: str) -> None:
        import torch

        self.torch_name, self._stream = torch_name, cupy.cuda.Stream().use()
        if torch_name == "cuda":
            torch.cuda.set_stream(torch.cuda.get_stream_from_external(self._stream.ptr))

    def put(self, array: Array) -> Any:
        """Copy an array, keeping the order of its axes in memory."""
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        bits = array.transpose(order).view(f"u{array.itemsize}")
        placed = cupy.asarray(bits).view(array.dtype)  # It takes float8 only as a view.
        return placed.transpose([order.index(axis) for axis in range(array.ndim)])

    def timer(self, call: Callable[[], object]) -> Callable[[], float]:
        """Capture a turn of calls in a graph, whose replay owes nothing to Python."""
        count = int(_TURN_SECONDS / self._replay(self._capture(call, 1), 1)) + 1
        count = min(count, _MOST_CALLS)
        return partial(self._replay, self._capture(call, count), count)

    def host_seconds(self, call: Callable[[], object]) -> float:
        """Time how long a call takes to return. All of them fit the driver's queue."""
        self._stream.synchronize()
        return median(timeit.repeat(call, number=1, repeat=_HOST_CALLS))

    def _capture(self, call: Callable[[], object], count: int) -> Any:
        call()  # Fills the pools.
        self._stream.begin_capture()
        try:
            for _ in range(count):
                call()
        finally:
            graph = self._stream.end_capture()
        return graph

    def _replay(self, graph: Any, count: int) -> float:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        graph.launch(self._stream)  # Keeps the GPU busy while the next is launched.
        start.record()
        graph.launch(self._stream)
        stop.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / 1000 / count


if __name__ == "__main__":
    try:
        print(portakern_cupy.describe(), describe_machine(), sep="\n")
    except DeclinedError as reason:
        raise SystemExit(reason) from None
