"""Run a kernel's tasks on the calling thread and a pool of helpers.

Numba's ``parallel=True`` is not used: its OpenMP layer does not survive ``fork``,
and its workqueue layer aborts when two Python threads call at once.
"""

import ctypes
import os
import sys
import threading
from array import array
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from time import perf_counter, sleep
from typing import Any

import numpy as np

from portakern._contract import get_num_threads, openmp_threads
from portakern_numba.jobs import (
    BLOCK_WORDS,
    BOARD_WORDS,
    CACHE_LINE,
    CANCELLED,
    IDLE,
    LEADING,
    SEATS,
)
from portakern_numba.runtime.loading import Kernel, load_sharing
from portakern_numba.runtime.openmp import Parallel, find_parallel
from portakern_numba.runtime.placement import find_places, move_to
from portakern_numba.runtime.pool import Pool

# Work is counted in float32 operations, of which a core does some 50 per ns.
_WORK_TO_SHARE = 1e6  # for each thread, with helpers that are awake
_WORK_TO_WAKE = 4e6  # for each thread, with helpers that sleep
_WORK_UNINTERRUPTED = 5e9  # With more, the caller stays in Python to hear Ctrl-C.
_BURST_GAP, _WAKE_GAP, _RECALL_GAP = 1e-4, 1e-3, 0.025  # seconds

_SCRATCH_KEPT = 8 << 20
_MOST_THREADS = 1024

_Block = ctypes.c_int64 * BLOCK_WORDS


class _Team:
    """The helper threads. A forked child starts afresh: its parent's are gone."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pool = Pool()
        self.board = (ctypes.c_int64 * BOARD_WORDS)()
        self.last_finish = self.last_wake = 0.0


class _Local(threading.local):
    def __init__(self) -> None:
        self.scratch: dict[int, tuple[int, int, Any]] = {}  # by seat


_team = _Team()
_local = _Local()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.reset)


def launch(
    kernel: Kernel,
    job: tuple[Any, ...],
    scratch: tuple[int, ...],
    tasks: int,
    work: float,
) -> None:
    """Run all of a job's tasks. `work` estimates their total cost, from above."""
    if work < 2 * _WORK_TO_SHARE:
        kernel.run_alone(job, scratch, tasks)
        return
    helpers = min(get_num_threads(), tasks, int(work / _WORK_TO_SHARE)) - 1
    board, is_short = _team.board, work < 2 * _WORK_TO_WAKE
    if is_short and helpers <= board[IDLE]:
        kernel.run_shared(job, scratch, tasks, ctypes.addressof(board), helpers)
    else:
        block, is_long = _Block(), work > (helpers + 1) * _WORK_UNINTERRUPTED
        size = kernel.unpack(job, scratch, tasks, ctypes.addressof(block))
        # Borrowing goes through ctypes, which would slow a short launch by a third.
        lent = 0 if is_short or is_long else openmp_threads()
        if 0 < helpers < lent and (parallel := find_parallel()):
            _borrow(parallel, lent, block, size, helpers + 1)
            return
        if helpers > board[IDLE]:
            _wake(_worth_waking(helpers, work), size)
        if is_long and not sys.is_finalizing():
            _lead_interruptibly(block, size, helpers)
        else:
            _lead(block, size, helpers)
    _team.last_finish = perf_counter()


def _worth_waking(helpers: int, work: float) -> int:
    now = perf_counter()
    # Small calls in quick succession wake helpers for the calls to come.
    if now - _team.last_finish < _BURST_GAP and now - _team.last_wake > _WAKE_GAP:
        return helpers
    return min(helpers, int(work / _WORK_TO_WAKE) - 1)


def _lead(block: Any, size: int, helpers: int) -> None:
    address, _, _owner = _scratch(size)
    load_sharing().lead(block, address, _team.board, helpers)


def _borrow(parallel: Parallel, lent: int, block: Any, size: int, count: int) -> None:
    """Start the whole team, since OpenMP ends the threads that a smaller one omits."""
    held = [_scratch(size, seat) for seat in range(count)]
    seats = array("Q", [count, ctypes.addressof(block), *[x[0] for x in held[::-1]]])
    parallel(load_sharing().take_seat, seats.buffer_info()[0], lent, 0)


def _scratch(size: int, seat: int = 0) -> tuple[int, int, Any]:
    """Return the address, size and owner of scratch memory that this thread keeps."""
    kept = _local.scratch
    scratch = kept.get(seat, (0, -1, None))
    if scratch[1] < size:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        address = memory.ctypes.data + -memory.ctypes.data % CACHE_LINE
        scratch = address, size, memory
        if size <= _SCRATCH_KEPT:
            kept[seat] = scratch
    return scratch


def _wake(helpers: int, size: int) -> None:
    missing = min(helpers, _MOST_THREADS) - _team.board[IDLE]
    # A thread that starts during Python's last clean-up never runs.
    if missing <= 0 or sys.is_finalizing():
        return
    _team.last_wake, cpus = perf_counter(), find_places().elsewhere
    # Threads cannot start while Python exits; the caller then does the work.
    with suppress(RuntimeError):
        for _ in range(missing):
            _team.pool.submit(partial(_help, cpus, size))


def _help(cpus: set[int], size: int) -> None:
    move_to(cpus)
    while size:
        address, held, _owner = _scratch(size)
        size = load_sharing().watch(_team.board, address, held)


def _lead_interruptibly(block: Any, size: int, helpers: int) -> None:
    """Have a helper lead on this CPU, while this thread waits in Python."""

    def lead(*route: set[int]) -> None:
        for cpus in route:
            move_to(cpus)
        _lead(block, size, helpers)

    places = find_places()
    try:
        try:
            future = _team.pool.submit(partial(lead, places.here, places.anywhere))
        except RuntimeError:  # Python is exiting.
            lead()
        else:
            # Helpers may have stopped watching, or joined another launch, by now.
            while wait([future], _RECALL_GAP).not_done:
                _wake(block[SEATS], size)
            future.result()
    except BaseException:
        _cancel(block)
        raise


def _cancel(block: Any) -> None:
    """Stop a launch, and wait even through more Ctrl-C: it holds raw addresses."""
    while True:
        with suppress(BaseException):  # Any signal's handler may raise.
            block[CANCELLED] = 1
            sleep(0.001)
            if not block[LEADING]:
                return
