import zlib

import dask
import pytest

import portakern as pk
from tests.libraries.dask.chunking import dask_target
from tests.support.spies import intercept


@pytest.fixture(autouse=True)
def _one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def chunked(request):
    """A target that cuts every array differently, and differently in every test."""
    return dask_target(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=["dask options", "numpy options"])
def either(request):
    """Like `chunked`, and again with the small arguments left in NumPy."""
    seed = zlib.crc32(request.node.name.encode())
    return dask_target(seed, lazy_options=request.param == "dask options")


@pytest.fixture
def kernel_calls():
    """Record each call that the Numba back end completes, with its thread count."""
    calls = []

    def record(run, call):
        results = run(call)
        calls.append((call, pk.get_num_threads()))
        return results

    with intercept("numba", record):
        yield calls
