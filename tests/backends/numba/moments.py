"""Disturb a process's first calls at chosen moments. Tests run this in a subprocess."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

import portakern as pk
from portakern._contract import shelter

IMPORTS = [
    "portakern_numba.runtime.loading",
    "llvmlite.binding.targets",
    "numba.core.errors",
    "numba.core.typing",
    "portakern_numba.simd.vector",
    "numpy.ma.core",
    "ml_dtypes._finfo",
    "array_api_compat.numpy._aliases",
]
MOMENTS = {*IMPORTS, "typing", "LLVM", "writing the cache"}
# A fork waits for the whole of a job, so each of these is in another.
FORK_MOMENTS = {"llvmlite.binding.targets", "numba.core.typing", "ml_dtypes._finfo"}


def first_calls():
    x, cos = np.ones((4, 8), np.float32), np.full((4, 4), 2, np.float32)
    for backend in ("numba", "portable"):
        out = pk.rope(x.view(np.recarray), cos, 0 * cos, backend=backend)
        assert (out == 2).all()
    assert pk.rope_tables(1, 2, dtype="bfloat16")[0] == 1


def at_moments(disturb, moments=MOMENTS):
    """Have the working thread call `disturb` once at each. Returns those to come."""
    pending, pid = set(moments), os.getpid()

    def reach(moment):
        if moment in pending and os.getpid() == pid:
            pending.remove(moment)
            disturb()

    def watch(module, name, moment):
        module = sys.modules[f"portakern_numba.{module}"]
        function = getattr(module, name)
        setattr(module, name, lambda *args: (reach(moment), function(*args))[1])

    class Finder:
        def find_spec(name, *_):  # noqa: N805
            if name == "portakern_numba.kernels.sharing":
                watch("simd.lowering", "lower_function", "typing")
                watch("simd.lowering", "texts_for", "LLVM")

    def audit(event, arguments):
        if event == "import":
            reach(arguments[0])
        elif event == "os.rename" and str(arguments[0]).endswith(".o"):
            reach("writing the cache")

    sys.meta_path.insert(0, Finder)
    sys.addaudithook(audit)
    return pending


def _ctrl_c_until(heard):
    """Return a disturbance that holds up the work until the caller has heard it."""

    def disturb():
        os.kill(os.getpid(), signal.SIGINT)
        if not heard.acquire(timeout=30):
            os._exit(1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    return disturb


def interrupt():
    heard = threading.Semaphore(0)
    pending = at_moments(_ctrl_c_until(heard))
    for count in range(len(MOMENTS) + 1):
        try:
            if count:
                heard.release()
            first_calls()
        except KeyboardInterrupt:
            continue
        assert not pending, pending
        print(count)
        return


def interrupt_and_exit():
    """Python exits with a compilation under way."""
    heard = threading.Semaphore(0)
    press = _ctrl_c_until(heard)

    def disturb():
        press()
        while not shelter._exiting:
            time.sleep(0.001)
        time.sleep(0.2)
        print("awaited")

    at_moments(disturb, ["LLVM"])
    with suppress(KeyboardInterrupt):
        first_calls()
    heard.release()


def fork():
    """Fork while another thread makes the calls, which each child then repeats."""
    reached, forking, statuses = SimpleQueue(), threading.Event(), []

    def disturb():
        reached.put(True)
        forking.wait()  # One fork may still be waiting at the next moment.
        time.sleep(0.05)  # A fork that did not wait would happen by now.

    def work():
        try:
            first_calls()
        finally:
            reached.put(False)

    pending = at_moments(disturb, FORK_MOMENTS)
    os.register_at_fork(before=forking.set, after_in_parent=forking.clear)
    threading.Thread(target=work).start()
    while reached.get():
        if not os.fork():
            signal.alarm(120)
            first_calls()
            os._exit(0)
        statuses.append(os.wait()[1])
    assert not pending, pending
    print(*statuses)
