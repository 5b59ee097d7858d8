"""Run a launch on the OpenMP threads of the library whose arrays it was given.

After each of PyTorch's operators, its threads spin for some milliseconds. In a model,
helpers of our own would fight them for the cores throughout most launches.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

Parallel = Callable[[object, object, int, int], None]

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags for a process
_PAUSE_HARD = 2


@cache
def find_parallel() -> Parallel | None:
    """Return ``GOMP_parallel(function, argument, threads, flags)``, if it is safe here.

    In a forked child it may wait for good, for threads that only the parent has.
    """
    with suppress(OSError, AttributeError):
        if sys.platform == "linux" and not _is_forked():
            runtime = ctypes.CDLL(None)
            parallel, pause = runtime.GOMP_parallel, runtime.omp_pause_resource_all
            parallel.argtypes = (ctypes.c_void_p,) * 2 + (ctypes.c_uint,) * 2
            parallel.restype = None
            # Nor may a child's own operators wait for threads that we have started.
            os.register_at_fork(
                before=lambda: pause(_PAUSE_HARD),
                after_in_child=find_parallel.cache_clear,
            )
            return parallel
    return None


def _is_forked() -> bool:
    after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
    return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
