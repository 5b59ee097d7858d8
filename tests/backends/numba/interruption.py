"""Interrupt calls that would run for many seconds. Tests run this in a subprocess."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from unittest import mock

import numpy as np

import portakern as pk
from portakern_numba.runtime.team import launch
from tests.backends.numba import calls


def _ones(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)


def _attention(heads, q_len, kv_len):
    k = _ones(heads, kv_len, 32)
    pk.attention(_ones(heads, q_len, 32), k, k, backend="numba")


def _backward(heads, q_len, kv_len):
    q, k = _ones(heads, q_len, 32), _ones(heads, kv_len, 32)
    pk.attention_backward(q, q, k, k, q, q[..., 0], backend="numba")


def _sparse_backward(heads, q_len, slots):
    q, indices = _ones(heads, q_len, 32), np.arange(slots, dtype=np.int32) % q_len
    indices = np.broadcast_to(indices, (q_len, slots))
    pk.sparse_attention_backward(q, q, q, q, indices, q, q[..., 0], backend="numba")


def _indexer(heads, q_len, kv_len):
    q = _ones(heads, q_len, 256)
    pk.lightning_indexer(q, _ones(1, kv_len, 256), q[..., 0], 8, backend="numba")


LONG_CALLS = {
    "attention, short tasks": (_attention, 1, 1 << 17, 1 << 17),
    "attention, long tasks": (_attention, 64, 128, 1 << 26),
    "decode": (_attention, 64, 1, 1 << 30),
    "backward": (_backward, 1, 1 << 17, 1 << 17),
    "backward, long tasks": (_backward, 64, 1 << 12, 1 << 13),
    "sparse backward, whose tasks wait in turn": (_sparse_backward, 64, 256, 1 << 17),
    "indexer": (_indexer, 256, 1 << 10, 1 << 16),
}


def _written(record):
    """Copy what a job's kernel may write. The inputs are read-only."""
    if isinstance(record, tuple):
        return b"".join(map(_written, record))
    is_written = isinstance(record, np.ndarray) and record.flags.writeable
    return record.tobytes() if is_written else b""


def _interrupt(function, *sizes):
    """Return the CPU time from the signal to its exception, and the last job."""
    jobs, launched, signalled = [], threading.Event(), []

    def spy(kernel, job, *others):
        jobs[:] = [job]
        launched.set()
        launch(kernel, job, *others)

    def press_ctrl_c():
        launched.wait()
        start = time.process_time()
        while time.process_time() < start + 0.1:
            time.sleep(0.005)
        signalled.append(time.process_time())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with ExitStack() as stack:
        for name in ("attention", "backward", "indexer", "neighbors"):
            planner = sys.modules[f"portakern_numba.launch.{name}"]
            stack.enter_context(mock.patch.object(planner, "launch", spy))
        try:
            function(*sizes)
        except KeyboardInterrupt:
            return time.process_time() - signalled[0], jobs[0]
    raise AssertionError("the call was not interrupted")


def _time_of_other_threads():
    """Leave out this one, which is also charged for a virtual machine's stalls."""
    return time.process_time() - time.thread_time()


def check(threads):
    """Time is CPU time, which a busy machine does not stretch."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pk.set_num_threads(threads)
    expected = calls.digest(0)
    for name, call in LONG_CALLS.items():
        delay, job = _interrupt(*call)
        assert delay < 0.5, f"{name} ran on for {delay:.2f} s"
        written, start = _written(job), _time_of_other_threads()
        time.sleep(0.1)
        assert _time_of_other_threads() - start < 0.02, f"{name} left a thread running"
        assert written
        assert _written(job) == written, f"{name} wrote after it had ended"
        assert calls.digest(0) == expected
        print(name, delay)
