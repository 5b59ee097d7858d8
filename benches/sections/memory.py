"""Peak resident memory beyond a call's inputs and results. It needs Linux."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace

from benches.harness import fresh, resident
from benches.harness.section import Row, Settings
from benches.harness.workload import Workload
from benches.sections.scaling import lengthen

_LIMIT = 64e6
_CAUSAL = Workload("attention", 1, 4, 1, 2048, 2048, 64, causal=True)
_BACKWARD = replace(_CAUSAL, operation="attention_backward")
_SPARSE = Workload("sparse_attention", 1, 16, 1, 256, 8192, 128, top_k=2048)
_SMALL_INDEXER = Workload("lightning_indexer", 1, 32, 1, 32, 8192, 128, top_k=512)
LARGE_INDEXER = Workload(
    "lightning_indexer", 2, 64, 1, 1024, 8192, 128, "float16", top_k=2048
)

CASES: dict[str, tuple[Workload, float | None]] = {
    "attention": (_CAUSAL, None),
    "attention, 10 times as long": (lengthen(_CAUSAL, 10), None),
    "attention, 32k tokens": (lengthen(_CAUSAL, 16), _LIMIT),
    "backward": (_BACKWARD, None),
    "backward, 10 times as long": (lengthen(_BACKWARD, 10), None),
    "indexer": (_SMALL_INDEXER, None),
    "indexer, 10 times as long": (lengthen(_SMALL_INDEXER, 10), None),
    "indexer, float16, top 2048": (LARGE_INDEXER, _LIMIT),
    "sparse": (_SPARSE, None),
    "sparse, 10 times as long": (lengthen(_SPARSE, 10), None),
}


def run(settings: Settings) -> Iterator[Row]:
    if sys.platform != "linux":
        print("Memory is measured on Linux only.", file=sys.stderr)
        return
    for name in filter(settings.selects, CASES):
        work, limit = CASES[name]
        # Fill the disk cache, lest the new process count a compiler's memory.
        work.bind(work.make_inputs(), settings.backend)()
        sizes = fresh.measure(__name__, work, settings.backend, **resident.ENVIRONMENT)
        yield {"name": name, "shape": str(work), "target": limit} | sizes
    # Not at the top, where it would load PyTorch into the other cases' processes.
    from benches.sections import training_memory

    yield from training_memory.run(settings)


def _measure(work: Workload, backend: str) -> dict[str, int]:
    # Load the back end first: its libraries are not the call's memory.
    small = replace(work, q_len=64, kv_len=256, top_k=min(work.top_k, 64))
    small.bind(small.make_inputs(), backend)()
    inputs = work.make_inputs()
    return resident.measure(work.bind(inputs, backend), inputs.values())


if __name__ == "__main__":
    print(json.dumps(_measure(*fresh.assignment())))
