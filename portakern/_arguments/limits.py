"""Refuse sizes that would overflow a kernel's arithmetic, or never finish.

A broadcast array has any size at no cost, so memory is no bound on them.
"""

import math
import warnings
from typing import Any

import numpy as np

from portakern._contract.calls import Call, KeyedCall, Result, RopeCall
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, destinations, replace
from portakern._contract.key_range import band_of, bounds_of, ranges_on_host
from portakern._contract.lists import is_sparse
from portakern._dispatch import _caller_level
from portakern._libraries import Library, is_symbolic
from portakern._libraries.base import is_compiling
from portakern._plans.tape import apply
from portakern._portable.blocks import WORTH_RESERVING, keys_listed

# Each is a power of two, given by its exponent.
HEAD_SIZE = 24
HEADS = 32
SLOTS = 32
PACKED = 32
GRID = 30
NEIGHBORS = 32
ELEMENTS = 56
KEYS_SEEN = 36
WORK = 62
_LONG_WORK = 47

_LONGEST_SHARED = 2**31 - 1  # A plan may be run again with any kv_len up to this.
# Smaller sizes take about as long as these.
_FEWEST_ROWS, _FEWEST_KEYS, _FEWEST_CHANNELS = 8, 64, 64
_TILE_QUERIES = 256  # Kernels may walk all the keys between their ranges.


def check_size(name: str, what: str, size: Any, limit: int, cure: str = "") -> None:
    if not is_symbolic(size, may_guard=True) and size > 2**limit:
        raise ValueError(
            f"{name} must have at most 2**{limit} {what}, got {size}{cure}"
        )


def check_product(name: str, what: str, *sizes: Any) -> None:
    if not any(is_symbolic(size) for size in sizes):
        check_size(name, what, math.prod(sizes), ELEMENTS)


def check_axes(name: str, shape: tuple[int, ...]) -> None:
    """Check an array of ``(*batch, heads, seq, dim)``."""
    heads, length, dim = shape[-3:]
    check_size(name, "channels in a head", dim, HEAD_SIZE)
    check_size(name, "heads", heads, HEADS)
    check_product(name, "tokens", length)


def check_call(call: Call, library: Library, backend: str | None, count: int) -> None:
    """Check the products of a call's sizes.

    Only a large call's plan gets a step for this, since ``kv_len`` may yet grow.
    """
    results = call.results[:count]
    for result in results:
        check_product("the result", "elements", *result.shape)
    sizes = [*call.q.shape, *(size for result in results for size in result.shape)]
    if not isinstance(call, RopeCall):
        sizes += *call.kv.k.shape, keys_listed(call)
    if is_compiling() or any(is_symbolic(size) for size in sizes):
        return

    largest = max(math.prod(result.shape) for result in results)
    if largest > WORTH_RESERVING and all(out is None for out in destinations(call)):
        apply(_reserve, library, call.q, results)
    if isinstance(call, RopeCall) or largest == 0:
        return
    per_key, keys = _work_per_key(call), keys_listed(call)
    harmless = min(2**_LONG_WORK // per_key, 2**KEYS_SEEN)
    harmless = harmless if harmless >= _FEWEST_KEYS else -1
    if not is_sparse(call):
        keys = max(keys, _LONGEST_SHARED)
    elif call.k_block is not None:
        keys = call.indices.shape[-1] * call.k_block
    if keys > harmless:
        apply(_check_work, call, library, backend, per_key, harmless)


def _reserve(library: Library, q: Array, results: list[Result]) -> None:
    """Fail now if a result cannot fit. Made in parts, it would fill memory first."""
    if library.host_view(q) is not None:
        for result in results:
            np.empty(result.shape, np.int16)


def _work_per_key(call: KeyedCall) -> int:
    *batch, q_heads, q_len, dim = call.q.shape
    rows = max(q_heads * q_len, call.kv.kv_heads * _FEWEST_ROWS)
    channels = dim + (0 if call.kv.v is None else call.kv.value_dim)
    return max(1, int(math.prod(batch) * rows * max(channels, _FEWEST_CHANNELS)))


def _check_work(
    call: KeyedCall, library: Library, backend: str | None, per_key: int, harmless: int
) -> None:
    most = mean = keys_listed(call)
    if most > harmless and not is_sparse(call):
        most = mean = band_of(call).width
    if most <= harmless:
        return
    on_host, keys = library.host_view(call.q) is not None, call.scoring.keys
    bounds = {n: x for n, x in arrays_of(call).items() if n in keys._fields}
    bounds = {} if is_sparse(call) else bounds  # Every slot is read.
    if bounds and backend != "portable":  # It skips keys by the numbers alone.
        if not on_host:
            return  # They may rule out every key, and reading them would stall.
        views = {name: library.host_view(array) for name, array in bounds.items()}
        if any(view is None for view in views.values()):
            return
        most, mean = _count_keys(replace(call, **views))

    cure = "; narrow them with window or key_range"
    if is_sparse(call):
        cure = "; list fewer"
    if bounds and backend == "portable":
        cure += ", in which this back end counts only ints"
    check_size("a query", "keys in range", most, KEYS_SEEN, cure)
    work = per_key * max(mean, _FEWEST_KEYS)
    sizes = f"for {math.prod(call.q.shape[:-1]):,} queries of {mean:,} keys each"
    check_size("a call", "multiply-adds", work, WORK, f", {sizes}; split it")
    if on_host and work > 2**_LONG_WORK:
        warnings.warn(
            f"{call.name} needs about {work:.0e} multiply-adds, {sizes}, which may "
            "take hours on a CPU",
            RuntimeWarning,
            stacklevel=_caller_level(),
        )


def _count_keys(call: KeyedCall) -> tuple[int, int]:
    """Return the most and the mean of the keys that a tile of queries walks."""
    q_len = call.q.shape[-2]
    start, stop = ranges_on_host(band_of(call), slice(0, q_len), *bounds_of(call))
    seeing, tiles = start < stop, np.arange(0, q_len, _TILE_QUERIES)
    first = np.minimum.reduceat(np.where(seeing, start, call.kv.kv_len), tiles, -1)
    last = np.maximum.reduceat(np.where(seeing, stop, 0), tiles, -1)
    counts = np.maximum(last - first, 0)
    return int(counts.max(initial=0)), int(counts.sum(dtype=float) / (counts.size or 1))
