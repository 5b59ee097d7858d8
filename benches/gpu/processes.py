"""Run commands side by side, until a deadline, and lose none of what they said.

A faulty kernel can hang a process, or ruin its CUDA context.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

ROOT = Path(__file__).parents[2]

Outcome: TypeAlias = dict[str, Any]  # Its "status" is None if it did not run.
Outcomes: TypeAlias = Iterator[tuple[str, Outcome]]

_SECONDS_FOR_LAST_WORDS = 2


class Runner(NamedTuple):
    deadline: float  # by time.monotonic

    def run_all(
        self, commands: Mapping[str, Sequence[str]], **variables: str
    ) -> Outcomes:
        """Start them in order, one for each core: most of their time is NVRTC's."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            names = {
                pool.submit(self.run, x, **variables): n for n, x in commands.items()
            }
            for done in as_completed(names):
                yield names[done], done.result()

    def run(self, command: Sequence[str], **variables: str) -> Outcome:
        if (start := time.monotonic()) >= self.deadline:
            return {"status": None, "seconds": 0, "output": "not reached"}
        paths = str(ROOT), str(ROOT / "backends"), os.environ.get("PYTHONPATH")
        variables |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "OMP_NUM_THREADS": "2",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # The sanitizer's child must end with it.
        ) as process:
            try:
                output, _ = process.communicate(timeout=self.deadline - start)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGABRT)  # Python then says where it was.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_FOR_LAST_WORDS)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                output = process.communicate()[0] + "\nout of time"
        seconds = round(time.monotonic() - start, 1)
        return {"status": process.returncode, "seconds": seconds, "output": output}
