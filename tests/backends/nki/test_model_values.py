"""The model computes what AWS documents, errors and roundings included."""

import numpy as np
import pytest

from tests.backends.nki import model
from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl


def compute(step, values, dtype=nl.float32, shape=None, **settings):
    """Load a tile, have ``step(dst, tile)`` fill another, and return that."""
    values = np.atleast_2d(np.asarray(values, np.float32))

    def kernel(x):
        data, dst = nl.ndarray(x.shape, x.dtype), nl.ndarray(shape or x.shape, dtype)
        nisa.dma_copy(dst=data, src=x)
        step(dst, data)
        result = nl.ndarray(dst.shape, dtype, nl.shared_hbm)
        nisa.dma_copy(dst=result, src=dst)
        return result

    with model.running(cores=1, **settings):
        return model.jit(kernel)(values).squeeze()


def copy(dst, data):
    nisa.tensor_copy(dst=dst, src=data)


def test_every_instruction_rounds_to_its_destination():
    def add_one_twice(dst, data):
        nisa.tensor_scalar(dst=dst, data=data, op0=nl.add, operand0=1.0)
        nisa.tensor_scalar(dst=dst, data=dst, op0=nl.add, operand0=1.0)

    assert compute(add_one_twice, [254, 256], nl.bfloat16).tolist() == [256, 256]


def test_one_instruction_rounds_once():
    def add_two_ones(dst, data):
        nisa.tensor_scalar(
            dst=dst, data=data, op0=nl.add, operand0=1.0, op1=nl.add, operand1=1.0
        )

    assert compute(add_two_ones, [254, 256], nl.bfloat16).tolist() == [256, 258]


def test_integers_round_to_even_and_saturate():
    result = compute(copy, [0.5, 1.5, 2.5, 1e10, -1e10], nl.int32)
    assert result.tolist() == [0, 2, 2, 2**31 - 1, -(2**31)]


@pytest.mark.parametrize("dtype", [nl.int32, nl.uint32])
def test_integers_are_copied_through_float32(dtype):
    def count(dst, data):
        exact = nl.ndarray(dst.shape, nl.int32)
        nisa.iota(dst=exact, pattern=[[1, 2]], offset=2**24)
        copy(dst, exact)

    assert compute(count, [0, 0], dtype).tolist() == [2**24, 2**24]


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        (nl.exp, np.exp, 400),
        (nl.log, np.log, 40),
        (nl.rsqrt, lambda x: x**-0.5, 40_000),
    ],
)
def test_activations_have_their_whole_documented_error(op, exact, ulps):
    x = np.linspace(2, 9, 200, dtype=np.float32)
    result = compute(lambda dst, data: nisa.activation(dst=dst, op=op, data=data), x)
    errors = (result / exact(x.astype(np.float64)) - 1) * 2**23
    np.testing.assert_allclose(abs(errors), ulps, atol=4)
    assert 60 < (errors > 0).sum() < 140


@pytest.mark.parametrize("after_cast", [False, True])
def test_row_sums_come_before_or_after_the_cast(after_cast):
    def row_sum(dst, data):
        nisa.activation(
            dst=nl.ndarray(data.shape, nl.bfloat16),
            op=nl.exp,
            data=data,
            reduce_op=nl.add,
            reduce_res=dst,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )

    total = compute(row_sum, [1, 1], shape=(1, 1), sums_after_cast=after_cast)
    assert total == pytest.approx(2 * (2.71875 if after_cast else np.e), rel=6e-5)


@pytest.mark.parametrize(("drops", "expected"), [(False, np.nan), (True, 0)])
def test_maximum_keeps_or_drops_nan(drops, expected):
    def relu(dst, data):
        nisa.tensor_scalar(dst=dst, data=data, op0=nl.maximum, operand0=0.0)

    np.testing.assert_equal(compute(relu, [np.nan], maximum_drops_nan=drops), expected)


ROW = [5, 9, 5, 4, 3, 2, 1, 0, 0, -1]


def top_eight(data):
    top = nl.ndarray((1, 8), nl.float32)
    nisa.max8(dst=top, src=data)
    return top


def test_search_lists_ties_in_ascending_order():
    def find(dst, data):
        nisa.nc_find_index8(dst=dst, data=data, vals=top_eight(data))

    assert compute(find, ROW, nl.uint32, (1, 8)).tolist() == [1, 0, 2, 3, 4, 5, 6, 7]


def test_replacement_takes_one_occurrence_for_each_value():
    def replace(dst, data):
        nisa.nc_match_replace8(dst=dst, data=data, vals=top_eight(data), imm=-7.0)

    assert compute(replace, ROW).tolist() == [-7] * 8 + [0, -1]


def test_matmul_contracts_the_partitions():
    def gram(dst, data):
        total = nl.ndarray((1, 2), nl.float32, nl.psum)
        for again in False, True:
            nisa.nc_matmul(
                dst=total, stationary=data[:, 0], moving=data, accumulate=again
            )
        copy(dst, total)

    assert compute(gram, [[1, 2], [3, 4]], shape=(1, 2)).tolist() == [20, 28]
