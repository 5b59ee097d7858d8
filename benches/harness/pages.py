"""Cut a contiguous cache into pages, and scatter them over a pool."""

import numpy as np

from benches.harness.workload import Array

PAGE_SIZE = 16


def count_pages(keys: int | Array) -> Array:
    return np.asarray(-(-keys // PAGE_SIZE))


def shuffled_table(batch: int, kv_len: int) -> Array:
    """Give every row pages of its own, in no order."""
    pages = batch * int(count_pages(kv_len))
    order = np.random.default_rng(0).permutation(pages)
    return order.astype(np.int32).reshape(batch, -1)


def scatter(cache: Array, table: Array, layout: str) -> Array:
    """Return the pool, contiguous in `layout`, of a "bhsd" cache."""
    batch, heads, kv_len, dim = cache.shape
    padded = np.pad(cache, [(0, 0), (0, 0), (0, -kv_len % PAGE_SIZE), (0, 0)])
    pages = padded.reshape(batch, heads, -1, PAGE_SIZE, dim).swapaxes(1, 2)
    pages = pages.swapaxes(2, 3) if layout == "bshd" else pages
    pool = np.empty((table.size, *pages.shape[2:]), cache.dtype)
    pool[table] = pages
    return pool
