"""`rope_tables` and `axial_rope_tables`, in every array library."""

import math

import array_api_strict
import dask.array as da
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import portakern as pk


def formula(positions, dim, base=10000.0):
    angles = [[p * base ** (-i / dim) for i in range(0, dim, 2)] for p in positions]
    return [np.vectorize(wave)(angles) for wave in (math.cos, math.sin)]


def test_far_and_fractional_positions_are_accurate():
    positions = [0, 1, -3, 0.5, 65536, 65537, 2**24 + 1]
    tables = pk.rope_tables(positions, 64, base=500000)
    assert tables[0].dtype == tables[1].dtype == np.float32
    np.testing.assert_allclose(tables, formula(positions, 64, 500000), 0, 1e-7)


@pytest.mark.parametrize(
    ("positions", "dim", "shape"),
    [
        (5, 8, (5, 4)),
        (np.int64(5), 8, (5, 4)),
        (np.array(5), 8, (4,)),
        (0, 8, (0, 4)),
        (3, 0, (3, 0)),
        ([], 8, (0, 4)),
        (range(2, 9), 2, (7, 1)),
        (np.ones((2, 3), ">u2"), 8, (2, 3, 4)),
        (np.ones(3, ml_dtypes.bfloat16), 8, (3, 4)),
    ],
)
def test_the_result_adds_one_axis(positions, dim, shape):
    assert [table.shape for table in pk.rope_tables(positions, dim)] == [shape] * 2


@pytest.mark.parametrize(
    "dtype", ["bfloat16", ml_dtypes.bfloat16, np.float16, np.dtype("f8"), float]
)
def test_tables_are_rounded_from_float64(dtype):
    cos, _ = pk.rope_tables(300, 8, dtype=dtype)
    assert cos.dtype == np.dtype(dtype)
    exact = formula(range(300), 8)[0]
    np.testing.assert_allclose(
        cos.astype(float), exact, 0, max(float(ml_dtypes.finfo(dtype).eps) / 2, 1e-13)
    )


@pytest.mark.parametrize(
    ("xp", "dtype"),
    [
        (torch, torch.float64),
        (torch, torch.bfloat16),
        (jnp, jnp.bfloat16),
        (da, np.float16),
        (array_api_strict, array_api_strict.float64),
    ],
)
def test_tables_follow_like_and_else_positions(xp, dtype):
    positions = xp.arange(5)
    for tables in (pk.rope_tables(positions, 8), pk.rope_tables(5, 8, like=positions)):
        for table, wanted in zip(tables, formula(range(5), 8), strict=True):
            assert type(table) is type(positions)
            np.testing.assert_allclose(np.asarray(table), wanted, 0, 1e-7)
    assert pk.rope_tables(positions, 8, dtype=dtype)[0].dtype == dtype
    assert type(pk.rope_tables(positions, 8, like=np.ones(1))[0]) is np.ndarray


def test_tables_keep_the_device():
    device = array_api_strict.Device("device1")
    cos, sin = pk.rope_tables(array_api_strict.arange(4, device=device), 8)
    assert cos.device == sin.device == device


def test_a_trace_may_give_like_but_not_positions():
    cos = jax.jit(lambda x: pk.rope_tables(4, 8, like=x)[0])(jnp.ones(1))
    np.testing.assert_array_equal(cos, pk.rope_tables(4, 8)[0])
    with pytest.raises(TypeError, match="outside the trace"):
        jax.jit(lambda positions: pk.rope_tables(positions, 8))(jnp.arange(4))


def test_a_dtype_that_the_library_lacks_is_refused():
    with pytest.raises(TypeError, match="dtype must be one that"):
        pk.rope_tables(4, 8, dtype="float16", like=array_api_strict.ones(1))


@pytest.mark.parametrize("dims", [(44, 42, 42), [16, 56, 56], np.array([0, 2, 4])])
def test_axial_tables_put_the_axes_side_by_side(dims):
    coords = np.moveaxis(np.indices((2, 3, 4)), 0, -1)
    parts = [pk.rope_tables(coords[..., i], dims[i], base=256) for i in range(3)]
    np.testing.assert_array_equal(
        pk.axial_rope_tables(coords, dims, base=256), np.concatenate(parts, axis=-1)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"positions": -1}, ValueError, "positions"),
        ({"positions": 4.0}, TypeError, "positions"),
        ({"positions": True}, TypeError, "positions"),
        ({"positions": [1j]}, TypeError, "integers or floats"),
        ({"positions": [np.nan]}, ValueError, "finite"),
        ({"positions": np.ma.array([1])}, TypeError, "masked"),
        ({"dim": 7}, ValueError, "dim must be even"),
        ({"dim": 8.0}, TypeError, "dim must be an int"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"base": np.inf}, ValueError, "base must be finite"),
        ({"dtype": np.int32}, TypeError, "dtype"),
        ({"dtype": "half precision"}, TypeError, "dtype"),
        ({"like": [1.0]}, TypeError, "like must be an array"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        pk.rope_tables(**{"positions": 4, "dim": 8} | changes)


@pytest.mark.parametrize(
    ("coords", "dims", "error", "message"),
    [
        (np.ones((3, 5)), (2, 2, 2), ValueError, "coords must have shape"),
        (np.ones((5, 0)), (), ValueError, "coords must have shape"),
        (np.ones((5, 2)), (2, 3), ValueError, r"dims\[1\] must be even"),
        (np.ones((5, 2)), 4, TypeError, "dims must be a list"),
        (5, (2,), TypeError, "coords must be an array"),
    ],
)
def test_bad_axial_arguments_are_named(coords, dims, error, message):
    with pytest.raises(error, match=message):
        pk.axial_rope_tables(coords, dims)
