"""Which keys a block of queries sees, and their logits."""

from collections.abc import Iterator
from math import inf

from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._contract.key_range import FAR, band_of, bounds_of, shift_and_clip
from portakern._portable.blocks import KEY_BLOCK, Block, Workspace, take
from portakern._portable.dropout import kept
from portakern._portable.softmax import weights_of


class Scorer(Workspace):
    """The workspace of a call that has keys, with its key range lowered."""

    def __init__(self, call: KeyedCall) -> None:
        super().__init__(call.q)
        self.scoring, self.band = call.scoring, band_of(call)
        self._starts, self._stops = bounds_of(call)
        self._kv_len = call.kv.kv_len

    def key_blocks(self, queries: slice) -> Iterator[slice]:
        """Yield the runs of a fixed grid of keys that the band leaves in play."""
        start, stop = self.band.span(queries.start, queries.stop)
        if start < stop:
            for i in range(start // KEY_BLOCK, (stop - 1) // KEY_BLOCK + 1):
                yield slice(max(i * KEY_BLOCK, start), min((i + 1) * KEY_BLOCK, stop))

    def in_range(self, block: Block, run: slice, held: Array | None) -> Array | None:
        """Apply the key-range rule to a run from `key_blocks`. None means all of it."""
        (rows, _, queries), band = block, self.band
        cuts_start = queries.stop - 1 + band.band_start > run.start
        cuts_stop = queries.start + band.band_stop < run.stop
        key = self.arange(run)[None, None, None, :]
        visible = None if held is None else held[:, :, None, :]
        if cuts_start or cuts_stop:
            ahead = key - self.arange(queries)[:, None]
            in_band = (ahead >= band.band_start) & (ahead < band.band_stop)
            visible = both(visible, in_band)
        if (starts := take(self._starts, rows, queries)) is not None:
            visible = both(visible, key >= starts[:, None, :, None])
        if (stops := take(self._stops, rows, queries)) is not None:
            visible = both(visible, key < stops[:, None, :, None])
        return visible

    def ranges(self, block: Block) -> tuple[Array | None, Array | None]:
        """Give the queries' starts and stops, or None for those that hide nothing."""
        xp, band, (rows, _, queries) = self.xp, self.band, block
        query = self.arange(queries)[None, :]
        start, stop = (take(x, rows, queries) for x in (self._starts, self._stops))
        if queries.stop - 1 + band.band_start > 0 or band.start > 0:
            edge = query + band.band_start
            edge = xp.where(edge < band.start, band.start, edge)
            start = edge if start is None else xp.maximum(start, edge)
        if min(queries.start + band.band_stop, band.stop) < self._kv_len:
            edge = query + band.band_stop
            edge = xp.where(edge > band.stop, band.stop, edge)
            stop = edge if stop is None else xp.minimum(stop, edge)
        return start, stop

    def alibi(self, block: Block, run: slice) -> Array:
        """Give ``-slope * abs(p - j)``. Only the corner's distance can be large."""
        xp, queries = self.xp, block.queries
        corner = self.band.diagonal + queries.start - run.start
        query, key = (self.arange(slice(0, x.stop - x.start)) for x in (queries, run))
        distances = self.widen(query[:, None] - key)
        offsets = take(self.scoring.keys.q_offsets, block.rows, queries)
        if offsets is None:
            distances = distances + float(corner)
        else:
            corners = self.widen(shift_and_clip(xp, offsets, corner, -FAR, FAR))
            distances = distances + corners[:, None, :, None]
        slopes = take(self.scoring.alibi_slopes, block.heads)
        return -slopes[:, None, None] * xp.abs(distances)

    def saturate(self, bias: Array) -> Array:
        """Give a bias the accumulation dtype, and keep what is finite so."""
        xp = self.xp
        if dtype_name(bias) == "float64" and self.dtype == xp.float32:
            lowest = FLOATS["float32"].lowest
            bias = xp.where((bias < lowest) & (bias > -inf), lowest, bias)
            bias = xp.where((bias > -lowest) & (bias < inf), -lowest, bias)
        return self.widen(bias)


class Tile:
    """The scores between a block of queries and a run of keys."""

    def __init__(
        self,
        space: Scorer,
        block: Block,
        run: slice,
        q: Array,
        k: Array,
        held: Array | None = None,
    ) -> None:
        xp, scoring, self.space = space.xp, space.scoring, space
        self.visible = space.in_range(block, run, held)
        addends = []
        if scoring.mask is not None:
            mask = take(scoring.mask, *block, run)
            if dtype_name(mask) != "bool":
                addends.append(space.widen(mask))
                mask = (mask != FLOATS[dtype_name(mask)].lowest) & (addends[0] != -inf)
            self.visible = both(self.visible, mask)
        if scoring.bias is not None:
            addends.append(space.saturate(take(scoring.bias, *block, run)))
            self.visible = both(self.visible, addends[-1] != -inf)
        if scoring.alibi_slopes is not None:
            addends.append(space.alibi(block, run))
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
        for addend in addends:
            scores = scores + addend
        self.logits = self.hide(scores, -inf)
        self._place, self._factors = (block, run), None

    def drop(self, pairs: Array) -> Array:
        """Apply dropout to the weights, or to their gradients."""
        space, dropout = self.space, self.space.scoring.dropout
        if dropout is None:
            return pairs
        if self._factors is None:
            keeps = space.widen(kept(space, space.scoring, *self._place))
            self._factors = keeps * (1 / (1 - dropout))
        return pairs * self._factors

    def weights(self, lse: Array, rest: Array) -> Array:
        """Give the softmax, before dropout."""
        return self.hide(weights_of(self.space.xp, self.logits, lse, rest), 0.0)

    def weigh(self, v: Array, weights: Array) -> Array:
        return self.space.grouped_product(self.drop(weights), self.keys(v))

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


def both(first: Array | None, second: Array) -> Array:
    return second if first is None else first & second
