"""Measure the limits that benchmarks hold the kernels against. Internal."""

import time

import numpy as np

from portakern._contract import get_num_threads
from portakern._contract.dtypes import Array
from portakern_numba.jobs import PROBE_CHAINS, ProbeJob, ProbeScratch
from portakern_numba.launch.planning import ceil_div
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch
from portakern_numba.target import TARGET

_FMAS_PER_TASK = PROBE_CHAINS << 16
_BYTES_PER_TASK = 1 << 20


def fma_peak(dtype: str) -> float:
    """Return the best FLOP/s of a few runs of pure FMAs on all threads."""
    kernel, lanes = load_kernel("probes.multiply", dtype), TARGET.lanes(dtype)
    job, tasks = (
        ProbeJob(np.ones(lanes, dtype), _FMAS_PER_TASK),
        128 * get_num_threads(),
    )
    flops = 2 * lanes * _FMAS_PER_TASK * tasks
    times = []
    for _ in range(5):
        start = time.perf_counter()
        launch(kernel, job, ProbeScratch(lanes), tasks, flops)
        times.append(time.perf_counter() - start)
    return flops / min(times)


def read(array: Array) -> None:
    """Stream a contiguous array from memory, on all threads."""
    data = array.reshape(-1).view(np.uint8)
    job, tasks = ProbeJob(data, _BYTES_PER_TASK), ceil_div(data.size, _BYTES_PER_TASK)
    scratch = ProbeScratch(TARGET.lanes("float32"))
    launch(load_kernel("probes.read", "float32"), job, scratch, tasks, 4 * data.size)
