"""Ctrl-C, a fork or an exit in the midst of importing and compiling does no harm."""

import os
from functools import partial

import pytest

from portakern_numba.runtime import cache, loading
from tests.backends.numba.moments import FORK_MOMENTS, MOMENTS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")


@pytest.fixture
def run(python, tmp_path, monkeypatch):
    """Call a function of `moments`, which has only the small `sharing` to compile."""
    key = "rope.rotate", "float32", "float32"
    code = cache.cached("-".join(key), partial(loading._compile, *key))
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path))
    cache.cached("-".join(key), lambda: code)
    return lambda call: python(f"from tests.backends.numba.moments import *; {call}")


def test_ctrl_c_is_heard_at_once_and_the_next_call_works(run, tmp_path):
    assert int(run("interrupt()")) == len(MOMENTS)
    assert len(list(tmp_path.iterdir())) == 2


def test_an_exit_after_ctrl_c_waits_for_llvm_and_no_longer(run, tmp_path):
    assert run("interrupt_and_exit()") == "awaited\n"
    assert len(list(tmp_path.iterdir())) == 1


def test_a_child_forked_during_the_first_call_can_call(run):
    assert run("fork()").split() == ["0"] * len(FORK_MOMENTS)


def test_a_first_call_works_when_no_thread_can_start(python):
    script = """
        import _thread
        from tests.backends.numba.moments import first_calls

        def refuse(*_):
            print("refused")
            raise RuntimeError("can't start new thread")

        _thread.start_new_thread = refuse
        first_calls()
    """
    assert "refused" in python(script)
