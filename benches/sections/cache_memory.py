"""Peak memory of decoding steps that reach all of a 1 GB pool. It needs Linux."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import portakern as pk
from benches.harness import fresh, pages, resident
from benches.harness.section import Row, Settings
from benches.harness.workload import Array, Workload

_LIMIT = 64e6
_DENSE = Workload("attention", 32, 32, 8, 1, 8192, 128, "bfloat16")
_WORKS = {
    "attention": _DENSE,
    "sparse": replace(_DENSE, operation="sparse_attention", top_k=2048),
    "indexer": Workload(
        "lightning_indexer", 64, 64, 1, 1, 65536, 128, "bfloat16", top_k=2048
    ),
}

# A row's name -> its workload, and the dtype of its pool.
CASES = {
    f"{name}, {stored} pages": (replace(work, batch=work.batch * factor), stored)
    for name, work in _WORKS.items()
    for stored, factor in (("bfloat16", 1), ("int8", 2))
}


def run(settings: Settings) -> Iterator[Row]:
    for name in filter(settings.selects, CASES):
        work, stored = CASES[name]
        # Fill the disk cache, lest the new process count a compiler's memory.
        _warm_up(work, settings.backend, stored)
        sizes = fresh.measure(
            __name__, work, settings.backend, stored, **resident.ENVIRONMENT
        )
        yield {"name": name, "shape": str(work), "target": _LIMIT} | sizes


def _step(
    work: Workload, backend: str, stored: str
) -> tuple[Callable[[], object], list[Array]]:
    """Return the call and its inputs. Drawing one page for all saves a long wait."""
    inputs = replace(work, kv_len=pages.PAGE_SIZE, top_k=0).make_inputs()
    table = inputs["block_table"] = pages.shuffled_table(work.batch, work.kv_len)
    for name in inputs.keys() & {"k", "v"}:
        page = inputs[name][:1]
        if stored != work.dtype:
            page, scale = pk.quantize(page, stored)
            inputs[f"{name}_scale"] = scale.repeat(table.size, 0)
        inputs[name] = page.repeat(table.size, 0)
    if "indices" in inputs:
        shape = work.batch, work.kv_heads, work.q_len, work.top_k
        rng = np.random.default_rng(0)
        inputs["indices"] = rng.integers(work.kv_len, size=shape, dtype=np.int32)
    return work.bind(inputs, backend), [*inputs.values()]


def _warm_up(work: Workload, backend: str, stored: str) -> None:
    small = replace(work, batch=2, kv_len=256, top_k=min(work.top_k, 64))
    _step(small, backend, stored)[0]()


def _measure(work: Workload, backend: str, stored: str) -> dict[str, int]:
    _warm_up(work, backend, stored)  # Its libraries are not the call's memory.
    return resident.measure(*_step(work, backend, stored))


if __name__ == "__main__":
    print(json.dumps(_measure(*fresh.assignment(), sys.argv[3])))
