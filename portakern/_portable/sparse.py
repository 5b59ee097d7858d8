"""Sparse attention: gather each query's keys, a block at a time."""

from collections.abc import Callable
from functools import partial
from math import inf, nan

from portakern._contract.calls import AttentionCall, Results
from portakern._contract.dtypes import Array
from portakern._portable.blocks import (
    KEY_BLOCK,
    Block,
    Workspace,
    fitting,
    group_size,
    runs,
    take,
)
from portakern._portable.cache import Fetched, fetch_keys
from portakern._portable.softmax import RunningSoftmax, head_column


def run(call: AttentionCall) -> Results:
    q, space = call.q, Workspace(call.q)
    group, width = group_size(call), q.shape[3] + call.kv.value_dim
    per_query = (min(call.indices.shape[3], KEY_BLOCK) + group) * (group + width)
    step = max(1, min(q.shape[2], fitting(per_query)))
    return space.over_queries(
        partial(_attend, space, call), call, step, step * per_query
    )


def _attend(
    space: Workspace, call: AttentionCall, block: Block, kv_heads: slice
) -> Results:
    xp = space.xp
    q = space.widen(take(call.q, *block)) * call.scoring.scale
    fetch = partial(fetch_keys, space, call.kv, block.rows, kv_heads)
    indices = take(call.indices, block.rows, kv_heads, block.queries)
    shape = q.shape[0], kv_heads.stop - kv_heads.start, *indices.shape[2:]
    indices = xp.broadcast_to(indices, shape)
    softmax = space.softmax(q, call.kv.value_dim)
    if indices.shape[3]:
        for run in runs(indices.shape[3], KEY_BLOCK):
            _add_keys(space, softmax, q, fetch, call.kv.kv_len, indices[..., run])
    out, lse = softmax.finish(head_column(call.sinks, block.heads))
    results = space.narrow(out, call.q, call.unrounded), lse
    return (*results, softmax.rest()) if call.return_rest else results


def _add_keys(
    space: Workspace,
    softmax: RunningSoftmax,
    q: Array,
    fetch: Callable[[Array], Fetched],
    kv_len: int,
    indices: Array,
) -> None:
    xp = space.xp
    batch, kv_heads, queries, slots = indices.shape
    heads, group = q.shape[1], q.shape[1] // max(kv_heads, 1)

    def by_query(array: Array) -> Array:
        """(batch, heads, queries, n) -> (batch, kv_heads, queries, group, n)"""
        split = xp.reshape(array, (batch, kv_heads, group, queries, array.shape[3]))
        return xp.permute_dims(split, (0, 1, 3, 2, 4))

    def by_head(array: Array) -> Array:
        shape = (batch, heads, queries, array.shape[4])
        return xp.reshape(xp.permute_dims(array, (0, 1, 3, 2, 4)), shape)

    unused, outside = indices < 0, indices >= kv_len
    safe = xp.where(unused | outside, 0, indices)
    safe = xp.astype(safe, space.arange(slice(0, 0)).dtype)
    k, v, held = fetch(xp.reshape(safe, (batch, kv_heads, queries * slots)))
    if held is not None:
        unused = unused | ~(outside | xp.reshape(held, indices.shape))

    def by_slot(rows: Array) -> Array:
        rows = xp.reshape(rows, (*indices.shape, rows.shape[3]))
        return xp.where((unused | outside)[..., None], 0.0, rows)

    # Zeroing a query that uses no slot keeps its NaN out of the keys' gradients.
    idle = xp.all(unused, axis=-1)[..., None, None]
    logits = xp.where(idle, 0.0, by_query(q)) @ by_slot(k).mT
    logits = xp.where(unused[..., None, :], -inf, logits)
    logits = xp.where(outside[..., None, :], nan, logits)
    softmax.add(by_head(logits), lambda x: by_head(by_query(x) @ by_slot(v)))
