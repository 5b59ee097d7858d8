"""The shared suite's CuPy targets: the emulator, and a real GPU if there is one."""

import ctypes
import os
import sys
from contextlib import contextmanager

import numpy as np
from numpy.lib.array_utils import byte_bounds


def is_mocked():
    mock = sys.modules.get("tests.backends.cupy.mock_runtime.install")
    return bool(mock and mock.install.cache_info().currsize)


def has_gpu():
    """Ask the driver, which is much quicker than importing CuPy."""
    if is_mocked():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


EMULATED, REAL = "cupy-emulated", "cupy-gpu"
NAMES = [EMULATED, REAL] if has_gpu() else [EMULATED]


def put_on_gpu(array):
    """Copy an array to the GPU with its strides and alignment."""
    import cupy

    if array.size == 0:
        return cupy.empty(array.shape, array.dtype)
    low, high = byte_bounds(array)
    start = low % 16
    offset = start + array.ctypes.data - low
    staged = np.full(start + high - low, 0xFF, np.uint8)
    np.ndarray(array.shape, array.dtype, staged, offset, array.strides)[...] = array
    pointer = cupy.asarray(staged).data + offset
    return cupy.ndarray(array.shape, array.dtype, pointer, array.strides)


def get_from_gpu(array):
    """Copy raw bytes back, since CuPy's own kernels fault on unaligned arrays."""
    import cupy

    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    reaches = [
        (n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)
    ]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    staged = cupy.ndarray((size,), np.uint8, array.data - before).get()
    return np.ndarray(array.shape, array.dtype, staged, before, array.strides)


@contextmanager
def open_target(name):
    from tests.backends.cupy.emulator import emulate
    from tests.support.targets import Target

    common = {"name": name, "backend": "cupy"}
    if name == REAL:
        if os.environ.get("PORTAKERN_TEST_NO_POOL"):  # for compute-sanitizer
            import cupy

            cupy.cuda.set_allocator(None)
        yield Target(put=put_on_gpu, get=get_from_gpu, **common)
        return
    with emulate() as machine:
        yield Target(put=machine.put, get=np.asarray, slow=True, **common)
