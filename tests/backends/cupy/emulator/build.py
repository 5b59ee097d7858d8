"""Compile CUDA source with the host's compiler, and launch it."""

import ctypes
import hashlib
import os
import subprocess
import threading
from functools import cache
from pathlib import Path

from tests.backends.cupy import toolkit

ORDERS = ("ascending", "descending", "shuffled")

HERE = Path(__file__).parent
CACHE = HERE.parents[3] / "build" / "emulator"

_COMMON = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off")
RUNTIME_OPTIONS = (*_COMMON, "-O3", "-U_FORTIFY_SOURCE")
_KERNEL = (*_COMMON, "-fvisibility-inlines-hidden", "-fno-exceptions")
KERNEL_OPTIONS = (
    *_KERNEL,
    "-O1",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
)
# Every access calls banks.cpp, unoptimised so that it is as wide as the source has it.
WATCHING_OPTIONS = (
    *_KERNEL,
    "-O0",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)

# Reading the C++ library takes the linker longer than all else, and kernels need none.
_LINKING = ("-shared", "-pipe", "-nodefaultlibs")

_lock = threading.RLock()


class KernelFaultError(AssertionError):
    """A kernel did what a GPU forbids or leaves undefined."""


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


def _make(target, *arguments, source=None):
    """Build a file unless it exists. Other processes see all of it or nothing."""
    if not target.exists():
        partial = target.with_name(f"{target.name}.{os.getpid()}")
        includes = f"-I{HERE}", "-isystem", toolkit.cuda_headers()
        command = [toolkit.host_compiler(), *includes, *arguments, "-o", partial]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        partial.replace(target)
    return target


@cache
def _folder():
    """Build the runtime, in a folder named for the emulator's source."""
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp"), Path(__file__)])
    version = subprocess.check_output([toolkit.host_compiler(), "--version"], text=True)
    folder = CACHE / _digest(version, str(HERE), *(x.read_text() for x in files))
    folder.mkdir(parents=True, exist_ok=True)
    _make(folder / "runtime.so", *RUNTIME_OPTIONS, "-shared", *HERE.glob("*.cpp"))
    return folder


@cache
def _runtime():
    runtime = ctypes.CDLL(str(_folder() / "runtime.so"))
    runtime.launch.restype = ctypes.c_char_p
    runtime.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 6
    return runtime


def counter(name):
    """Read "mma_count" or "watched_count"."""
    return ctypes.c_longlong.in_dll(_runtime(), name).value


@cache
def _library(source, name, options):
    folder = _folder()
    prelude = folder / f"{_digest(*options)}.h"
    _make(prelude.with_suffix(".h.gch"), *options, "-xc++-header", HERE / "prelude.h")
    path = _make(
        folder / f"{_digest(source, name, *options)}.so",
        *(*options, *_LINKING, "-Winvalid-pch", "-include", prelude),
        *("-xc++", "-", "-xnone", folder / "runtime.so", "-lm", "-lc"),
        source=f"{source}\nEXPORT_KERNEL({name})\n",
    )
    return ctypes.CDLL(str(path))


def argument_bytes(source, name):
    with _lock:
        return _library(source, name, KERNEL_OPTIONS).argument_bytes()


def launch(
    source, name, blocks, threads, arguments, shared_bytes, order, seed=0, watch=False
):
    """Run a range of a kernel's blocks. Its one parameter is given as bytes."""
    assert 0 <= blocks.start < blocks.stop < 2**31
    assert threads in range(32, 1025, 32)
    assert shared_bytes % 16 == 0
    with _lock:
        library = _library(source, name, WATCHING_OPTIONS if watch else KERNEL_OPTIONS)
        assert len(arguments) == library.argument_bytes(), name
        failure = _runtime().launch(
            library.run_thread,
            ctypes.create_string_buffer(arguments),
            *(blocks.start, blocks.stop, threads, shared_bytes),
            *(ORDERS.index(order), seed),
        )
    if failure:
        raise KernelFaultError(f"{name}, {order} order: {failure.decode()}")
