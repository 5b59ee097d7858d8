"""Lower a call's `KeyRange` to its own queries and keys, which both count from 0."""

from typing import Any, NamedTuple

import numpy as np

from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import Array, dtype_name
from portakern._contract.namespaces import namespace_of

FAR = 2**61
"""Kernels clip what they read from index arrays to this, so that no sum overflows."""


class Band(NamedTuple):
    """A key range's numbers. With its arrays, query ``i`` of row ``b`` sees the keys

    * from ``max(i + band_start, start, starts[b, i] - first_key, p + reach_start)``
    * up to ``min(i + band_stop, stop, stops[b, i] - first_key, p + reach_stop)``,

    where ``p = i + q_offsets[b, i]``, and a term drops out if its array is None.
    It stands at key ``i + diagonal + q_offsets[b, i]``, from which ALiBi measures.
    """

    band_start: int  # within [-q_len, kv_len]
    band_stop: int  # likewise
    start: int  # within [0, kv_len]
    stop: int  # likewise
    first_key: int
    reach_start: int  # about -2 * FAR if it is open
    reach_stop: int  # about 2 * FAR if it is open
    diagonal: int  # within about FAR of zero

    @property
    def width(self) -> int:
        """Bound the number of keys that one query sees."""
        band_start, band_stop, start, stop, _, reach_start, reach_stop, _ = self
        widths = band_stop - band_start, stop - start, reach_stop - reach_start
        return max(0, min(widths))

    def span(self, first_query: int, query_stop: int) -> tuple[int, int]:
        """Bound the keys that a run of queries sees, by the numbers alone."""
        start = max(first_query + self.band_start, self.start)
        stop = min(query_stop - 1 + self.band_stop, self.stop)
        return start, max(start, stop)


def clamp(value: int, low: int, high: int) -> int:
    return low if value < low else high if value > high else value


def band_of(call: KeyedCall) -> Band:
    q_len, kv_len = call.q.shape[-2], call.kv.kv_len
    keys, (_, first_query, first_key) = call.scoring.keys, call.scoring.origin
    start = 0 if keys.start is None else clamp(keys.start - first_key, 0, kv_len)
    stop = kv_len if keys.stop is None else clamp(keys.stop - first_key, 0, kv_len)
    shift = first_query - first_key
    low = shift - (2 * FAR if keys.behind is None else keys.behind)
    high = shift + (2 * FAR if keys.ahead is None else keys.ahead) + 1
    if keys.q_offsets is not None:
        return Band(-q_len, kv_len, start, stop, first_key, low, high, shift)
    offset = kv_len - q_len if keys.q_offset is None else keys.q_offset
    edges = clamp(offset + low, -q_len, kv_len), clamp(offset + high, -q_len, kv_len)
    return Band(*edges, start, stop, first_key, low, high, offset + shift)


def bounds_of(call: KeyedCall) -> tuple[Array | None, Array | None]:
    """Reduce the arrays of a key range to a start and a stop within ``[0, kv_len]``.

    This is for array code. Each bound is ``(batch|1, q_len|1)``, or None.
    """
    keys, band = call.scoring.keys, band_of(call)
    q_len, kv_len = call.q.shape[-2], call.kv.kv_len
    bounds = []
    for given, side, shift, tighter in (
        (keys.starts, keys.behind, band.reach_start, "maximum"),
        (keys.stops, keys.ahead, band.reach_stop, "minimum"),
    ):
        if given is not None:
            xp = namespace_of(given)
            given = shift_and_clip(xp, given, -band.first_key, 0, kv_len)
        if keys.q_offsets is not None and side is not None:
            xp = namespace_of(keys.q_offsets)
            edge = count_from(xp, keys.q_offsets, shift, q_len, kv_len)
            edge = shift_and_clip(xp, edge, 0, 0, kv_len)
            given = edge if given is None else getattr(xp, tighter)(given, edge)
        bounds.append(given)
    return bounds[0], bounds[1]


def ranges_on_host(
    band: Band, queries: slice, starts: Array | None, stops: Array | None
) -> tuple[Array, ...]:
    """Give each query's start and stop, from a band and NumPy's `bounds_of` them."""
    query = np.arange(queries.start, queries.stop)
    start = np.maximum(query + band.band_start, band.start)
    stop = np.minimum(query + band.band_stop, band.stop)
    start = start if starts is None else np.maximum(start, starts)
    stop = stop if stops is None else np.minimum(stop, stops)
    return np.broadcast_arrays(start, stop)


def count_from(xp: Any, firsts: Array, shift: int, count: int, size: int) -> Array:
    """Add ``shift + arange(count)``. A result outside ``[0, size)`` stays outside."""
    # NumPy has one device, and jax.numpy moves constants to where they are used.
    device = None if xp.__name__.endswith("numpy") else getattr(firsts, "device", None)
    steps = xp.arange(count, device=device)
    return shift_and_clip(xp, firsts, shift, -count, size) + steps


def shift_and_clip(xp: Any, array: Array, shift: int, low: int, high: int) -> Array:
    """Return ``clip(array + shift, low, high)`` exactly, in the widest signed dtype."""
    stored, array = dtype_name(array), xp.astype(array, xp.arange(0).dtype, copy=False)
    bits = int(dtype_name(array).removeprefix("int"))
    least, greatest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    high = min(high, greatest)

    def clipped(shift: int) -> Array:
        floor, ceiling = (clamp(x - shift, least, greatest) for x in (low, high))
        # On CuPy arrays, array-api-compat's clip waits for the GPU.
        within = xp.where(array > ceiling, ceiling, array)
        within = xp.where(array < floor, floor, within)
        lowest = clamp(floor + shift, low, high)
        return within if lowest == floor else within - floor + lowest

    if stored != f"uint{bits}":
        return clipped(shift)
    # The cast wraps the upper half of the range; few libraries can compare before it.
    return xp.where(array < 0, clipped(shift + 2**bits), clipped(shift))
