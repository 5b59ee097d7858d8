"""The steps of the hardware run.

Each runs in other processes: a faulty kernel can hang one, or ruin its CUDA context.
"""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]

_KERNEL_TESTS = "tests/backends/cupy/test_kernels.py"
_CACHE_TESTS = (
    "tests/backends/cupy/test_caches.py",
    "tests/backends/cupy/test_packing.py",
)
_PATTERN_TESTS = (
    "tests/backends/cupy/test_masks.py",
    "tests/backends/cupy/test_patterns.py",
)
_LAUNCH_TESTS = (
    *_CACHE_TESTS,
    *_PATTERN_TESTS,
    "tests/backends/cupy/test_index_arrays.py",
    "tests/backends/cupy/test_prepared.py",
    "tests/backends/cupy/test_training.py",
)
_STREAM_TESTS = "tests/backends/cupy/test_hardware.py"
# These take `target` too, but import what a GPU machine need not have.
LEFT_OUT = ("tests/integrations/test_deepseek.py",)
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_ON_GPU = "cupy-gpu"
# Under the sanitizer: every kernel, but not the tests that are about size.
_SMALL = f"{_ON_GPU} and not (past_65535 or long_float32 or in_rounds or wider)"
_TOOLS = ("memcheck", "racecheck", "synccheck")
# Libraries probe the driver with calls that fail, which is no fault of a kernel.
_SANITIZER_OPTIONS = ("--error-exitcode", "1", "--report-api-errors", "no")


def suite_files() -> list[str]:
    """List the files with tests for a GPU. Others may import what is not installed."""
    found = filter(_takes_target, sorted(ROOT.glob("tests/**/test_*.py")))
    names = (path.relative_to(ROOT).as_posix() for path in found)
    shared = [name for name in names if name not in LEFT_OUT]
    if not shared:
        raise SystemExit(f"no test under {ROOT / 'tests'} takes the `target` fixture")
    return [_existing(_KERNEL_TESTS), *map(_existing, _LAUNCH_TESTS), *shared]


def _takes_target(path: Path) -> bool:
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name.startswith("test")
        and "target" in (argument.arg for argument in node.args.args)
        for node in ast.walk(ast.parse(path.read_bytes()))
    )


def _existing(name: str) -> str:
    if not (ROOT / name).is_file():
        raise SystemExit(f"{name} is missing; if it has moved, update {__name__}")
    return name


def suite(seconds: float) -> dict[str, Any]:
    """Run the files side by side, since most of their time is compilation."""
    check = [sys.executable, "-m", "portakern", "check", "--backend", "cupy"]
    tests = {x: [*_PYTEST, x, "-k", _ON_GPU] for x in suite_files()}
    return _run_all({"portakern check": check} | tests, seconds)


def streams(seconds: float) -> dict[str, Any]:
    path = _existing(_STREAM_TESTS)
    return _run_all({path: [*_PYTEST, path]}, seconds)


def targets(seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        rows.write_text("{}")
        command = [sys.executable, "-m", "benches.gpu.targets", str(rows)]
        outcome = _run_all({"all cases": command}, seconds)
        return dict(json.loads(rows.read_text())) | outcome


def sanitizer(seconds: float) -> dict[str, Any]:
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    name = "compute-sanitizer"
    program = shutil.which(name) or shutil.which(name, path=toolkit)
    if program is None:
        return {name: {"status": None, "seconds": 0, "output": "not installed"}}
    files = map(_existing, (_KERNEL_TESTS, *_CACHE_TESTS, *_PATTERN_TESTS))
    tests = (*_PYTEST, *files, "-k", _SMALL)
    commands = {x: [program, "--tool", x, *_SANITIZER_OPTIONS, *tests] for x in _TOOLS}
    # Without the pool, each array is an allocation whose bounds the tool knows.
    return _run_all(commands, seconds, PORTAKERN_TEST_NO_POOL="1")


def _run_all(
    commands: dict[str, list[str]], seconds: float, **variables: str
) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = pool.map(lambda x: _run(x, deadline, variables), commands.values())
        return dict(zip(commands, outcomes, strict=True))


def _run(
    command: list[str], deadline: float, variables: dict[str, str]
) -> dict[str, Any]:
    start = time.monotonic()
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "2"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # The sanitizer's child must end with it.
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(deadline - start, 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\nout of time"
    seconds = round(time.monotonic() - start, 1)
    return {"status": process.returncode, "seconds": seconds, "output": output[-6000:]}
