"""A strict NumPy model of the part of NKI 0.7 that the kernels use.

It follows AWS's documentation, and rejects whatever that forbids or leaves
unspecified. Passing here shows agreement with those pages; it does not show that a
kernel compiles. When a kernel fails, change the kernel.
"""

import contextlib
import sys
import types

from tests.support.spies import forget_plans

from . import isa, language, machine
from .errors import Rule, RuleError
from .machine import Machine, jit

__all__ = ["Machine", "Rule", "RuleError", "installed", "jit", "replacing", "running"]


@contextlib.contextmanager
def running(**settings):
    """Run kernels on a fresh `Machine`."""
    previous, machine.machine = machine.machine, Machine(**settings)
    try:
        yield machine.machine
    finally:
        machine.machine = previous


@contextlib.contextmanager
def installed(**settings):
    """Make ``import nki`` give the model."""
    package = types.ModuleType("nki")
    package.__dict__.update(
        __version__="0.7.0+model", __path__=[], jit=jit, isa=isa, language=language
    )
    modules = {"nki": package, "nki.isa": isa, "nki.language": language}
    with replacing(modules), running(**settings) as chip:
        yield chip


@contextlib.contextmanager
def replacing(modules):
    """Swap NKI for other modules, setting aside all that was imported with it."""
    previous = _take_modules()
    sys.modules.update(modules)
    try:
        yield
    finally:
        _take_modules()
        sys.modules.update(previous)


def _take_modules():
    forget_plans()  # They hold functions of these modules.
    names = [name for name in sys.modules if f"{name}.".startswith(_BOUND_TO_NKI)]
    return {name: sys.modules.pop(name) for name in names}


_BOUND_TO_NKI = ("nki.", "portakern_nki.kernels.", "portakern_nki.launch.")
