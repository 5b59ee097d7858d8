"""What `quantize` gives for NumPy arrays. Other libraries must give the same bits."""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from tests.support.caches import EIGHT_BITS, assert_same_bits, awkward_rows
from tests.support.cases import VIEWS, normal
from tests.support.targets import DTYPES

LIMITS = {"int8": 127, "float8_e4m3fn": 448}
eight_bits = pytest.mark.parametrize("stored", EIGHT_BITS)


def small_blocks(size):
    return mock.patch("portakern._portable.quantize._HOST_BLOCK", size)


@eight_bits
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_value_is_the_nearest(rng, dtype, stored):
    x = awkward_rows(rng, dtype)
    with np.errstate(all="raise"):
        values, scale = pk.quantize(x, stored)
    assert (values.dtype, scale.dtype) == (EIGHT_BITS[stored], np.float32)
    x, values, limit = x.astype(float), values.astype(float), LIMITS[stored]
    largest = abs(x).max(-1)
    fits = largest / limit <= float(np.finfo(np.float32).max)
    assert (np.isnan(scale) == ~fits).all()
    assert ((scale == 0) == (largest == 0)).all()
    assert not values[~(scale > 0)].any()

    x, values, largest, scale = (y[scale > 0] for y in (x, values, largest, scale))
    np.testing.assert_allclose(scale, largest / limit, rtol=2**-22, atol=2**-149)
    assert (abs(values).max(-1)[scale > 2**-140] == limit).all()
    exact = x / scale[:, None]
    choices = np.arange(256, dtype=np.uint8).view(EIGHT_BITS[stored]).astype(float)
    least = np.nanmin(abs(exact[..., None] - choices), -1)
    assert (abs(exact - values) <= least + abs(exact) * 2**-23).all()
    assert abs(exact).max() < limit + 0.5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1, 3])
def test_ties_go_to_even(dtype, scale):
    def rounded(stored, *row):
        x = (np.array([0, *row]) * scale).astype(dtype)
        x[0] = LIMITS[stored] * scale
        values, found = pk.quantize(x, stored)
        assert found == x[0].astype(np.float32) / LIMITS[stored]
        return values[1:].astype(float).tolist()

    if (dtype, scale) != ("bfloat16", 3):  # It cannot hold 381.
        assert rounded("int8", 0.5, 1.5, 2.5, -0.5, -3.5) == [0, 2, 2, 0, -4]
    ties = 17, 19, -432, 2**-10, 3 * 2**-10
    assert rounded("float8_e4m3fn", *ties) == [16, 20, -448, 0, 2**-8]


@eight_bits
def test_the_largest_float32_comes_back_finite(stored):
    x = np.float32([np.finfo(np.float32).min, 1])
    values, scale = pk.quantize(x, stored)
    np.testing.assert_allclose(values.astype(np.float32) * scale, [x[0], 0], 3e-7)


@eight_bits
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_does_not_depend_on_its_neighbours(rng, dtype, stored):
    """Alone, an ordinary row takes a shorter way."""
    x = awkward_rows(rng, dtype)
    apart = zip(*(pk.quantize(row, stored) for row in x), strict=True)
    assert_same_bits([*map(np.stack, apart)], pk.quantize(x, stored))


@eight_bits
@pytest.mark.parametrize("block", [7, 24, 100, 500])
def test_blocks_change_nothing(rng, stored, block):
    x = awkward_rows(rng)[:30].reshape(1, 3, 1, 10, 24)
    expected = pk.quantize(x, stored)
    with small_blocks(block):
        assert_same_bits(pk.quantize(x, stored), expected)


@pytest.mark.parametrize(
    "view", [*VIEWS.values(), lambda x: x.astype(">f4"), np.asfortranarray]
)
def test_any_view(rng, view):
    x = view(normal(rng, (2, 3, 5, 8)))
    before, results = np.array(x, np.float32), pk.quantize(x)
    assert_same_bits(results, pk.quantize(before))
    assert all(type(y) is np.ndarray and y.flags.c_contiguous for y in results)
    assert (x == before).all()


@eight_bits
@pytest.mark.parametrize("shape", [(0,), (1,), (5,), (3, 0), (0, 3), (2, 0, 3), (0, 0)])
def test_any_size(shape, stored):
    values, scale = pk.quantize(np.full(shape, LIMITS[stored], np.float16), stored)
    assert type(scale) is np.ndarray
    expected = np.full(shape[:-1], shape[-1] > 0, np.float32)
    assert_same_bits(
        (values, scale), (np.full(shape, LIMITS[stored], stored), expected)
    )


@pytest.mark.parametrize("shape", [(2, 8192, 128), (2**21,)])
def test_a_large_input_is_not_copied(shape):
    x = np.ones(shape, ml_dtypes.bfloat16)
    tracemalloc.start()
    try:
        values, _ = pk.quantize(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (values == 127).all()
    assert peak < 2.5 * values.nbytes


@eight_bits
@pytest.mark.parametrize("spell", [str, np.str_, np.dtype, EIGHT_BITS.get])
def test_dtype_is_a_name_or_an_object(stored, spell):
    assert pk.quantize(np.ones(2), spell(stored))[0].dtype == EIGHT_BITS[stored]


@pytest.mark.parametrize(
    "dtype", [None, "uint8", "float8", "fp8", np.float16, ml_dtypes.float8_e5m2, 8, []]
)
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match=r"dtype must be one of \['int8', 'float8_e4m"):
        pk.quantize(np.ones(2), dtype)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        ([1.0], TypeError, "x must be an array, got list"),
        (np.ones(2, np.int8), TypeError, "x must be float16.* got int8; cast"),
        (np.ones(2, complex), TypeError, "x must be float16.* got complex128"),
        (np.ma.ones(2), TypeError, "x is a masked array"),
        (np.ones(()), ValueError, r"x must have shape \(\.\.\., dim\), got \(\)"),
        (np.float32(1), ValueError, "x must have shape"),
        (np.broadcast_to(1.0, (2**57,)), ValueError, r"at most 2\*\*56 elements"),
        (np.broadcast_to(1.0, (2**50,)), MemoryError, "allocate"),
        (np.broadcast_to(1.0, (2**45, 32)), MemoryError, "allocate"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input(x, error, words):
    with pytest.raises(error, match=words):
        pk.quantize(x)
