"""What the kernels' language takes from Python means what it does there."""

import ctypes
import sys
from itertools import product
from math import nan

import pytest

from portakern_numba.runtime import loading
from portakern_numba.simd import inline, routine

__all__ = ["extremes", "members", "no_step", "overloaded", "unordered", "variables"]

START = 8


def extremes(a, b):
    return 100 * min(a, b, 1) + max(a, b) + max(a > b, 0)


def unordered(a, b):
    return (max(a * 1.0, nan) == a) + 2 * (min(nan, b * 1.0) == b)


@routine
def _swapped(pair):
    return pair[-1], pair[0] > 0, pair[0]


def members(a, b):
    mixed = _swapped((a, b))
    return 100 * mixed[0] + 10 * mixed[1] + mixed[-1] + (a, b)[a & 1]


def variables(a, b):
    width = START
    while width > max(a, 0):
        width >>= 1
    quotient, rest = divmod(a, 5)
    return 1000 * width + 100 * quotient + 10 * rest + b // 2


@inline
def _steps(stop, step):
    count = 0
    for _ in range(0, stop, step):
        count += 1
    return count


def no_step(a, b):
    return _steps(a, b)


def overloaded(a, b):
    """Numba compiles these apart."""
    return int(a > b) + sum((a, b))


@pytest.fixture(scope="module")
def compiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            sys.modules, "portakern_numba.kernels.samples", sys.modules[__name__]
        )
        addresses = loading._link(loading._compile("samples"), tuple(__all__))
    kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)
    return {name: kind(address) for name, address in addresses.items()}


@pytest.mark.parametrize(
    "function", [extremes, unordered, members, variables, overloaded]
)
def test_a_function_gives_what_python_does(compiled, function):
    for pair in product((-7, -1, 0, 2, 9), repeat=2):
        assert compiled[function.__name__](*pair) == function(*pair), pair


def test_a_range_with_no_step_ends_its_function(compiled):
    assert [compiled["no_step"](7, step) for step in (2, -1, 0)] == [4, 0, 0]


def test_a_program_may_use_numba_before_and_after(python, tmp_path):
    script = """
        import numba, numpy as np
        from tests.backends.numba.calls import check_rope

        def use_numba():
            print(numba.njit(lambda x: max(x.sum(), x.shape[0]))(np.ones(3) * 2))

        use_numba()
        check_rope()
        use_numba()
    """
    assert python(script, PORTAKERN_CACHE_DIR=str(tmp_path)).split() == ["6.0"] * 2
