"""The kernels' conversions and elementary functions, seen through public calls."""

import ml_dtypes
import numpy as np

import portakern as pk
from tests.support.accuracy import assert_same

HALVES = ("float16", "bfloat16")


def _every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def _converted(values, dtype):
    """Rotating the pair (1, 0) gives back the cosine, in the pair's dtype."""
    pairs = np.zeros((values.size // 32, 64), dtype)
    pairs[:, :32] = 1
    cos = values.reshape(-1, 32)
    tables = cos, np.zeros_like(cos)
    converted = pk.rope(pairs, *tables, backend="numba")[:, :32].ravel()
    # Interleaved pairs are rounded by other code.
    pairs[:] = np.tile([1, 0], 32)
    interleaved = pk.rope(pairs, *tables, interleaved=True, backend="numba")
    _assert_identical(interleaved[:, ::2].ravel(), converted)
    return converted


def _assert_identical(actual, expected):
    with np.errstate(invalid="ignore"):  # Some of the NaNs signal.
        assert_same(actual, expected)
        numbers = ~np.isnan(expected)
    assert actual[numbers].tobytes() == expected[numbers].tobytes(), "signs of zero"


def check_widening(dtype):
    values = _every_value(dtype)
    with np.errstate(invalid="ignore"):
        expected = values.astype(np.float32)
    _assert_identical(_converted(values, "float32"), expected)


def check_rounding(dtype):
    """Try each value, each midpoint between two, and the floats beside those."""
    with np.errstate(all="ignore"):
        exact = _every_value(dtype).astype(np.float64)
        grid = np.unique(exact[np.isfinite(exact)])
        beyond = 2.0 ** ml_dtypes.finfo(dtype).maxexp
        grid = np.concatenate([[-beyond], grid, [beyond]])
        centres = np.concatenate([exact, (grid[1:] + grid[:-1]) / 2]).astype(np.float32)
        beside = [np.nextafter(centres, np.float32(side)) for side in (-np.inf, np.inf)]
        any_bits = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32)
        values = np.concatenate([centres, *beside, any_bits.view(np.float32)])
        values = np.resize(values, values.size + -values.size % 32)
        expected = values.astype(dtype)
    _assert_identical(_converted(values, dtype), expected)


def check_exp(dtype):
    """With logits of 0 and x, the two weights are in the ratio ``exp(x)``."""
    lowest, limit = {"float32": (-68, 1e-6), "float64": (-650, 1e-13)}[dtype]
    x = -np.concatenate([np.linspace(0, -lowest, 20_000), np.geomspace(1e-12, 1, 999)])
    q, k = x.astype(dtype)[:, None], np.array([[0], [1]], dtype)
    out = pk.attention(q, k, np.eye(2, dtype=dtype), scale=1, backend="numba")
    ratio, x = out[:, 1].astype(float) / out[:, 0], q[:, 0].astype(float)
    # Rounding x itself would cost this much more.
    allowed = limit + np.finfo(dtype).eps * -x
    assert np.all(abs(ratio / np.exp(x) - 1) <= allowed)
    assert ratio[0] == 1


def check_tanh(dtype):
    """With one key, ``lse`` is the capped logit."""
    size = np.concatenate([np.geomspace(1e-30, 1e30, 5000), np.linspace(0, 20, 20_000)])
    q = np.concatenate([size, -size]).astype(dtype)[:, None]
    one = np.ones((1, 1), dtype)
    options = {"scale": 1, "softcap": 1, "return_lse": True, "backend": "numba"}
    _, lse = pk.attention(q, one, one, **options)
    limit = {"float32": 2e-6, "float64": 1e-13}[dtype]
    np.testing.assert_allclose(lse, np.tanh(q[:, 0].astype(float)), limit, 0)
