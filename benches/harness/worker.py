"""A process that holds one release of portakern, and takes turns when it is asked to.

Requests and replies are pickled. This module may use only portakern's public API.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import portakern as pk
from benches import duels
from benches.duels.base import Side
from benches.harness.fresh import ROOT
from benches.harness.timing import settle
from benches.harness.workload import Array, Workload

_PACKAGES = ("portakern", "portakern_numba")


class Worker:
    """Each method answers the request of its name."""

    def locate(self) -> list[Path]:
        modules = map(importlib.import_module, _PACKAGES)
        return [Path(str(module.__file__)).resolve() for module in modules]

    def load(self, name: str, work: Workload, backend: str) -> list[Array] | str:
        """Make a case ready. Return its results, or why this release refuses it."""
        try:
            if name in duels.BY_NAME:
                self._side = duels.BY_NAME[name].build(work, backend).ours
            else:
                self._side = Side.of(work.bind(work.make_inputs(), backend))
            return self._side.results()
        except (AttributeError, TypeError, ValueError, pk.BackendError) as error:
            return repr(error)

    def turn(self, seconds: float) -> float:
        return self._side.turn(seconds)


@contextmanager
def importing(release: Path) -> Iterator[dict[str, str]]:
    """Give the variables that make a new process import this release."""
    with tempfile.TemporaryDirectory() as first:
        # The release may have benchmarks too, and these must come before them.
        Path(first, "benches").symlink_to(ROOT / "benches")
        paths = os.pathsep.join(map(str, (first, release, release / "backends")))
        yield {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1"}


@contextmanager
def start(release: Path) -> Iterator[Callable[..., Any]]:
    """Give a function that sends a request's name and arguments to a new worker."""
    with (
        importing(release) as variables,
        subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process,
    ):

        def ask(*request: object) -> Any:
            assert process.stdin
            assert process.stdout
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            if not process.stdout.peek():  # type: ignore[attr-defined]
                raise SystemExit(f"the worker for {release} has failed")
            return pickle.load(process.stdout)

        for found in ask("locate"):
            if not found.is_relative_to(release.resolve()):
                raise SystemExit(f"imported {found} instead of {release}'s own")
        yield ask


def _serve() -> None:
    worker, requests, replies = Worker(), sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    while True:
        try:
            name, *arguments = pickle.load(requests)
        except EOFError:
            return
        reply = getattr(worker, name)(*arguments)
        settle()  # The other worker cannot see this one's threads spin.
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
