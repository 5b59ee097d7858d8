"""Which keys a block of queries sees, and their logits."""

from collections.abc import Iterator
from math import inf

import numpy as np

from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._contract.key_range import Band, band_of, bounds_of
from portakern._portable.blocks import KEY_BLOCK, Block, Workspace, take


class Scorer(Workspace):
    """The workspace of a call that has keys, with its key range lowered."""

    def __init__(self, call: KeyedCall) -> None:
        super().__init__(call.q)
        self.scoring, self.band = call.scoring, band_of(call)
        self._starts, self._stops = bounds_of(call)

    def key_blocks(self, queries: slice) -> Iterator[slice]:
        """Yield the runs of a fixed grid of keys that the band leaves in play."""
        start, stop = self.band.span(queries.start, queries.stop)
        if start < stop:
            for i in range(start // KEY_BLOCK, (stop - 1) // KEY_BLOCK + 1):
                yield slice(max(i * KEY_BLOCK, start), min((i + 1) * KEY_BLOCK, stop))

    def in_range(self, block: Block, run: slice) -> Array | None:
        """Apply the key-range rule to a run from `key_blocks`. None means all of it."""
        (rows, _, queries), band = block, self.band
        cuts_start = queries.stop - 1 + band.band_start > run.start
        cuts_stop = queries.start + band.band_stop < run.stop
        key = self.arange(run)[None, None, None, :]
        visible = None
        if cuts_start or cuts_stop:
            ahead = key - self.arange(queries)[:, None]
            visible = (ahead >= band.band_start) & (ahead < band.band_stop)
        if (starts := take(self._starts, rows, queries)) is not None:
            visible = _both(visible, key >= starts[:, None, :, None])
        if (stops := take(self._stops, rows, queries)) is not None:
            visible = _both(visible, key < stops[:, None, :, None])
        return visible


class Tile:
    """The scores between a block of queries and a run of keys."""

    def __init__(
        self, space: Scorer, block: Block, run: slice, q: Array, k: Array
    ) -> None:
        xp, scoring, self.space = space.xp, space.scoring, space
        self.visible = space.in_range(block, run)
        bias = None
        if scoring.mask is not None:
            mask = take(scoring.mask, *block, run)
            if dtype_name(mask) != "bool":
                bias = space.widen(mask)
                mask = (mask != FLOATS[dtype_name(mask)].lowest) & (bias != -inf)
            self.visible = _both(self.visible, mask)
        if self.visible is not None:
            self.visible = xp.broadcast_to(self.visible, (*q.shape[:-1], k.shape[2]))
            self._seeing = xp.any(self.visible, axis=-1, keepdims=True)
            self._seen = xp.any(space.by_key_head(self.visible, k.shape[1]), axis=2)

        self.q, self.k = self.queries(q), self.keys(k)
        scores = space.grouped_product(self.q * scoring.scale, self.k.mT)
        self.capped = None
        if scoring.softcap is not None:
            self.capped = xp.tanh(scores / scoring.softcap)
            scores = self.capped * scoring.softcap
        self.logits = self.hide(scores if bias is None else scores + bias, -inf)

    def hide(self, pairs: Array, value: float) -> Array:
        if self.visible is None:
            return pairs
        return self.space.xp.where(self.visible, pairs, value)

    # A weight of zero does not cancel a NaN, so unused operands are zeroed too.
    def queries(self, rows: Array) -> Array:
        """Zero the rows of the queries that see none of these keys."""
        if self.visible is None:
            return rows
        return self.space.xp.where(self._seeing, rows, 0.0)

    def keys(self, rows: Array) -> Array:
        """Widen rows of k or v, and zero those that none of these queries sees."""
        rows = self.space.widen(rows)
        if self.visible is None:
            return rows
        return self.space.xp.where(self._seen[..., None], rows, 0.0)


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


def _both(first: Array | None, second: Array) -> Array:
    return second if first is None else first & second
