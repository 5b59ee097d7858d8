"""Run a measurement in a new process, which has loaded and allocated nothing."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benches.harness.workload import Workload

ROOT = Path(__file__).parents[2]


def python(*arguments: str, **environment: str) -> Any:
    """Run Python with these arguments, and read the JSON that it prints."""
    output = subprocess.check_output(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment
    )
    return json.loads(output)


def measure(
    module: str, work: Workload, backend: str, *more: str, **environment: str
) -> Any:
    """Run a module as a script. It gets the workload from `assignment`."""
    return python("-m", module, json.dumps(asdict(work)), backend, *more, **environment)


def assignment() -> tuple[Workload, str]:
    return Workload(**json.loads(sys.argv[1])), sys.argv[2]
