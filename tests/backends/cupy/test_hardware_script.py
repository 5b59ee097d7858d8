"""Rehearse ``python -m benches.gpu``, since time on a GPU is too scarce for typos."""

import json
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from benches.gpu import __main__ as script
from benches.gpu import checks, targets
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.targets import has_gpu


class Rehearsal:
    torch_name = "cpu"

    def __init__(self, machine):
        self.put = machine.put

    def seconds(self, call):
        return 1.0


@pytest.mark.parametrize("case", targets.CASES, ids=lambda case: case.name)
def test_each_race_in_miniature(case):
    """It raises unless portakern agrees with the float64 formula."""
    work = case.work
    length = 1 if work.q_len == 1 else 48
    small = replace(work, batch=2, q_heads=2 * work.group, kv_heads=2, dim=32)
    small = replace(small, q_len=length, kv_len=48, top_k=min(work.top_k, 30))
    with emulate() as machine:
        row = targets.race(case._replace(work=small), Rehearsal(machine))
    # PyTorch has these two only on a GPU.
    assert set(row["notes"]) <= {"cuDNN", "memory-efficient"}
    assert row["speedup"] == (None if case.rival == "memory-efficient" else 1)
    assert "portakern 1 s" in script.summary(json.loads(json.dumps(row)))


def test_results_are_written_and_a_failure_shows(tmp_path, capsys):
    def step(seconds):
        commands = {
            "fine": [sys.executable, "-c", "print('all well')"],
            "slow": [sys.executable, "-c", "import time; time.sleep(600)"],
        }
        fine = checks._run(commands["fine"], time.monotonic() + seconds, {})
        return {"fine": fine} | checks._run_all({"slow": commands["slow"]}, 0.1)

    path = tmp_path / "gpu.json"
    with (
        emulate(),
        mock.patch.dict(script.STEPS, suite=step),
        pytest.raises(SystemExit, match="failed or did not run"),
    ):
        script.main(["--step", "suite", "--json", str(path)])
    assert json.loads(path.read_text())["suite"]["fine"]["status"] == 0
    assert "slow: FAILED: out of time" in capsys.readouterr().out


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
        os.chdir({str(checks.ROOT)!r})
        options = ["--collect-only", "-q", "-p", "no:cacheprovider", "-k", targets.REAL]
        assert pytest.main([*options, *{arguments}]) == 0
        print(*sys.modules)
    """).splitlines()
    files = {line.partition("::")[0] for line in printed if "::" in line}
    return files, set(printed[-1].split())


def test_the_suite_is_every_file_with_tests_for_a_gpu(python):
    files, _ = collect_for_a_gpu(python)
    assert sorted(files) == sorted([*checks.suite_files(), *checks.LEFT_OUT])


def test_the_suite_imports_no_framework(python):
    _, modules = collect_for_a_gpu(python, *checks.suite_files())
    assert "portakern" in modules
    assert not modules & {"torch", "jax", "dask", "transformers", "onnxruntime"}


def test_files_that_have_moved_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "ROOT", tmp_path)
    with pytest.raises(SystemExit, match=r"no test under .* takes the `target`"):
        checks.suite(1)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_moved.py").write_text("def test_it(rng, target): ...")
    with pytest.raises(SystemExit, match=r"test_kernels\.py is missing"):
        checks.suite(1)
    with pytest.raises(SystemExit, match=r"test_hardware\.py is missing"):
        checks.streams(1)


def test_a_selection_of_no_tests_is_a_failure(tmp_path):
    (path := tmp_path / "test_other.py").write_text("def test_it(): ...")
    command = [*checks._PYTEST, str(path), "-k", checks._ON_GPU]
    assert "FAILED" in script.summary(checks._run_all({"none": command}, 60)["none"])


def test_the_steps_fit_ten_minutes():
    assert set(script.SECONDS) == set(script.STEPS)
    assert sum(script.SECONDS.values()) < 570


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    with pytest.raises(SystemExit, match="nothing was run"):
        script.main(["--json", str(tmp_path / "gpu.json")])
    assert not list(tmp_path.iterdir())
