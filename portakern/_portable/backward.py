"""Attention's gradients, with the probabilities recomputed a tile at a time."""

from math import inf

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array
from portakern._portable.blocks import (
    KEY_BLOCK,
    Block,
    Workspace,
    plan_tiles,
    query_heads,
    runs,
    take,
)
from portakern._portable.scores import Scorer, Tile


class _KeySums:
    """A gradient of k or v, held in the blocks of `key_blocks`' grid."""

    def __init__(self, space: Workspace, like: Array) -> None:
        self.space = space
        self.blocks = [
            space.full(tuple(take(like, slice(None), slice(None), run).shape), 0.0)
            for run in runs(like.shape[2], KEY_BLOCK)
        ]

    def add(self, run: slice, weights: Array, rows: Array) -> None:
        """Add ``weights.T @ rows``, summed over each group of query heads."""
        space = self.space
        index, before = divmod(run.start, KEY_BLOCK)
        batch, kv_heads, length, dim = self.blocks[index].shape
        weights, rows = (space.by_key_head(x, kv_heads) for x in (weights, rows))
        part = weights.mT @ rows
        after = length - before - part.shape[2]
        if before or after:
            head, tail = (
                space.full((batch, kv_heads, n, dim), 0.0) for n in (before, after)
            )
            part = space.xp.concat([head, part, tail], axis=2)
        self.blocks[index] = self.blocks[index] + part


def run(call: BackwardCall) -> Results:
    q, (k, v), space = call.q, call.kv, Scorer(call)
    step, cost = plan_tiles(call)

    def finish(blocks: list[Array], like: Array) -> Array:
        return space.narrow(space.xp.concat(blocks, axis=2), like, call.unrounded)

    def differentiate_heads(rows: slice, kv_heads: slice) -> Results:
        heads = query_heads(kv_heads, call)
        dk, dv = (_KeySums(space, take(x, rows, kv_heads)) for x in (k, v))
        dq = [
            _differentiate(space, call, Block(rows, heads, queries), kv_heads, dk, dv)
            for queries in runs(q.shape[2], step)
        ]
        return finish(dq, q), finish(dk.blocks, k), finish(dv.blocks, v)

    return space.over_heads(differentiate_heads, call, cost)


def _differentiate(
    space: Scorer,
    call: BackwardCall,
    block: Block,
    kv_heads: slice,
    dk: _KeySums,
    dv: _KeySums,
) -> Array:
    """Return a block's ``dq``, and add its share to ``dk`` and ``dv``."""
    xp, scoring = space.xp, call.scoring
    q, out, dout = (
        space.widen(take(x, *block)) for x in (call.q, call.result, call.dout)
    )
    lse = take(call.lse, *block)[..., None]
    lse = xp.where(lse == -inf, 0.0, lse)
    delta = xp.sum(dout * out, axis=-1, keepdims=True)
    if call.dlse is not None:
        delta = delta - take(call.dlse, *block)[..., None]

    dq = space.full(tuple(q.shape), 0.0)
    for run in space.key_blocks(block.queries):
        k, v = (take(x, block.rows, kv_heads, run) for x in call.kv)
        tile = Tile(space, block, run, q, k)
        tile_dout = tile.queries(dout)
        # Rounding of a huge lse must not lift a probability above 1.
        log_weights = tile.logits - lse
        weights = tile.hide(xp.exp(xp.where(log_weights > 0, 0.0, log_weights)), 0.0)
        dweights = space.grouped_product(tile_dout, tile.keys(v).mT)
        dscores = weights * (dweights - delta) * scoring.scale
        if tile.capped is not None:
            dscores = dscores * (1 - tile.capped * tile.capped)
        dscores = tile.hide(dscores, 0.0)
        dq = dq + tile.queries(space.grouped_product(dscores, tile.k))
        dk.add(run, dscores, tile.q)
        dv.add(run, weights, tile_dout)
    return dq
