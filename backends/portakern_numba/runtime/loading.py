"""Get kernels' machine code, from the cache or the compiler, into this process."""

import ctypes
import gc
import logging  # noqa: F401 - for the order of the fork hooks below
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from portakern._contract.backend import DeclinedError
from portakern_numba.runtime.builtin import builtin
from portakern_numba.runtime.cache import cached
from portakern_numba.target import TARGET

_PYTHON_API = (
    "PyDict_GetItem",
    "PyErr_NoMemory",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyFloat_AsDouble",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyLong_AsLongLong",
    "PyLong_FromLongLong",
    "PyMem_Calloc",
    "PyMem_Free",
    "PyObject_GetItem",
    "PyObject_Size",
    "PyTuple_GetItem",
    "Py_DecRef",
    "Py_IncRef",
    "Py_IsInitialized",
)
_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_Lead = ctypes.CFUNCTYPE(_WORD, _ADDRESS, _ADDRESS, _ADDRESS, _WORD)
_Watch = ctypes.CFUNCTYPE(_WORD, _ADDRESS, _ADDRESS, _WORD)

_engines: dict[tuple[str, ...], Any] = {}  # They own the code's memory.
_lock = threading.RLock()


class Kernel(NamedTuple):
    """The functions that `runtime.entry` gives a kernel."""

    unpack: Callable[..., int]
    run_alone: Callable[..., None]
    run_shared: Callable[..., None]


class Sharing(NamedTuple):
    """The functions of `kernels.sharing`."""

    lead: Callable[..., int]
    watch: Callable[..., int]


def require_numba() -> None:
    if not find_spec("numba"):
        raise DeclinedError("Numba is not installed; run: pip install numba")


@cache
def load_kernel(name: str, acc_dtype: str, stored: str | None = None) -> Kernel:
    """Return ``kernels.<name>``, which sums in `acc_dtype` and reads `stored`."""
    load_sharing()  # Now, so that nothing is left to fail between two launches.
    links = None, *_load(("lead",), "sharing")
    addresses = _load(Kernel._fields, name, acc_dtype, stored or acc_dtype)
    return Kernel(*(builtin(name, address, links) for address in addresses))


@cache
def load_sharing() -> Sharing:
    lead, watch = _load(Sharing._fields, "sharing")
    return Sharing(_Lead(lead), _Watch(watch))


def load_exchange() -> list[int]:
    return _load(("view", "adopt", "release"), "exchange")


def _load(functions: tuple[str, ...], *key: str) -> list[int]:
    """Return functions' addresses. Every use of LLVM is under the lock."""
    with _lock:
        if key not in _engines:
            require_numba()
            code = cached("-".join(key), lambda: _compile(*key))
            for name in _PYTHON_API:
                address = ctypes.cast(getattr(ctypes.pythonapi, name), _ADDRESS)
                llvm.add_symbol(name, address.value)
            engine = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), TARGET.machine()
            )
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _engines[key] = engine
        return [_engines[key].get_function_address(name) for name in functions]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Numba makes so many objects that looking for cycles takes 7% of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def _compile(*key: str) -> bytes:
    try:
        # Importing Numba is slow, and only a cache miss needs it.
        from numba import config

        if config.DISABLE_JIT:
            raise DeclinedError(
                "NUMBA_DISABLE_JIT is set, and the kernels need the JIT"
            )
        from portakern_numba.runtime import entry
    except ImportError as error:
        raise DeclinedError(f"Numba cannot be imported: {error}") from error
    if len(key) == 1:
        module = entry.build_plain(*key)
    else:
        name, acc_dtype, stored = key
        module = entry.build_module(name, acc_dtype, stored, TARGET)
    return bytes(TARGET.machine().emit_object(module))


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # Forking in mid-compilation would leave the child with the compiler's locks held.
    # Hooks run last to first, and this one must wait before logging's takes its lock,
    # which Numba needs in order to finish.
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )
