"""Kernels that AWS documents, but that do what its own kernels do not."""

import numpy as np

from tests.backends.nki.broken.parts import breaks, matmul, psum, tile
from tests.backends.nki.model import Rule
from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl


def risks(message, **settings):
    return breaks(Rule.CAUTION, message, cautious=True, **settings)


def copied(x, name, by_this_core=True):
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name=name)
    if by_this_core:
        nisa.dma_copy(dst=result, src=x)
    return result


@risks("positional operands")
def positional_operands(x):
    nisa.tensor_copy(tile(4, 4), tile(4, 4))


@risks("must be explicit")
def accumulation_left_to_the_default(x):
    total = nl.ndarray((4, 4), nl.float32, nl.psum)
    matmul(total, tile(4, 4), tile(4, 4), accumulate=None)


@risks("unequal shapes")
def dma_that_reshapes(x):
    nisa.dma_copy(dst=tile(128, 2, 256), src=x)


@risks("NaN as a constant")
def nan_set(x):
    tile(4, 4, value=np.nan)


@risks("NaN as a constant")
def nan_added(x):
    nisa.tensor_scalar(dst=tile(4, 4), data=tile(4, 4), op0=nl.add, operand0=np.nan)


@risks("bit operator on PSUM")
def bits_of_psum(x):
    raw, bits = psum(4, 4).view(nl.int32), tile(4, 4, dtype=nl.int32)
    nisa.tensor_tensor(dst=raw, data1=raw, data2=bits, op=nl.bitwise_and)


@risks("on a broadcast view")
def bits_of_a_column(x):
    raw, bits = tile(4, 4, dtype=nl.int32), tile(4, 1, dtype=nl.int32).broadcast(1, 4)
    nisa.tensor_tensor(dst=raw, data1=raw, data2=bits, op=nl.bitwise_and)


@risks("broadcast predicate")
def predicate_of_a_column(x):
    predicate = tile(4, 1, dtype=nl.uint8).broadcast(1, 4)
    nisa.tensor_copy_predicated(dst=tile(4, 4), src=0.0, predicate=predicate)


@risks("no name")
def unnamed_result(x):
    return copied(x, "")


@risks("allocated late")
def result_allocated_after_work(x):
    tile(4, 4)
    return copied(x, "out")


@risks("no store", cores=2)
def idle_core(x):
    return copied(x, "out", by_this_core=nl.program_id(axis=0) == 0)
