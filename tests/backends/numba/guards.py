"""Put every array that a kernel touches against a page that faults."""

import ctypes
import math
import mmap
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np

from portakern_numba.jobs import BLOCK_WORDS, CONTROL_WORDS
from portakern_numba.runtime.loading import load_sharing
from tests.support.spies import forget_plans
from tests.support.targets import Target

PAGE = mmap.PAGESIZE
EDGES = ("end", "start")
_PLANNERS = "attention backward gradients indexer merge neighbors results rope"
_NO_ACCESS = 0

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced_bytes(size, edge):
    """Bytes of 0xff, which are NaN in every float type, so a stray read shows."""
    inner = size + -size % PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    memory[PAGE:-PAGE] = 0xFF
    for offset in (0, PAGE + inner):
        assert _mprotect(memory.ctypes.data + offset, PAGE, _NO_ACCESS) == 0
    return memory[PAGE + (inner - size if edge == "end" else 0) :][: size or 1]


def fenced_empty(shape, dtype, edge):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, fenced_bytes(size, edge))


def fenced_copy(array, edge):
    """Keep the strides, and map only the bytes from the lowest element to the last."""
    low, high = np.lib.array_utils.byte_bounds(array)
    memory, offset = fenced_bytes(high - low, edge), array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...] = array
    return copy


class _FencedNumpy:
    def __init__(self, edge):
        self.empty = lambda shape, dtype: fenced_empty(shape, dtype, edge)

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def __getattr__(self, name):
        return getattr(np, name)


def _unpacked(kernel, job, scratch, tasks):
    block = np.zeros(BLOCK_WORDS, np.int64)
    return block, kernel.unpack(job, scratch, tasks, block.ctypes.data)


def _launch_fenced(edge, kernel, job, scratch, tasks, _work):
    """Run on this thread, with a mapping of its own for each scratch array."""
    # The words that hold the arrays' offsets are those that their lengths move.
    short, long = (_unpacked(kernel, job, (n,) * len(scratch), 0)[0] for n in (0, 1))
    moved = CONTROL_WORDS + np.flatnonzero((short != long)[CONTROL_WORDS:])
    assert len(moved) == len(scratch) - 1
    words = [moved[0] - 1, *moved]

    block, total = _unpacked(kernel, job, scratch, tasks)
    sizes = np.diff(block[words], append=total).tolist()
    arrays = [fenced_bytes(size, edge) for size in sizes]
    block[words] = [array.ctypes.data for array in arrays]
    load_sharing().lead(block.ctypes.data, 0, 0, 0)


@contextmanager
def fenced_target(edge):
    """Fence the arguments, and the results, workspaces and scratch of the plans."""
    changes = {"np": _FencedNumpy(edge), "launch": partial(_launch_fenced, edge)}
    forget_plans()  # What was prepared holds NumPy's own allocator.
    with ExitStack() as stack:
        stack.callback(forget_plans)
        for name in _PLANNERS.split():
            module = sys.modules[f"portakern_numba.launch.{name}"]
            used = {key: changes[key] for key in changes.keys() & vars(module)}
            stack.enter_context(mock.patch.multiple(module, **used))
        yield Target("numba", "numba", lambda x: fenced_copy(x, edge), np.asarray)
