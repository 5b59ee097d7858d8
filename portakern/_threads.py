"""How many threads the CPU kernels may use."""

import operator
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import SupportsIndex

_VARIABLES = ("PORTAKERN_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")
_PROCESS = Path("/proc/self")

_count: int | None = None
# The most threads that an array library may ask for. None if our own setting rules.
_most_followed: int | None = None
_limit: ContextVar[int | None] = ContextVar("portakern_thread_limit", default=None)


class _Library(threading.local):
    """Set during a call on the arrays of a library with a thread count of its own.

    Setting this costs less than a `ContextVar`, and small calls never ask the function.
    """

    count: Callable[[], int] | None = None


calling_library = _Library()


def get_num_threads() -> int:
    """Return the number of threads that a CPU call may use.

    Until `set_num_threads` is called, this is the first of the environment
    variables ``PORTAKERN_NUM_THREADS``, ``NUMBA_NUM_THREADS`` and
    ``OMP_NUM_THREADS`` that is set, or else the number of CPUs that the process
    may run on, within its container's CPU quota.

    Calls on PyTorch tensors follow ``torch.get_num_threads()`` instead, unless
    `set_num_threads` or ``PORTAKERN_NUM_THREADS`` has set the number.

    Examples
    --------
    >>> pk.get_num_threads() >= 1
    True
    """
    global _count, _most_followed
    if _count is None:
        defaults = _defaults()
        if _count is None:  # Another thread may have set it while files were read.
            _most_followed, _count = defaults
    count, most, limit = _count, _most_followed, _limit.get()
    if most is not None and (theirs := calling_library.count) is not None:
        count = min(theirs(), most)
    return count if limit is None else min(count, limit)


def openmp_threads() -> int:
    """Count the OpenMP team of the library whose arrays are being run, or give 0."""
    count = calling_library.count
    return 0 if count is None else count()


def set_num_threads(n: SupportsIndex) -> None:
    """Set the number of threads that CPU calls may use, for the whole process.

    It overrides the environment, a CPU quota and ``torch.set_num_threads``.
    Results do not depend on it, bit for bit.

    Parameters
    ----------
    n : int
        At least 1. The calling thread counts as one.

    Examples
    --------
    >>> before = pk.get_num_threads()
    >>> pk.set_num_threads(1)
    >>> pk.get_num_threads()
    1
    >>> pk.set_num_threads(before)
    """
    global _count, _most_followed
    if isinstance(n, bool) or not isinstance(n, SupportsIndex):
        raise TypeError(f"n must be an int, got {type(n).__name__}")
    count = operator.index(n)
    if count < 1:
        raise ValueError(f"n must be at least 1, got {count}")
    _most_followed, _count = None, count


@contextmanager
def thread_limit(n: int) -> Iterator[None]:
    """Cap the threads of calls made from this thread, as inside a worker pool."""
    token = _limit.set(n)
    try:
        yield
    finally:
        _limit.reset(token)


def usable_cpus() -> int:
    """Count the CPUs that this process may run on, and has the quota to keep busy."""
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    else:
        cpus = os.cpu_count() or 1
    # Only Linux has control groups, and a sandbox may hide them.
    with suppress(OSError, ValueError):
        for group in _control_groups():
            cpus = min(cpus, _quota(group) or cpus)
    return cpus


def _defaults() -> tuple[int | None, int]:
    """Return the first values of `_most_followed` and `_count`."""
    ours = _from_environment(_VARIABLES[0])
    if ours:
        return None, ours
    numba, openmp = map(_from_environment, _VARIABLES[1:])
    if numba:
        return numba, numba
    # OpenMP's variable is only where PyTorch's count starts, so it is no ceiling.
    cpus = usable_cpus()
    return max(openmp or 0, cpus), openmp or cpus


def _from_environment(name: str) -> int | None:
    # OpenMP allows a list, with one count for each level of nesting.
    text = os.environ.get(name, "").partition(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    # A bad value in another library's variable is that library's to report.
    if text and name == _VARIABLES[0]:
        raise ValueError(f"{name} must be a positive integer, got {text!r}")
    return None


def _control_groups() -> Iterator[Path]:
    """Yield the folders of this process's CPU groups, and of those that hold them."""
    groups = {}
    for line in os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((_PROCESS / "mountinfo").read_bytes()).split("\n"):
        mount, _, source = line.partition(" - ")
        kind, *options = re.split("[ ,]", source)
        if kind not in groups or (kind == "cgroup" and "cpu" not in options):
            continue
        # A container often mounts its own group, and not the root of them all.
        root, folder = map(_unescaped, mount.split(" ")[3:5])
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            if ".." not in below.parts:  # Else it is outside this namespace.
                yield from (folder / group for group in (below, *below.parents))


def _unescaped(path: str) -> Path:
    """Read a path of ``mountinfo``, which has spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _quota(group: Path) -> int | None:
    """Return a group's quota in CPUs, rounded up so that all of it can be used."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No quota is "max" in version 2.
            words = " ".join((group / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                return -(-quota // period)
    return None
