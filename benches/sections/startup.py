"""What a new process waits for: the import, and each operation's first call."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace

from benches.harness import fresh
from benches.harness.section import Row, Settings
from benches.harness.workload import Workload

FIRST_TARGET = 5.0
LATER_TARGET = 1.0
_HEAVY = ("numba", "llvmlite", "torch", "jax", "cupy", "dask", "nki")
_IMPORT = f"""
import json, sys, time
start = time.perf_counter()
import portakern
seconds = time.perf_counter() - start
print(json.dumps([seconds, [name for name in {_HEAVY} if name in sys.modules]]))
"""

_PREFILL = Workload("attention", 1, 4, 2, 128, 128, 64, causal=True)
_PLAIN = replace(_PREFILL, causal=False)
CASES = {
    "rope": replace(_PLAIN, operation="rope"),
    "qk_norm_rope": replace(_PLAIN, operation="qk_norm_rope"),
    "attention": _PREFILL,
    "attention, decode": replace(_PREFILL, q_len=1),
    "attention_backward": replace(_PREFILL, operation="attention_backward"),
    "lightning_indexer": replace(_PREFILL, operation="lightning_indexer", top_k=16),
    "sparse_attention": replace(_PLAIN, operation="sparse_attention", top_k=16),
}


def run(settings: Settings) -> Iterator[Row]:
    if settings.selects("import portakern"):
        tries = [fresh.python("-c", _IMPORT) for _ in range(3)]
        seconds = statistics.median(seconds for seconds, _ in tries)
        yield {"name": "import portakern", "later": seconds, "loaded": tries[0][1]}
    for name in filter(settings.selects, CASES):
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (
                in_new_process(CASES[name], settings.backend, cache) for _ in range(4)
            )
        yield {
            "name": name,
            "first": first["call"],
            "later": statistics.median(each["call"] for each in later),
            "new_shape": first["new_shape"],
        }


def in_new_process(
    work: Workload, backend: str, cache: str, **variables: str
) -> dict[str, float]:
    variables["PORTAKERN_CACHE_DIR"] = cache
    return dict(fresh.measure(__name__, work, backend, **variables))


def _time_call(work: Workload, backend: str) -> tuple[float, float]:
    """Return the seconds that pass, and those that the process spends on a CPU."""
    # Backward's forward pass must not load the compiler before the clock starts.
    call = work.bind(work.make_inputs(), backend, forward_backend="portable")
    start, spent = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - start, time.process_time() - spent


def _measure(work: Workload, backend: str) -> dict[str, float]:
    other = replace(work, batch=2, dim=80, layout="bshd")
    seconds, cpu = _time_call(work, backend)
    return {"call": seconds, "cpu": cpu, "new_shape": _time_call(other, backend)[0]}


if __name__ == "__main__":
    print(json.dumps(_measure(*fresh.assignment())))
