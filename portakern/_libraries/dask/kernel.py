"""Run a back end on the NumPy chunks that a task is given."""

from portakern._contract import Call, Results
from portakern._libraries import NUMPY
from portakern._libraries.batching import run_batched
from portakern._records import lead_array


def run_kernel(call: Call, backend: str | None) -> Results:
    return run_batched(NUMPY, call, lead_array(call).shape[:-3], backend)
