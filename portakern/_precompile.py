"""``python -m portakern compile``: fill the CPU kernels' cache, on all cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any

from portakern._contract import get_num_threads
from portakern._contract.dtypes import EIGHT_BITS, FLOATS
from portakern._dispatch import load

OPERATIONS = (
    *("rope", "qk_norm_rope", "attention", "attention_backward", "merge_attention"),
    *("lightning_indexer", "sparse_attention", "sparse_attention_backward"),
)
DTYPES = (*FLOATS, *EIGHT_BITS)


def fill_cache(operations: Collection[str], dtypes: Collection[str]) -> Iterator[str]:
    """Yield a line of progress for each kernel that was missing, or decline."""
    backend: Any = load("numba")
    backend.describe()
    keys = backend.list_kernels(operations, dtypes)
    missing = [key for key in keys if not backend.is_stored(key)]
    if not missing:
        return
    # Compiling holds the GIL, or LLVM's lock.
    workers = min(get_num_threads(), len(missing))
    context = multiprocessing.get_context("spawn")
    theirs, lifeline = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _live_while_open, (theirs,))
    with theirs, pool, lifeline:
        builds = {pool.submit(backend.store, key): key for key in missing}
        for count, build in enumerate(as_completed(builds), 1):
            build.result()
            yield f"compiled {count} of {len(missing)}: {' '.join(builds[build])}"


def _live_while_open(lifeline: Connection) -> None:
    """End this worker at once when its parent is done, interrupted or killed."""

    def watch() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
