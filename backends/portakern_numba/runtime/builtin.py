"""Make machine code a built-in function of Python.

A call through ctypes costs as much as a small kernel's arithmetic.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

_METH_FASTCALL = 0x80

_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("code", c_void_p),
        ("flags", c_int),
        ("doc", c_char_p),
    )


def builtin(name: str, code: int, links: tuple[Any, ...]) -> Callable[..., Any]:
    """Wrap the C function ``(links, arguments, count)`` at the address `code`."""
    method = _MethodDef(name.encode(), code, _METH_FASTCALL)
    # A built-in only points at its definition, so its self must keep that alive.
    function: Callable[..., Any] = _new_builtin(
        ctypes.addressof(method), (*links, method), __name__
    )
    return function
