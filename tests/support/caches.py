"""Put keys and values into pages and into 8 bits."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support import cases

EIGHT_BITS = {"int8": np.int8, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}


class Cache(NamedTuple):
    """Its arrays are ``"bhsd"``."""

    k: np.ndarray
    v: np.ndarray
    k_scale: np.ndarray | float | None = None
    v_scale: np.ndarray | float | None = None
    block_table: np.ndarray | None = None

    def arguments(self, layout="bhsd"):
        """Return k, v and the options that go with them."""

        def scale(x):
            is_array = isinstance(x, np.ndarray) and x.ndim
            return cases.in_layout(x[..., None], layout)[..., 0] if is_array else x

        k, v = (cases.in_layout(x, layout) for x in (self.k, self.v))
        options = {"k_scale": scale(self.k_scale), "v_scale": scale(self.v_scale)}
        options |= {"block_table": self.block_table, "layout": layout}
        return k, v, {name: x for name, x in options.items() if x is not None}


def stored(rng, shape, dtype, whole=False):
    """Draw k or v, and its scales if it has 8 bits. `whole` keeps sums exact."""
    if dtype not in EIGHT_BITS:
        return (cases.whole if whole else cases.normal)(rng, shape, dtype), None
    if whole:
        scales = rng.choice(np.float32([-2, -1, 0.5, 1, 2]), shape[:-1])
        return cases.whole(rng, shape, "float32").astype(EIGHT_BITS[dtype]), scales
    values = np.clip(np.rint(rng.standard_normal(shape) * 40), -128, 127)
    scales = rng.uniform(0.01, 0.04, shape[:-1]) * rng.choice([-1, 1], shape[:-1])
    return values.astype(EIGHT_BITS[dtype]), scales.astype(np.float32)


def contiguous(rng, shape, dtype="float32", whole=False):
    (k, k_scale), (v, v_scale) = (
        stored(rng, x, dtype, whole) for x in shape.arrays()[2:]
    )
    return Cache(k, v, k_scale, v_scale)


def paged(rng, shape, page_size, dtype="float32", whole=False, holes=0.0):
    """Rows share some pages, and some are unused. `kv_len` is rounded up to pages."""
    entries = -(-shape.kv_len // page_size)
    pages = int(np.prod(shape.batch)) * entries + 2
    pool = contiguous(
        rng, shape._replace(batch=(pages,), kv_len=page_size), dtype, whole
    )
    table = rng.integers(pages, size=(*shape.batch, entries), dtype=np.int32)
    table[rng.random(table.shape) < holes] = rng.choice([-1, -7, -(2**31)])
    return pool._replace(block_table=table)


def poisoned(cache, seen):
    """Put NaN wherever it fits, outside the keys of `seen`, ``(*batch, kv_len)``."""
    unused = ~seen
    if cache.block_table is not None:
        pages, _, page_size, _ = cache.k.shape
        unused = np.ones((pages, page_size), bool)
        page = np.repeat(cache.block_table, page_size, -1)
        row = np.broadcast_to(np.arange(page.shape[-1]) % page_size, page.shape)
        unused[page[seen & (page >= 0)], row[seen & (page >= 0)]] = False

    def spoil(array, trailing):
        if not isinstance(array, np.ndarray):
            return array
        array = array.copy()
        where = unused[(..., None, slice(None), *[None] * trailing)]
        array[np.broadcast_to(where, array.shape)] = (
            -128 if array.dtype == np.int8 else np.nan
        )
        return array

    k, v, k_scale, v_scale, table = cache
    return Cache(spoil(k, 1), spoil(v, 1), spoil(k_scale, 0), spoil(v_scale, 0), table)


def awkward_rows(rng, dtype="float32", subnormals=True):
    """Draw rows for `quantize`: of every magnitude, with ties, zeros and NaN."""
    info = ml_dtypes.finfo(dtype)
    lowest = info.minexp - info.nmant if subnormals else max(info.minexp, -90)
    exponents = np.linspace(lowest, min(info.maxexp, 140) - 1, 300)
    rows = rng.uniform(0.01, 1, (300, 24)) * rng.choice([-1, 1], (300, 24))
    rows *= np.exp2(exponents)[:, None]
    halves = np.arange(-11, 12) + 0.5
    ties = [[127, *halves], [448, *2 * halves + 20], [448, *halves / 512]]
    rows[:9] = np.concatenate([np.multiply(ties, scale) for scale in (1, 3, 7)])
    rows[9], rows[10], rows[11, 5], rows[12, -1] = 0, -0.0, np.nan, -np.inf
    rows[13, 0], rows[14, 3], rows[15, :2] = float(info.max), float(info.min), -0.0
    return rows.astype(dtype)


def assert_same_bits(results, expected):
    """Compare two results of `quantize`."""
    (values, scale), (wanted, wanted_scale) = results, expected
    assert values.dtype == wanted.dtype
    np.testing.assert_array_equal(values.view("u1"), wanted.view("u1"), strict=True)
    np.testing.assert_array_equal(scale, wanted_scale, strict=True)
