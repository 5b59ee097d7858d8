"""Ctrl-C ends a long call promptly and cleanly."""

import sys

import pytest

from tests.backends.numba.interruption import LONG_CALLS


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("threads", [1, 4])
def test_ctrl_c(python, threads):
    script = f"from tests.backends.numba.interruption import check; check({threads})"
    # OpenBLAS's idle threads would spin, and pass for ours.
    report = python(script, OPENBLAS_NUM_THREADS="1")
    assert len(report.splitlines()) == len(LONG_CALLS)
