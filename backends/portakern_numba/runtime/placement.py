"""Keep helper threads off the CPU of the thread that called.

For a while after a NumPy matmul, OpenBLAS's idle threads spin on the other CPUs.
Linux then sees no idle CPU, and wakes a helper on the caller's own, which halves
the speed of both. The spinning threads yield to whatever shares their CPU, so a
helper does far better there. Only our own threads' affinity is ever changed.
"""

import ctypes
import os
import threading
from contextlib import suppress
from typing import NamedTuple

_current_cpu = None
if hasattr(os, "sched_setaffinity"):
    _current_cpu = getattr(ctypes.PyDLL(None), "sched_getcpu", None)

_local = threading.local()


class Places(NamedTuple):
    """Sets of CPUs. All are empty where the system does not say."""

    anywhere: set[int]  # that the calling thread may use
    here: set[int]
    elsewhere: set[int]


def find_places() -> Places:
    if _current_cpu is None:
        return Places(set(), set(), set())
    allowed, here = os.sched_getaffinity(0), {_current_cpu()}
    return Places(allowed, allowed & here, allowed - here or allowed)


def move_to(cpus: set[int]) -> None:
    if cpus and cpus != getattr(_local, "cpus", None):
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, cpus)
        _local.cpus = cpus
