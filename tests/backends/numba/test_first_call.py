"""Ctrl-C, a fork or an exit in the midst of importing and compiling does no harm."""

import os
from functools import partial

import pytest

from portakern_numba.runtime import cache, loading
from tests.backends.numba.calls import ROPE_KEY
from tests.backends.numba.moments import FORK_MOMENTS, MOMENTS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")


@pytest.fixture
def run(python, tmp_path, monkeypatch):
    """Call a function of `moments`, which has only the small `sharing` to compile."""
    name = "-".join(ROPE_KEY)
    code = cache.cached(name, partial(loading._compile, *ROPE_KEY))
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path))
    cache.cached(name, lambda: code)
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


def test_work_may_take_a_lock_that_its_caller_holds(python, tmp_path):
    """Numba logs, and imports the packages that extend it, which may be the caller."""
    (tmp_path / "extension.py").write_text(
        "from portakern._contract.shelter import import_whole\nimport_whole(__name__)\n"
    )
    script = f"""
        import faulthandler, logging, signal, sys, pytest
        from portakern._contract.shelter import sheltered

        def work():
            signal.raise_signal(signal.SIGINT)
            logging.warning("finished")

        class Message:
            def __str__(self):
                with pytest.raises(KeyboardInterrupt):
                    sheltered(work)
                return "heard"

        faulthandler.dump_traceback_later(60, exit=True)
        sys.path.append({str(tmp_path)!r})
        import extension
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.warning(Message())
    """
    assert python(script).split() == ["finished", "heard"]
