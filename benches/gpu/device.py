"""The real GPU, timed with CUDA events."""

from collections.abc import Callable
from typing import Any

import cupy

import portakern_cupy
from benches.harness.workload import Array
from portakern._contract.backend import DeclinedError
from portakern._selfcheck.versions import describe_machine

_TURN_SECONDS = 0.02
_MOST_CALLS = 200


class CudaDevice:
    """CuPy and PyTorch both use the default stream, so one pair of events serves."""

    def __init__(self, torch_name: str) -> None:
        self.torch_name = torch_name

    def put(self, array: Array) -> Any:
        """Copy an array, keeping the order of its axes in memory."""
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        bits = array.transpose(order).view(f"u{array.itemsize}")
        placed = cupy.asarray(bits).view(array.dtype)  # It takes float8 only as a view.
        return placed.transpose([order.index(axis) for axis in range(array.ndim)])

    def seconds(self, call: Callable[[], object]) -> float:
        """Time calls back to back, so the host counts only if it cannot keep up."""
        count = min(int(_TURN_SECONDS / _time(call, 1)) + 1, _MOST_CALLS)
        return _time(call, count)


def _time(call: Callable[[], object], count: int) -> float:
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    call()  # Keeps the GPU busy while the first timed call is prepared.
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, stop)) / 1000 / count


if __name__ == "__main__":
    try:
        print(portakern_cupy.describe(), describe_machine(), sep="\n")
    except DeclinedError as reason:
        raise SystemExit(reason) from None
