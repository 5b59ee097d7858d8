"""Sparse attention's gradients, with the probabilities recomputed a tile at a time."""

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array
from portakern._contract.lse import refine
from portakern._portable.backward import PairSums, read_rows
from portakern._portable.blocks import Block, query_heads, take
from portakern._portable.scatter import Scatter
from portakern._portable.scores import Scorer
from portakern._portable.slots import plan_queries, slot_tiles
from portakern._portable.softmax import weights_of


def run(call: BackwardCall) -> Results:
    space, (queries, cost) = Scorer(call), plan_queries(call)
    q, (k, v) = call.q, call.kv[:2]
    dbias = PairSums(space, tuple(call.results[3].shape)) if call.addend else None

    def differentiate_heads(rows: slice, kv_heads: slice) -> Results:
        outer = rows.stop - rows.start, kv_heads.stop - kv_heads.start
        dim, width = k.shape[3], k.shape[3] + v.shape[3]
        sums = Scatter(space, (*outer, k.shape[2], width))
        blocks = (Block(rows, query_heads(kv_heads, call), x) for x in queries)
        dq = [_differentiate(space, call, x, kv_heads, sums, dbias) for x in blocks]
        total = sums.total()
        gradients = space.xp.concat(dq, axis=2), total[..., :dim], total[..., dim:]
        pairs = zip(gradients, (q, k, v), strict=True)
        return tuple([space.narrow(x, like, call.unrounded) for x, like in pairs])

    gradients = space.over_heads(differentiate_heads, call, cost)
    return gradients if dbias is None else (*gradients, dbias.joined())


def _differentiate(
    space: Scorer,
    call: BackwardCall,
    block: Block,
    kv_heads: slice,
    sums: Scatter,
    dbias: PairSums | None,
) -> Array:
    """Return a block's ``dq``. `sums` gets its ``dk`` and ``dv``, side by side."""
    xp, (q, dout, delta) = space.xp, read_rows(space, call, block)
    lse = take(call.lse, *block), take(call.lse_rest, *block)
    if call.lse_rest is None:  # Traced code cannot ask whether any row needs this.
        softmax = space.softmax(q, 1)
        for tile in slot_tiles(space, call, block, kv_heads, q):
            softmax.add(tile.by_head(tile.logits), None)
        lse = refine(xp, lse[0], softmax.finish(None)[1], softmax.rest())

    dq = space.full(tuple(q.shape), 0.0)
    for tile in slot_tiles(space, call, block, kv_heads, q):
        tile_dout = tile.queries(tile.by_list(dout))
        weights = tile.by_list(weights_of(xp, tile.by_head(tile.logits), *lse))
        weights = tile.hide(weights, 0.0)
        dlogits = weights * (tile_dout @ tile.v.mT - tile.by_list(delta))
        dlogits = tile.hide(dlogits, 0.0)
        if dbias is not None:
            dbias.add(block, tile.run, tile.by_head(dlogits))
        dscores = dlogits * call.scoring.scale
        dq = dq + tile.by_head(tile.queries(dscores @ tile.k))
        rows = [dscores.mT @ tile.q, weights.mT @ tile_dout]
        sums.add(tile.keys, xp.where(tile.seen, xp.concat(rows, axis=4), 0.0))
    return dq
