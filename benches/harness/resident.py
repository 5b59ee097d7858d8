"""Peak resident memory beyond a call's inputs and results. It needs Linux."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# With this threshold the C library hands freed blocks straight back, so a call
# cannot hide its own in memory that was already resident.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def measure(call: Callable[[], Any], inputs: Iterable[Any]) -> dict[str, int]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    results = call()
    growth = _status("VmHWM") - before
    parts = results if isinstance(results, tuple | list) else [results]
    kept = sum(x.nbytes for x in parts)
    return {
        "inputs": sum(x.nbytes for x in inputs),
        "results": kept,
        "extra": max(growth - kept, 0),
    }


def _status(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])
