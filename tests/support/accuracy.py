"""The accuracy that the library promises, measured row by row."""

import numpy as np

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
GRADIENT_FACTOR = 3


def tolerance(target, *dtypes):
    """Return the tolerance of the coarsest dtype. `target` may be None."""
    table = TOLERANCES | ({"float32": target.float32_tolerance} if target else {})
    return max(table[np.dtype(dtype).name] for dtype in dtypes)


def sum_dtype(dtype):
    return np.dtype("float64" if dtype == np.float64 else "float32")


def typical_norm(array):
    """Return the root-mean-square norm of the rows."""
    return np.sqrt(np.sum(array * array) / max(np.prod(array.shape[:-1]), 1))


def assert_rows_close(actual, expected, limit, floor=0.0):
    """Judge each row's error against its own norm or a typical one, if that is more."""
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    norms = np.linalg.norm(expected, axis=-1)
    allowed = limit * np.maximum(norms, max(typical_norm(expected), floor))
    wrong = np.argwhere(~(errors <= allowed))
    if len(wrong):
        row = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {errors.size} rows are wrong. The first, {row}, is off "
            f"by {errors[row]:.3g} where {allowed[row]:.3g} is allowed:\n"
            f"{actual[row]}\ninstead of\n{expected[row]}"
        )


def assert_lse_close(actual, expected, limit):
    """An absolute error in lse is a relative one in the sum. Infinities must match."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, limit, limit, equal_nan=False)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(x.astype(np.float64) for x in (actual, expected)))
