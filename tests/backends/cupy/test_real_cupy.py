"""The real CuPy, on a mock runtime that must have a process to itself."""

import subprocess
import sys

from benches.gpu import host_time
from benches.harness.timing import Effort
from tests.backends.cupy import toolkit


def test_the_scenarios():
    toolkit.installed("cupy-cuda13x", "cupy")
    mock = "tests.backends.cupy.mock_runtime"
    tests = "-m", "pytest", "-q", f"{mock.replace('.', '/')}/test_scenarios.py"
    command = [sys.executable, "-m", mock, *tests]
    done = subprocess.run(command, cwd=host_time.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_host_time_is_measured_for_each_call():
    toolkit.installed("cupy-cuda13x", "cupy")
    _, *rows = host_time.compare(host_time.ROOT, Effort(1, 0.0))
    assert len(rows) == 6
    assert all("s " in row for row in rows)
