"""Run each test that asks for ``target`` on every back end.

``-k numba`` picks one. Tests marked ``frameworks`` also run on PyTorch tensors and
JAX arrays.
"""

import gc
import os
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
from _pytest import runner

pytest.register_assert_rewrite("tests.support.accuracy", "tests.support.checks")

from portakern._contract.shelter import with_room  # noqa: E402
from tests.backends.cupy import targets as cupy_targets  # noqa: E402
from tests.backends.nki import targets as nki_targets  # noqa: E402
from tests.support import targets  # noqa: E402

OPENERS = {
    name: module.open_target
    for module in (targets, cupy_targets, nki_targets)
    for name in module.NAMES
}
# At the default, looking for cycles takes a fifth of the time to import a framework.
GC_THRESHOLD = 20_000


def pytest_configure(config):
    config.addinivalue_line("markers", "frameworks: also run on PyTorch and JAX")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Or every search for cycles would walk the frameworks, and all the tests.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()


# Importing and tracing make calls as deep as a compiler's.
def pytest_make_collect_report(collector):
    return with_room(partial(runner.pytest_make_collect_report, collector))


def pytest_runtest_protocol(item, nextitem):
    return with_room(partial(runner.pytest_runtest_protocol, item, nextitem))


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        names = list(OPENERS)
        if metafunc.definition.get_closest_marker("frameworks"):
            names += targets.FRAMEWORKS
        metafunc.parametrize("target", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def target(request):
    with OPENERS.get(request.param, targets.open_target)(request.param) as opened:
        yield opened


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def python(request):
    """Run a script in a new interpreter, and return its output."""

    def run(script, **variables):
        path = os.pathsep.join(map(str, request.config.getini("pythonpath")))
        prelude = f"__import__('gc').set_threshold({GC_THRESHOLD})\n"
        done = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(script)],
            env=os.environ | {"PYTHONPATH": path} | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
