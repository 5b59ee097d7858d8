"""Read a block of keys and values: follow the table, widen, and scale."""

from collections.abc import Callable
from math import nan
from typing import NamedTuple

import numpy as np
from array_api_compat import is_jax_array

from portakern._contract.calls import KeyValues
from portakern._contract.dtypes import Array, dtype_name
from portakern._portable.blocks import Workspace, take


class Fetched(NamedTuple):
    k: Array  # (rows, kv_heads, keys, dim), in the accumulation dtype
    v: Array | None
    held: Array | None  # (rows, kv_heads or 1, keys): False where there is no page


def fetch_run(
    space: Workspace, kv: KeyValues, rows: slice, kv_heads: slice, run: slice
) -> Fetched:
    if kv.block_table is not None:
        return fetch_keys(space, kv, rows, kv_heads, space.arange(run)[None, None, :])
    return _scaled(space, kv, lambda array: take(array, rows, kv_heads, run))


def fetch_keys(
    space: Workspace, kv: KeyValues, rows: slice, kv_heads: slice, keys: Array
) -> Fetched:
    """`keys`, of shape ``(rows or 1, kv_heads or 1, n)``, lie in ``[0, kv_len)``."""
    xp = space.xp
    if not (kv.is_cache or kv.is_empty):
        # Unlike that of indexing, PyTorch's gradient of this is repeatable.
        k, v = (take(x, rows, kv_heads) for x in (kv.k, kv.v))
        k, v = (xp.take_along_axis(x, keys[..., None], axis=2) for x in (k, v))
        return Fetched(space.widen(k), space.widen(v), None)
    row, head = space.arange(rows)[:, None, None], space.arange(kv_heads)[None, :, None]
    if kv.block_table is None:
        return _scaled(space, kv, lambda array: _gather(space, array, row, head, keys))

    pages, page_size = kv.k.shape[0], max(kv.k.shape[2], 1)
    page = _gather(space, kv.block_table, row, keys // page_size)
    held = xp.broadcast_to(page >= 0, (row.shape[0], *page.shape[1:]))
    is_bad = page >= pages
    page = xp.astype(xp.where(held & ~is_bad, page, 0), row.dtype)
    k, v, _ = _scaled(
        space, kv, lambda array: _gather(space, array, page, head, keys % page_size)
    )
    v = None if v is None else xp.where(is_bad[..., None], 0.0, v)
    return Fetched(xp.where(is_bad[..., None], nan, k), v, held)


def _scaled(space: Workspace, kv: KeyValues, read: Callable[[Array], Array]) -> Fetched:
    def product(array: Array, scale: Array | None, factor: float | None) -> Array:
        rows = _widened(space, array, read)
        if scale is None:
            return rows if factor is None else rows * factor
        column = space.widen(read(scale))[..., None]
        if dtype_name(array) == "int8":
            return rows * column
        # In a product, a hidden NaN would reach the scale's gradient.
        xp, is_nan = space.xp, space.xp.isnan(rows)
        return xp.where(is_nan, nan, xp.where(is_nan, 0.0, rows) * column)

    v = None if kv.v is None else product(kv.v, kv.v_scale, kv.v_factor)
    return Fetched(product(kv.k, kv.k_scale, kv.k_factor), v, None)


def _widened(space: Workspace, array: Array, read: Callable[[Array], Array]) -> Array:
    is_numpys = isinstance(array.dtype, np.dtype) and not is_jax_array(array)
    if not (is_numpys and dtype_name(array) == "float8_e4m3fn"):
        return space.widen(read(array))
    # NumPy's cast is no faster than this table, and CuPy can only view float8.
    xp, values = space.xp, np.arange(256, dtype=np.uint8).view(array.dtype)
    table = xp.asarray(values.astype(space.dtype), device=space.device)
    return table[xp.astype(read(array.view(np.uint8)), xp.int32)]


def _gather(space: Workspace, array: Array, *indices: Array) -> Array:
    """Index leading axes, where size 1 broadcasts. Nothing else is copied."""
    sizes = zip(indices, array.shape, strict=False)
    indices = tuple([index * 0 if size == 1 else index for index, size in sizes])
    if array.ndim > len(indices):  # The standard mixes no slices with arrays.
        channels = space.arange(slice(0, array.shape[-1]))
        indices = *(index[..., None] for index in indices), channels
    if 0 in array.shape:
        return space.full(space.xp.broadcast_arrays(*indices)[0].shape, 0.0)
    return array[indices]
