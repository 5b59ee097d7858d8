"""Import and compile where neither Ctrl-C nor ``fork`` can leave the work half done.

An exception at an arbitrary point leaves half a package in ``sys.modules``, or a
compiler's lock held, for good. Signal handlers run only on the main thread, so the work
gets a thread of its own, and only the waiting for it can be interrupted. A forked child
would inherit the same wreckage, so a fork waits for the work in hand.
"""

import _thread
import atexit
import importlib
import logging  # noqa: F401 - for the order of the fork hooks below
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Generic, TypeVar

Result = TypeVar("Result")

_POLL = 0.05  # seconds. Not every signal, nor any on Windows, ends a wait for a lock.
# They run the user's code under locks that Numba takes too.
_LOCKERS = ("importlib", "logging", "numba")

_lock = threading.RLock()  # held by the one job that is running
_local = threading.local()
_exiting = False
_imported: dict[str, ModuleType] = {}


class _Job(Generic[Result]):
    result: Result
    error: BaseException | None = None
    abandoned = False

    def __init__(self, work: Callable[[], Result]) -> None:
        self.work, self.unfinished = work, threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        with _lock:
            try:
                _local.job = self
                stop_if_unwanted()
                self.result = with_room(self.work)
            except BaseException as error:
                self.error = error
            finally:
                _local.job = None
                self.unfinished.release()


def sheltered(work: Callable[[], Result]) -> Result:
    """Return ``work()``, which goes on to its end even if the caller is interrupted.

    Jobs run one at a time. `work` should store its own result, for the next caller.
    """
    if getattr(_local, "job", None):
        return work()
    job = _Job(work)
    try:
        if _may_hold_a_lock() or not _start_thread(job.run):
            with _ctrl_c_put_off():
                job.run()
        while not job.unfinished.acquire(timeout=_POLL):
            pass
    finally:
        job.abandoned = True
    if job.error is not None:
        raise job.error
    return job.result


def with_room(work: Callable[[], Result]) -> Result:
    """Return ``work()``, with memory for deep calls set aside.

    CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever a call
    crosses an edge. That takes a sixth of Numba's time. A huge frame gets a chunk of
    twice its size, and leaves the rest to the calls below it.
    """
    return work()


with_room.__code__ = with_room.__code__.replace(co_stacksize=2**16)


def import_whole(name: str) -> ModuleType:
    """Import a module in the course of a call."""
    if name not in _imported:
        _imported[name] = sheltered(lambda: importlib.import_module(name))
    return _imported[name]


def stop_if_unwanted() -> None:
    """End a job that only delays Python's exit. Long ones ask where that is safe."""
    job = getattr(_local, "job", None)
    if _exiting and job and job.abandoned:
        raise SystemExit


def _may_hold_a_lock() -> bool:
    """Say whether the work, on another thread, might wait for this one for good."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return any(name.partition(".")[0] in _LOCKERS for name in modules)


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    handler, heard = signal.getsignal(signal.SIGINT), []
    if handler is None or threading.get_ident() != threading.main_thread().ident:
        yield
        return
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            signal.raise_signal(signal.SIGINT)


def _start_thread(function: Callable[[], None]) -> bool:
    # A thread that starts during Python's last clean-up never runs.
    if not sys.is_finalizing():
        with suppress(RuntimeError):  # There are too many, or Python is exiting.
            # Unlike `Thread.start`, this is one step, which a signal cannot split.
            _thread.start_new_thread(function, ())
            return True
    return False


@atexit.register
def _wait_at_exit() -> None:
    """A thread that is still in LLVM would crash when its globals are destroyed."""
    global _exiting
    _exiting = True
    with _lock:
        pass


def _wait_to_fork() -> None:
    """Wait even through Ctrl-C: Python forks whatever a hook raises."""
    while True:
        with suppress(BaseException):  # Any signal's handler may raise.
            _lock.acquire()
            return


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # Hooks run last to first, and this one must wait before logging's takes its lock,
    # which Numba needs in order to finish.
    os.register_at_fork(
        before=_wait_to_fork,
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )
