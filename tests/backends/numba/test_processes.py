"""Calls from many threads, from child processes, and from a Python that is exiting."""

import itertools
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import portakern as pk
from portakern import _threads
from portakern_numba.jobs import SEATS
from portakern_numba.runtime import team
from tests.backends.numba import calls
from tests.support import cases

THREADS = {"PORTAKERN_NUM_THREADS": "3"}


@pytest.fixture
def helpers(monkeypatch):
    """Start with no helper thread, and count those that calls then start."""
    monkeypatch.setattr(_threads, "_count", 3)
    monkeypatch.setattr(team, "_team", team._Team())
    before = set(threading.enumerate())
    return lambda: sum(t.name == "portakern" for t in {*threading.enumerate()} - before)


def test_many_threads_at_once(helpers):
    expected = [calls.digest(seed) for seed in range(8)]
    assert helpers() >= 2
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(calls.digest, [*range(8)] * 4)) == expected * 4


SHORT_CALLS = """
    import threading, time
    import numpy as np
    import portakern as pk
    from portakern_numba.runtime import team
    from tests.support import cases

    qkv = cases.qkv(np.random.default_rng(0), cases.Shape((4,), 9, 3, 1, 128, 64))
    expected, right = pk.attention(*qkv, backend="numba"), []
    team._wake = team._lead = None  # They must need neither.

    def serve():
        while True:
            right.append(np.array_equal(pk.attention(*qkv, backend="numba"), expected))

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    while len(right) < 2000 and all(thread.is_alive() for thread in threads):
        time.sleep(0.01)
    print(len(right) >= 2000 and all(right))
"""


def test_python_exits_while_threads_are_in_short_launches(python):
    assert python(SHORT_CALLS, PORTAKERN_NUM_THREADS="1") == "True\n"


def test_short_launches_give_the_same_bits_with_helpers(helpers, rng, monkeypatch):
    qkv = cases.qkv(rng, cases.Shape((4,), 9, 3, 1, 128, 64))
    with _threads.thread_limit(1):
        expected = pk.attention(*qkv, backend="numba")
    monkeypatch.setattr(team, "_BURST_GAP", float("inf"))
    for _ in range(500):
        np.testing.assert_array_equal(pk.attention(*qkv, backend="numba"), expected)
    assert helpers()


def test_the_caller_works_alone_when_no_thread_can_start(helpers, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(team, "_WORK_UNINTERRUPTED", 0)
    calls.check_rope()
    assert helpers() == 0


def test_helpers_that_miss_the_start_of_a_long_call_are_recalled(helpers, monkeypatch):
    def lead(block, *others):
        real_lead(block, *others)
        seats_left.append(block[SEATS])

    def wake(*arguments):
        if next(calls_so_far):
            real_wake(*arguments)

    real_lead, real_wake, seats_left = team._lead, team._wake, []
    calls_so_far = itertools.count()
    monkeypatch.setattr(team, "_lead", lead)
    monkeypatch.setattr(team, "_wake", wake)
    monkeypatch.setattr(team, "_WORK_UNINTERRUPTED", 0)
    monkeypatch.setattr(team, "_RECALL_GAP", 1e-3)
    pk.attention(*np.ones((3, 16384, 32), np.float32), backend="numba")
    assert seats_left[0] <= 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools(python, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    script = f"""
        import multiprocessing, threading
        from tests.backends.numba.calls import digest

        def keep_busy():
            while True:
                digest(0)

        expected = [digest(seed) for seed in range(4)]
        threading.Thread(target=keep_busy, daemon=True).start()
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            assert pool.map(digest, range(4)) == expected
            print(digest(1) == expected[1])
    """
    assert python(script, **THREADS) == "True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_fork_in_mid_compilation_leaves_the_child_able_to_compile(python, tmp_path):
    script = """
        import os, sys, threading, time
        from tests.backends.numba import calls

        thread = threading.Thread(target=calls.check_rope)
        thread.start()
        while "numba" not in sys.modules:
            time.sleep(0.001)
        if not os.fork():
            from portakern_numba.launch import probes

            probes.read(calls.np.ones(1 << 22))
            os._exit(0 if threading.active_count() > 1 else 1)
        print(os.wait()[1])
    """
    assert python(script, PORTAKERN_CACHE_DIR=str(tmp_path), **THREADS) == "0\n"


@pytest.mark.parametrize("before", ["", "check_rope()"], ids=["first", "later"])
def test_a_call_from_an_atexit_hook(python, tmp_path, before):
    """As the first call, it must also import the back end and compile."""
    script = f"""
        import atexit
        from tests.backends.numba.calls import check_rope

        {before}
        atexit.register(lambda: (check_rope(), print("right")))
    """
    cache = {} if before else {"PORTAKERN_CACHE_DIR": str(tmp_path)}
    assert python(script, **cache, **THREADS) == "right\n"


def test_a_thread_that_outlives_the_main_one(python):
    script = """
        import threading
        from tests.backends.numba.calls import check_rope

        def serve():
            threading.main_thread().join()
            check_rope()
            print("right")

        threading.Thread(target=serve).start()
    """
    assert python(script, **THREADS) == "right\n"
