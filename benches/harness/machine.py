"""The machine: what it is, how many threads run on it, and its limits."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import portakern as pk
from benches.harness.timing import settle
from portakern._dispatch import load
from portakern_numba.launch import probes

_PACKAGES = ("numpy", "numba", "torch", "onnxruntime", "openvino")
_FIRST_TRIES = 10

_peaks: dict[tuple[str, int], list[float]] = {}


def describe(backend: str) -> dict[str, Any]:
    versions = {"Python": platform.python_version(), "portakern": pk.__version__}
    return {
        "cpu": _cpu_name(),
        "threads": pk.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "backend": f"{backend}: {load(backend).describe()}",
        "versions": versions | {name: metadata.version(name) for name in _PACKAGES},
    }


@contextmanager
def thread_count(count: int) -> Iterator[None]:
    """Give portakern and every peer the same number of threads."""
    ours, theirs = pk.get_num_threads(), torch.get_num_threads()
    pk.set_num_threads(count)
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        pk.set_num_threads(ours)
        torch.set_num_threads(theirs)


def fma_peak(dtype: str, threads: int) -> float:
    """Return the most FLOP/s that a loop of nothing but FMAs has reached so far.

    It is tried again for each case: a peak caught in a slow moment would flatter.
    """
    settle()
    with thread_count(threads):
        tries = _peaks.setdefault((dtype, threads), [])
        tries += (probes.fma_peak(dtype) for _ in range(1 if tries else _FIRST_TRIES))
    return max(tries)


def streaming_read(size: int) -> Callable[[], object]:
    """Return a call that reads this many bytes on all threads."""
    return partial(probes.read, np.ones(size // 4, np.float32))


def streaming_copy(size: int) -> Callable[[], object]:
    """Return a call that copies this many bytes on all threads."""
    source = torch.ones(size // 4)
    return partial(torch.empty_like(source).copy_, source)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
