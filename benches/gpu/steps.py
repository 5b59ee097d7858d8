"""The steps of the hardware run."""

import ast
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benches.gpu.processes import ROOT, Outcomes, Runner

# The most telling come first. Each has its share of the time.
STEPS = {"check": 25, "streams": 10, "targets": 30, "suite": 25, "sanitizer": 10}

_FOLDER = "tests/backends/cupy"
_SANITIZED = ("kernels", "caches", "packing", "masks", "patterns")
_LAUNCHED = (*_SANITIZED, "index_arrays", "prepared", "training")
# These take `target` too, but import what a GPU machine need not have.
LEFT_OUT = ("tests/integrations/test_deepseek.py",)

_PYTEST = (
    *("-m", "pytest", "-q", "--tb=short", "--no-summary", "--maxfail=5"),
    *("-p", "no:cacheprovider", "-p", "tests.support.at_once"),
)
_ON_GPU = "cupy-gpu"
# Under the sanitizer: every kernel, but not the tests that are about size.
_SMALL = f"{_ON_GPU} and not (past_65535 or long_float32 or in_rounds or wider)"
_TOOLS = ("memcheck", "racecheck", "synccheck")
# Libraries probe the driver with calls that fail, which is no fault of a kernel.
_SANITIZER_OPTIONS = ("--error-exitcode", "1", "--report-api-errors", "no")

_DTYPES = ("bfloat16", "float16", "float32", "float64")
# Each case of the check is in one of these parts, whose cases share kernels.
CHECKED = (
    ("attention", "rope", "indexer", "weights"),
    ("biases", "dropout", "seed", "window", "mask"),
    ("sparse", "grid", "blocks"),
    ("pages",),
)
_SHARES = {"streams": 4, "targets": 16, "suite": 32, "sanitizer": 5}


class Steps:
    """A rehearsal runs on the mock runtime, and takes a few cases that it can run."""

    def __init__(self, is_rehearsal: bool) -> None:
        self._is_rehearsal = is_rehearsal
        mock = ["-m", "tests.backends.cupy.mock_runtime"]
        self._python = [sys.executable, *(mock if is_rehearsal else [])]

    def find_gpu(self) -> list[str]:
        return [*self._python, "-m", "benches.gpu.device"]

    def check(self, runner: Runner) -> Outcomes:
        """Run ``python -m portakern check`` in parts, beside the tests of autograd."""
        command = [*self._python, "-m", "portakern", "check", "--backend", "cupy"]
        parts = [(dtype, names) for dtype in _DTYPES for names in CHECKED]
        if self._is_rehearsal:
            parts = [("float16", ("indexer, options",))]
        tensors = self._tests(_files("tensors"), "on_a_gpu", 1)
        return runner.run_all(
            {"PyTorch": tensors["1/1"]}
            | {
                f"{x}, {names[0]}": [*command, "--dtype", x, *names]
                for x, names in parts
            }
        )

    def streams(self, runner: Runner) -> Outcomes:
        selection = "captured_in_a_graph" if self._is_rehearsal else "test_"
        return runner.run_all(
            self._tests(_files("hardware"), selection, _SHARES["streams"])
        )

    def targets(self, runner: Runner) -> Outcomes:
        """Compile on all cores, and then time with the GPU to ourselves."""
        command = [*self._python, "-m", "benches.gpu.targets"]
        command += ["--rehearse"] if self._is_rehearsal else []
        count = 1 if self._is_rehearsal else _SHARES["targets"]
        yield from runner.run_all(
            {
                f"compile {i + 1}/{count}": [*command, "--compile", str(i), str(count)]
                for i in range(count)
            }
        )
        with tempfile.TemporaryDirectory() as folder:
            (rows := Path(folder, "rows.json")).write_text("{}")
            outcome = runner.run([*command, "--json", str(rows)])
            yield from json.loads(rows.read_text()).items()
        yield "all cases", outcome

    def suite(self, runner: Runner) -> Outcomes:
        selection = f"{_ON_GPU} and its_own_scale" if self._is_rehearsal else _ON_GPU
        return runner.run_all(self._tests(suite_files(), selection, _SHARES["suite"]))

    def sanitizer(self, runner: Runner) -> Outcomes:
        toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
        name = "compute-sanitizer"
        program = shutil.which(name) or shutil.which(name, path=toolkit)
        if program is None:
            return iter([(name, {"status": None, "output": "not installed"})])
        files, selection = _files(*_SANITIZED), _SMALL
        if self._is_rehearsal:
            files, selection = _files("prepared"), f"{_SMALL} and its_own_scale"
        tests = self._tests(files, selection, _SHARES["sanitizer"])
        commands = {
            f"{tool} {share}": [program, "--tool", tool, *_SANITIZER_OPTIONS, *command]
            for tool in _TOOLS[: 1 if self._is_rehearsal else None]
            for share, command in tests.items()
        }
        # Without the pool, each array is an allocation whose bounds the tool knows.
        return runner.run_all(commands, PORTAKERN_TEST_NO_POOL="1")

    def _tests(
        self, files: list[str], selection: str, count: int
    ) -> dict[str, list[str]]:
        count = 1 if self._is_rehearsal else count
        command = [*self._python, *_PYTEST, *files, "-k", selection, "--share"]
        return {f"{i + 1}/{count}": [*command, f"{i}/{count}"] for i in range(count)}


def suite_files() -> list[str]:
    """List the files with tests for a GPU. Others may import what is not installed."""
    found = filter(_takes_target, sorted(ROOT.glob("tests/**/test_*.py")))
    names = (path.relative_to(ROOT).as_posix() for path in found)
    return [*_files(*_LAUNCHED), *(name for name in names if name not in LEFT_OUT)]


def _takes_target(path: Path) -> bool:
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name.startswith("test")
        and "target" in (argument.arg for argument in node.args.args)
        for node in ast.walk(ast.parse(path.read_bytes()))
    )


def _files(*names: str) -> list[str]:
    return [f"{_FOLDER}/test_{name}.py" for name in names]
