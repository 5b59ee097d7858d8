"""See which back end gets which call, and stand in for its operations."""

import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import NamedTuple
from unittest import mock

from portakern._dispatch import load, prepare
from portakern._libraries.replays import replays_for
from portakern._plans.signature import plans_for


def forget_plans():
    """Drop every plan, and with them what the back ends have prepared."""
    plans_for.cache_clear()
    prepare.cache_clear()
    replays_for.cache_clear()
    if adapter := sys.modules.get("portakern._libraries.torch.adapter"):
        adapter._route.cache_clear()
    if callback := sys.modules.get("portakern._libraries.jax.callback"):
        callback._callback.cache_clear()


def planning_anew():
    """Plan every call afresh, and leave the cache as it is."""
    return mock.patch("portakern._plans.signature.plans_for", side_effect=lambda *_: [])


def no_replays():
    """Have every call on CuPy arrays go through its plan and its back end."""
    return mock.patch("portakern._libraries.replays.replays_for", return_value=[None])


def no_new_plans():
    """Fail if any call is planned, instead of finding its plan in the cache."""
    planning = AssertionError("a call was planned anew")
    return mock.patch("portakern._plans.signature.Tape", side_effect=planning)


@contextmanager
def intercept(backend, handle, names=None):
    """Send a back end's calls to ``handle(run, call)``, which may call `run`."""

    def wrap(operation):
        def prepare(form):
            run = operation.prepare(form)
            return lambda call: handle(run, call)

        return operation._replace(prepare=prepare)

    operations = load(backend).OPERATIONS
    forget_plans()
    try:
        wrapped = {name: wrap(operations[name]) for name in names or operations}
        with mock.patch.dict(operations, wrapped), no_replays():
            yield
    finally:
        forget_plans()


@contextmanager
def spy_on(backend):
    """Give a list that collects the call records a back end receives."""
    calls = []

    def record(run, call):
        calls.append(call)
        return run(call)

    with intercept(backend, record):
        yield calls


class Load(NamedTuple):
    """The arguments of the CPU back end's ``load_kernel``."""

    name: str
    acc_dtype: str
    stored: str | None = None
    extras: bool = False


@contextmanager
def spy_on_loads(*planners):
    """Give a list that collects the CPU kernels which these planners ask for."""
    real = import_module("portakern_numba.runtime.loading").load_kernel
    loads = []

    def record(*arguments, **options):
        loads.append(Load(*arguments, **options))
        return real(*arguments, **options)

    forget_plans()
    with ExitStack() as stack:
        for planner in planners:
            module = import_module(f"portakern_numba.launch.{planner}")
            stack.enter_context(mock.patch.object(module, "load_kernel", record))
        yield loads
