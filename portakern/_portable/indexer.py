"""The lightning indexer: score a block of queries, then sort it."""

from functools import partial
from math import inf

from portakern._contract.calls import IndexerCall, Results
from portakern._contract.dtypes import Array
from portakern._portable.blocks import Block, Workspace, fitting, plan_tiles, take
from portakern._portable.cache import fetch_run
from portakern._portable.scores import Scorer


def run(call: IndexerCall) -> Results:
    space, (step, cost), kv_len = Scorer(call), plan_tiles(call), call.kv.kv_len
    step = min(step, fitting(kv_len))
    index = partial(_index, space, call)
    results = space.over_queries(index, call, step, cost + step * kv_len)
    return results if call.return_scores else (*results, None)


def _index(space: Scorer, call: IndexerCall, block: Block, kv_heads: slice) -> Results:
    xp = space.xp
    q, weights = (space.widen(take(x, *block)) for x in (call.q, call.weights))
    heads = kv_heads.stop - kv_heads.start
    shape: tuple[int, ...] = q.shape[0], heads, q.shape[2]
    span = slice(*space.band.span(block.queries.start, block.queries.stop))
    parts, pages = [], []
    for run in space.key_blocks(block.queries):
        k, _, held = fetch_run(space, call.kv, block.rows, kv_heads, run)
        parts.append(_score(space, q, k, weights, space.in_range(block, run, held)))
        pages.append(held)
    if not parts:  # Not every library can sort nothing.
        shape = (*shape, call.top_k)
        unused = space.full(shape, -1, xp.int32), space.full(shape, -inf)
        return unused if call.return_scores else unused[:1]
    scores = xp.concat(parts, axis=-1)
    visible = space.full(tuple(scores.shape), True, xp.bool)
    held = None if call.kv.block_table is None else xp.concat(pages, axis=-1)
    in_play = space.in_range(block, span, held)
    if in_play is not None:
        visible = visible & in_play

    count = min(call.top_k, scores.shape[-1])
    order = _best_first(space, scores, visible)[..., :count]
    used = xp.take_along_axis(visible, order, axis=-1)
    indices = xp.astype(xp.where(used, order + span.start, -1), xp.int32)
    spare = (*shape, call.top_k - count)
    indices = xp.concat([indices, space.full(spare, -1, xp.int32)], axis=-1)
    if not call.return_scores:
        return (indices,)
    best = xp.where(used, xp.take_along_axis(scores, order, axis=-1), -inf)
    return indices, xp.concat([best, space.full(spare, -inf)], axis=-1)


def _score(
    space: Workspace, q: Array, k: Array, weights: Array, visible: Array | None
) -> Array:
    xp = space.xp
    if visible is not None:  # What takes no part must not put NaN into a gradient.
        seeing = xp.any(visible, axis=3)
        q, weights = xp.where(seeing[..., None], q, 0.0), xp.where(seeing, weights, 0.0)
        k = xp.where(xp.any(visible, axis=2)[..., None], k, 0.0)
    products = space.grouped_product(q, k.mT)
    terms = xp.where(products < 0, 0.0, products) * weights[..., None]
    shape = (*k.shape[:2], q.shape[1] // max(k.shape[1], 1), *terms.shape[2:])
    return xp.sum(xp.reshape(terms, shape), axis=2)


def _best_first(space: Workspace, scores: Array, visible: Array) -> Array:
    """Order keys by score, then NaN, then hidden ones, each by rising index."""
    xp = space.xp
    is_number = visible & ~xp.isnan(scores)
    # Subtracting from zero negates the scores and makes both zeros the same.
    order = xp.argsort(0.0 - xp.where(is_number, scores, 0.0), axis=-1, stable=True)
    rank = xp.astype(~is_number, xp.int8) + xp.astype(~visible, xp.int8)
    by_rank = xp.argsort(xp.take_along_axis(rank, order, axis=-1), axis=-1, stable=True)
    return xp.take_along_axis(order, by_rank, axis=-1)
