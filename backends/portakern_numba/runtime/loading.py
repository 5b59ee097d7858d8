"""Get kernels' machine code, from the cache or the compiler, into this process."""

import ctypes
import gc
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from portakern._contract.backend import DeclinedError
from portakern._contract.shelter import sheltered, with_room
from portakern_numba.runtime.builtin import builtin
from portakern_numba.runtime.cache import cached, find, folders
from portakern_numba.runtime.host import require_host
from portakern_numba.target import TARGET

_PYTHON_API = (
    "PyDict_GetItem",
    "PyErr_NoMemory",
    "PyErr_Occurred",
    "PyErr_SetObject",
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

_TOO_LARGE = "there is not enough scratch memory for the call; check its shapes"
_NOTICE = "portakern: compiling CPU kernels, a few seconds each; later runs reuse them"

Key = tuple[str, ...]
SHARING, EXCHANGE = ("sharing",), ("exchange",)

_engines: list[Any] = []  # They own the code's memory.
_loaded: dict[Key, dict[str, int]] = {}  # the addresses of functions, by name
# A reason and its cause. The empty key's is a failure to import Numba.
_failed: dict[Key, tuple[str, Exception]] = {}


class Kernel(NamedTuple):
    """The functions that `runtime.entry` gives a kernel."""

    unpack: Callable[..., int]
    run_alone: Callable[..., None]
    run_shared: Callable[..., None]


class Sharing(NamedTuple):
    """The functions of `kernels.sharing`."""

    lead: Callable[..., int]
    watch: Callable[..., int]
    take_seat: int  # an address, for OpenMP to call


def key_of(
    name: str, acc_dtype: str, stored: str | None = None, extras: bool = False
) -> Key:
    return name, acc_dtype, stored or acc_dtype, "extras" if extras else "plain"


@cache
def load_kernel(
    name: str, acc_dtype: str, stored: str | None = None, extras: bool = False
) -> Kernel:
    """Return ``kernels.<name>``, which sums in `acc_dtype` and reads `stored`."""
    load_sharing()  # Now, so that nothing is left to fail between two launches.
    lead, *_ = _load(Sharing._fields, *SHARING)
    links = None, lead, MemoryError, _TOO_LARGE
    addresses = _load(Kernel._fields, *key_of(name, acc_dtype, stored, extras))
    return Kernel(*(builtin(name, address, links) for address in addresses))


@cache
def load_sharing() -> Sharing:
    lead, watch, take_seat = _load(Sharing._fields, *SHARING)
    return Sharing(_Lead(lead), _Watch(watch), take_seat)


def load_exchange() -> list[int]:
    return _load(("view", "adopt", "release"), *EXCHANGE)


def is_stored(key: Key) -> bool:
    return find("-".join(key)) is not None


def store(key: Key) -> None:
    """Compile into the cache, or decline. It is for a process that does only this."""
    with _declining(key, f"build {'-'.join(key)}"):
        cached("-".join(key), partial(with_room, partial(_compile, *key)))
    if not is_stored(key):
        raise DeclinedError(
            f"it cannot write to {' or '.join(map(str, folders()))}; "
            "set PORTAKERN_CACHE_DIR to a folder that it can"
        )


def _load(functions: tuple[str, ...], *key: str) -> list[int]:
    """Return functions' addresses, or decline. All use of LLVM is sheltered."""
    if key not in _loaded:
        require_host()
        _decline_if_failed(key)
        sheltered(partial(_load_once, functions, key))
    return [_loaded[key][name] for name in functions]


def _load_once(functions: tuple[str, ...], key: Key) -> None:
    if key in _loaded:  # by the job that this one waited for
        return

    def build() -> bytes:
        _announce()
        return _compile(*key)

    with _declining(key, f"build {'-'.join(key)}"):
        _loaded[key] = _link(cached("-".join(key), build), functions)


@cache
def _announce() -> None:
    """Tell someone at a terminal why nothing happens, once."""
    with suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
        if sys.stderr.isatty():
            print(_NOTICE, file=sys.stderr, flush=True)


def _link(code: bytes, functions: tuple[str, ...]) -> dict[str, int]:
    for name in _PYTHON_API:
        address = ctypes.cast(getattr(ctypes.pythonapi, name), _ADDRESS)
        llvm.add_symbol(name, address.value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), TARGET.machine())
    _engines.append(engine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(name) for name in functions}
    if not all(addresses.values()):
        raise LookupError(f"the code lacks one of {functions}")
    return addresses


@contextmanager
def _declining(key: Key, action: str) -> Iterator[None]:
    """Decline on any failure, and from then on without trying: it takes seconds."""
    _decline_if_failed(key)
    try:
        yield
    except (DeclinedError, MemoryError):  # There may be more memory next time.
        raise
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        reason = (
            f"Numba {_numba_version()} with llvmlite {llvmlite.__version__} cannot "
            f"{action} ({cause}); upgrade portakern, or install another Numba"
        )
        _failed[key] = reason, error
    _decline_if_failed(key)


def _decline_if_failed(key: Key) -> None:
    if key in _failed:
        reason, error = _failed[key]
        raise DeclinedError(reason) from error


def _numba_version() -> str:
    from importlib import metadata  # It is slow to import.

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("numba")
    return "(unknown version)"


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
    with _declining((), "be imported"):
        # Importing Numba is slow, and only a cache miss needs it.
        from numba import config

        if config.DISABLE_JIT:
            raise DeclinedError(
                "NUMBA_DISABLE_JIT is set, and the kernels need the JIT"
            )
        from portakern_numba.runtime import entry
    if len(key) == 1:
        module = entry.build_plain(*key)
    else:
        name, acc_dtype, stored, build = key
        module = entry.build_module(name, acc_dtype, stored, TARGET, build == "extras")
    return bytes(TARGET.machine().emit_object(module))
