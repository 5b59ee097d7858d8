"""Rehearse ``python -m benches.gpu``, since time on a GPU is too scarce for typos."""

import json
import os
import subprocess
import time
from unittest import mock

import pytest

from benches.gpu import __main__ as script
from benches.gpu import steps, targets
from benches.gpu.processes import Runner
from portakern._selfcheck.cases import CASES
from tests.backends.cupy import toolkit
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.targets import has_gpu
from tests.support import at_once


class Rehearsal:
    torch_name = "cpu"

    def __init__(self, machine):
        self.put = machine.put

    def timer(self, call):
        return lambda: 1.0

    def host_seconds(self, call):
        return 1.0


@pytest.mark.parametrize("case", targets.CASES, ids=lambda case: case.name)
def test_each_race_in_miniature(case):
    """It raises unless portakern agrees with the float64 formula."""
    with emulate() as machine:
        row = targets.race(targets.in_miniature(case), Rehearsal(machine))
    # PyTorch has these two only on a GPU.
    assert set(row["notes"]) <= {"cuDNN", "memory-efficient"}
    assert row["speedup"] == (None if case.rival == "memory-efficient" else 1)
    assert "portakern 1 s" in script.summary(json.loads(json.dumps(row)))


def test_every_step_is_rehearsed_on_the_real_cupy(tmp_path, monkeypatch, capsys):
    """A script stands in for the sanitizer, and the user's own path is kept."""
    toolkit.installed("cupy-cuda13x", "cupy")
    tool = tmp_path / "bin" / "compute-sanitizer"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\necho "$2 $PYTHONPATH"; shift 6; exec "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script.main(
        ["--rehearse", "--seconds", "3000", "--json", str(path := tmp_path / "x.json")]
    )
    results = json.loads(path.read_text())
    assert [*results] == ["machine", *steps.STEPS]
    assert "Mock H100 (sm_90)" in results["machine"]
    assert "cupy-cuda13x" in results["machine"]
    assert "cupy: 2 ok" in results["check"]["float16, indexer, options"]["output"]
    assert results["targets"]["RoPE"]["speedup"] > 0
    said = results["sanitizer"]["memcheck 1/1"]["output"].splitlines()
    assert said[0].startswith(f"memcheck {steps.ROOT}")
    assert said[0].endswith(f"{os.pathsep}{tmp_path}")
    assert capsys.readouterr().out.count("ok: 1 passed") == 4


SLOW_TESTS = """
import time
def test_fails(): assert "this" == "that"
def test_hangs(): open(MARK, "w").close(); time.sleep(600)
"""


def test_a_time_out_keeps_each_traceback(tmp_path):
    mark = tmp_path / "hanging"
    (path := tmp_path / "test_slow.py").write_text(f"MARK = {str(mark)!r}{SLOW_TESTS}")
    (command,) = steps.Steps(False)._tests([str(path)], "test_", 1).values()
    communicate = subprocess.Popen.communicate

    def until_it_hangs(process, timeout=None):
        while timeout and not mark.exists() and process.poll() is None:
            time.sleep(0.05)
        return communicate(process, timeout=timeout and 0.1)

    with mock.patch.object(subprocess.Popen, "communicate", until_it_hangs):
        outcome = Runner(time.monotonic() + 600).run(command)
    assert script.summary(outcome) == "FAILED: out of time"
    assert "assert 'this' == 'that'" in outcome["output"]
    assert "in test_hangs" in outcome["output"]
    assert script.summary(Runner(0).run(command)) == "NOT RUN: not reached"


def test_each_result_is_written_as_it_comes(tmp_path):
    def step(self, runner):
        yield "first", {"status": 1, "output": "wrong"}
        assert json.loads(path.read_text())["suite"]["first"]["output"] == "wrong"

    path = tmp_path / "gpu.json"
    with (
        mock.patch.multiple(steps.Steps, suite=step, find_gpu=lambda _: ["true"]),
        pytest.raises(SystemExit, match="failed or did not run"),
    ):
        script.main(["--step", "suite", "--json", str(path)])


def test_the_shares_hold_each_test_once():
    found = []
    for share in range(32):
        items, config = [*range(100)], mock.Mock(getoption=lambda _, i=share: f"{i}/32")
        at_once.pytest_collection_modifyitems(config, items)
        found += items
    assert found == [*range(100)]


def test_the_parts_of_the_check_hold_every_case():
    names = [name for part in steps.CHECKED for name in part]
    assert {x for x in CASES if not any(name in x for name in names)} == set()


def test_rows_outlive_a_failed_case_and_a_killed_process(tmp_path):
    path = tmp_path / "rows.json"
    outcomes = [ValueError("wrong"), {"speedup": 2}, SystemExit]
    with (
        mock.patch.object(targets, "race", side_effect=outcomes),
        pytest.raises(SystemExit),
    ):
        targets.race_all(targets.CASES[:3], None, path)
    rows = json.loads(path.read_text()).values()
    assert [row["status"] for row in rows] == [1, 0, None]


def collect_for_a_gpu(python, *arguments):
    """Return the files of the tests that pytest would run on one, and what loaded."""
    printed = python(f"""
        import os, sys, pytest
        from tests.backends.cupy import targets

        targets.NAMES[:] = targets.EMULATED, targets.REAL
        os.chdir({str(steps.ROOT)!r})
        options = ["--collect-only", "-q", "-p", "no:cacheprovider", "-k", targets.REAL]
        assert pytest.main([*options, *{arguments}]) == 0
        print(*sys.modules)
    """).splitlines()
    files = {line.partition("::")[0] for line in printed if "::" in line}
    return files, set(printed[-1].split())


def test_the_suite_is_every_file_with_tests_for_a_gpu(python):
    files, _ = collect_for_a_gpu(python)
    assert sorted(files) == sorted([*steps.suite_files(), *steps.LEFT_OUT])


def test_the_suite_imports_no_framework(python):
    _, modules = collect_for_a_gpu(python, *steps.suite_files())
    assert "portakern" in modules
    assert not modules & {"torch", "jax", "dask", "transformers", "onnxruntime"}


def test_a_selection_of_no_tests_is_a_failure(tmp_path):
    (path := tmp_path / "test_other.py").write_text("def test_it(): ...")
    (command,) = steps.Steps(False)._tests([str(path)], "cupy-gpu", 1).values()
    assert "FAILED" in script.summary(Runner(time.monotonic() + 600).run(command))


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    with pytest.raises(SystemExit, match="nothing was run"):
        script.main(["--json", str(tmp_path / "gpu.json")])
    assert not list(tmp_path.iterdir())
