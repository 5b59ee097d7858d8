"""The scores between some queries and a run of the keys in their lists."""

from collections.abc import Iterator
from math import inf, nan

from portakern._contract.calls import ListingCall
from portakern._contract.dtypes import Array
from portakern._contract.lists import blocks_of
from portakern._portable.blocks import (
    KEY_BLOCK,
    Block,
    fitting,
    group_size,
    keys_listed,
    runs,
    take,
)
from portakern._portable.cache import fetch_keys
from portakern._portable.scores import Scorer, both


def plan_queries(call: ListingCall) -> tuple[list[slice], int]:
    """Cut the queries into runs, each of whole lists or else a part of one list.

    Also count the temporary elements that a run needs in one key head.
    """
    q_len, size = call.q.shape[2], blocks_of(call).queries
    group, width = group_size(call), call.q.shape[3] + call.kv.value_dim
    keys = min(keys_listed(call), KEY_BLOCK) + group
    per_query = keys * (group + width // size + 1)
    step = max(1, min(q_len, fitting(per_query)))
    if call.q_block is None or q_len == 0:
        return runs(q_len, step), step * per_query
    if step < size:
        spans = runs(q_len, size)
    else:
        step, whole = step - step % size, q_len - q_len % size
        spans = [slice(0, whole), *[slice(whole, q_len)] * (whole < q_len)]
    queries = [
        slice(span.start + run.start, span.start + run.stop)
        for span in spans
        for run in runs(span.stop - span.start, step)
    ]
    return queries, step * per_query + keys * width


def slot_tiles(
    space: Scorer, call: ListingCall, block: Block, kv_heads: slice, q: Array
) -> Iterator["SlotTile"]:
    if listed := keys_listed(call):
        for run in runs(listed, KEY_BLOCK):
            yield SlotTile(space, call, block, kv_heads, run, q)


class SlotTile:
    """`run` counts the keys of a list, with each slot's block spelt out.

    Arrays *by head* are ``(batch, q_heads, queries, n)``. Those *by list* are
    ``(batch, kv_heads, lists, rows, n)``, where a list's rows share their keys.
    """

    def __init__(
        self,
        space: Scorer,
        call: ListingCall,
        block: Block,
        kv_heads: slice,
        run: slice,
        q: Array,
    ) -> None:
        xp, self.space, self.run = space.xp, space, run
        keys, used, outside = _listed(space, call, block, kv_heads, run)
        self._outer = q.shape[0], kv_heads.stop - kv_heads.start, keys.shape[2]
        self._group, self._queries = group_size(call), q.shape[2]
        self._shared = self._queries // max(keys.shape[2], 1)
        shape = *self._outer, keys.shape[3]
        self.keys, used, outside = (
            xp.broadcast_to(x, shape) for x in (keys, used, outside)
        )
        flat = xp.reshape(self.keys, (*shape[:2], shape[2] * shape[3]))
        k, v, held = fetch_keys(space, call.kv, block.rows, kv_heads, flat)
        if held is not None:
            used = used & xp.reshape(held, shape)

        visible = both(self._in_range(block), used[..., None, :])
        bias = None
        if space.scoring.bias is not None:
            added = space.saturate(take(space.scoring.bias, *block, run))
            bias = self.by_list(xp.broadcast_to(added, (*q.shape[:3], shape[3])))
            visible = visible & (bias != -inf)
        # A weight of zero does not cancel a NaN, so unused operands are zeroed too.
        self.seen = seen = xp.any(visible, axis=3)[..., None]
        self.k, self.v = (
            xp.where(seen, xp.reshape(x, (*shape, dim)), 0.0)
            for x, dim in ((k, q.shape[3]), (v, call.kv.value_dim))
        )
        self._visible = visible | outside[..., None, :]
        self._seeing = xp.any(self._visible, axis=-1, keepdims=True)
        self.q = self.queries(self.by_list(q))
        scores = (self.q * space.scoring.scale) @ self.k.mT
        scores = scores if bias is None else scores + bias
        self.logits = self.hide(xp.where(outside[..., None, :], nan, scores), -inf)

    def _in_range(self, block: Block) -> Array | None:
        space, visible = self.space, None
        starts, stops = space.ranges(block)
        for bound, holds in (starts, space.xp.less_equal), (stops, space.xp.greater):
            if bound is not None:
                heads = self._outer[1] * self._group
                shape = self._outer[0], heads, self._queries, 1
                bound = space.xp.broadcast_to(bound[:, None, :, None], shape)
                is_within = holds(self.by_list(bound), self.keys[..., None, :])
                visible = both(visible, is_within)
        return visible

    def by_list(self, array: Array) -> Array:
        xp, (batch, kv_heads, lists) = self.space.xp, self._outer
        group, shared, width = self._group, self._shared, array.shape[3]
        split = xp.reshape(array, (batch, kv_heads, group, lists, shared * width))
        split = xp.permute_dims(split, (0, 1, 3, 2, 4))
        return xp.reshape(split, (batch, kv_heads, lists, group * shared, width))

    def by_head(self, array: Array) -> Array:
        xp, (batch, kv_heads, lists) = self.space.xp, self._outer
        group, shared, width = self._group, self._shared, array.shape[4]
        split = xp.reshape(array, (batch, kv_heads, lists, group, shared * width))
        split = xp.permute_dims(split, (0, 1, 3, 2, 4))
        return xp.reshape(split, (batch, kv_heads * group, self._queries, width))

    def weigh(self, weights: Array) -> Array:
        """Sum the values by these weights. Both are by head."""
        return self.by_head(self.by_list(weights) @ self.v)

    def hide(self, pairs: Array, value: float) -> Array:
        return self.space.xp.where(self._visible, pairs, value)

    def queries(self, rows: Array) -> Array:
        """Zero the rows of the queries that see none of these keys."""
        return self.space.xp.where(self._seeing, rows, 0.0)


def _listed(
    space: Scorer, call: ListingCall, block: Block, kv_heads: slice, run: slice
) -> tuple[Array, Array, Array]:
    """Give keys that are safe to read, and say which are used, and which were bad."""
    xp, (shared, size, limit), queries = space.xp, blocks_of(call), block.queries
    lists = slice(queries.start // shared, (queries.stop + shared - 1) // shared)
    indices = take(call.indices, block.rows, kv_heads, lists)
    places = space.arange(run)
    if call.k_block is None:
        indices = indices[..., run]
    else:
        indices = xp.take(indices, places // size, axis=3)
    indices = xp.astype(indices, places.dtype, copy=False)
    outside = indices >= limit
    used = (indices >= 0) & ~outside
    if call.k_block is not None:
        indices = xp.where(used, indices, 0) * size + places % size
        used = used & (indices < call.kv.kv_len)
    return xp.where(used, indices, 0), used, outside
