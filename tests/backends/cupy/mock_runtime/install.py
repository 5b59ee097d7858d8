"""Put the mock between CuPy and CUDA."""

import ctypes
import json
import os
import re
import sys
import tempfile
from functools import cache
from importlib import import_module

from tests.backends.cupy.mock_runtime.cuda import Cuda

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_CAPSULE = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
_TYPES = {
    "PyObject *": ctypes.py_object,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "float": ctypes.c_float,
}
_SKIP = "int __pyx_skip_dispatch"  # Cython adds it to what Python may call too.
_kept = []


@cache
def install():
    """Return the `Cuda` that CuPy now talks to."""
    assert "cupy" not in sys.modules, "CuPy has already bound the real functions"
    cuda = Cuda()
    for name in ("runtime", "driver"):
        module = import_module(f"cupy_backends.cuda.api.{name}")
        for function in module.__pyx_capi__.keys() & vars(Cuda).keys():
            _replace(module, function, cuda)
    _kept.append(folder := tempfile.TemporaryDirectory())
    os.environ["CUPY_CACHE_DIR"] = folder.name  # The user's must never hold these.
    import_module("cupy.cuda.compiler")._compile_using_nvrtc_no_warning = _compile
    return cuda


def _replace(module, name, cuda):
    """CuPy's compiled modules look up a capsule, whose name is the C signature."""
    capsules, method = module.__pyx_capi__, getattr(cuda, name)
    signature = _NAME(("PyCapsule_GetName", ctypes.pythonapi))(capsules[name])
    result, listed = re.fullmatch(r"(.*?) ?\((.*)\)", signature.decode()).groups()
    parameters = [x for x in listed.split(", ") if x != "void"]
    skip = parameters.index(_SKIP) if _SKIP in parameters else len(parameters)
    failed = None if result == "PyObject *" else 0

    def call(*arguments):
        try:
            return method(*arguments[:skip], *arguments[skip + 1 :])
        except BaseException:
            cuda._fault()
            return failed

    kinds = (
        _TYPES.get(x, ctypes.c_int if x == _SKIP else ctypes.c_void_p)
        for x in parameters
    )
    callback = ctypes.PYFUNCTYPE(_TYPES[result], *kinds)(call)
    new = _CAPSULE(("PyCapsule_New", ctypes.pythonapi))
    capsules[name] = new(ctypes.cast(callback, ctypes.c_void_p), signature, None)
    setattr(module, name, method)
    # CuPy frees memory until the interpreter is gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((callback, signature)))


def _compile(source, options, arch, file, names=None, *_):
    """In place of a cubin, give the source of a template of ours, for the emulator."""
    return json.dumps(source if names else "").encode(), {x: x for x in names or ()}
