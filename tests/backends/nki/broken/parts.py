"""The list of broken kernels, and shorthand for writing them."""

import pytest

from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl

BROKEN = []


def breaks(rule, message, **settings):
    """Register a kernel body. It is given a (128, 512) float32 tensor of ones."""

    def register(body):
        BROKEN.append(pytest.param(body, rule, message, settings, id=body.__name__))

    return register


def tile(*shape, dtype=nl.float32, buffer=nl.sbuf, value=1):
    made = nl.ndarray(shape, dtype, buffer)
    nisa.memset(dst=made, value=int(value) if "int" in dtype else float(value))
    return made


def psum(*shape, dtype=nl.float32):
    return tile(*shape, dtype=dtype, buffer=nl.psum)


def add(dst, first, second):
    nisa.tensor_tensor(dst=dst, data1=first, data2=second, op=nl.add)


def matmul(dst, stationary, moving, accumulate=False):
    nisa.nc_matmul(dst=dst, stationary=stationary, moving=moving, accumulate=accumulate)


def select(data, **options):
    bound = tile(data.shape[0], 1)
    comparisons = {"comp_op0": nl.greater_equal, "comp_op1": nl.less}
    nisa.range_select(
        dst=data,
        on_true_tile=data,
        bound0=bound,
        bound1=bound,
        **comparisons,
        **options,
    )


def use_together(tiles):
    for each in tiles:
        nisa.tensor_copy(dst=each, src=each)
