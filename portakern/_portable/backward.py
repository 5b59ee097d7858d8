"""Attention's gradients, with the probabilities recomputed a tile at a time."""

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array
from portakern._contract.lse import refine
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
from portakern._portable.weights import exact_lse, tiles_of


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
        _, kv_heads, length, _ = self.blocks[index].shape
        weights, rows = (space.by_key_head(x, kv_heads) for x in (weights, rows))
        part = _padded(space, weights.mT @ rows, 2, before, length)
        self.blocks[index] = self.blocks[index] + part


class PairSums:
    """The gradient of a mask or bias, in the blocks of the tiles that add to it."""

    def __init__(self, space: Workspace, shape: tuple[int, ...]) -> None:
        self.space, self.shape = space, shape
        self.blocks: dict[tuple[int, ...], Array] = {}  # by their first elements

    def add(self, block: Block, run: slice, dlogits: Array) -> None:
        xp, shape = self.space.xp, self.shape
        if shared := tuple([axis for axis in range(4) if shape[axis] == 1]):
            dlogits = xp.sum(dlogits, axis=shared, keepdims=True)
        before = run.start % KEY_BLOCK
        corner = [*(x.start for x in block), run.start - before]
        if shape[3] != 1:
            length = min(KEY_BLOCK, shape[3] - corner[3])
            dlogits = _padded(self.space, dlogits, 3, before, length)
        at = tuple([0 if axis in shared else corner[axis] for axis in range(4)])
        self.blocks[at] = self.blocks[at] + dlogits if at in self.blocks else dlogits

    def joined(self, *corner: int) -> Array:
        """Join the blocks that begin with these indices, with zeros between them."""
        axis, xp = len(corner), self.space.xp
        if axis == 4:
            return self.blocks[corner]
        if not self.blocks:
            return self.space.full(self.shape, 0.0)
        parts: list[Array] = []
        end = 0
        for start in sorted({at[axis] for at in self.blocks if at[:axis] == corner}):
            part = self.joined(*corner, start)
            length = start - end + part.shape[axis]
            parts.append(_padded(self.space, part, axis, start - end, length))
            end += length
        return _padded(
            self.space, xp.concat(parts, axis=axis), axis, 0, self.shape[axis]
        )


def _padded(space: Workspace, part: Array, axis: int, before: int, size: int) -> Array:
    """Put zeros before and after a part, to give an axis this size."""
    after, shape = size - before - part.shape[axis], tuple(part.shape)
    if not (before or after):
        return part
    head, tail = (
        space.full((*shape[:axis], n, *shape[axis + 1 :]), 0.0) for n in (before, after)
    )
    return space.xp.concat([head, part, tail], axis=axis)


def run(call: BackwardCall) -> Results:
    q, (k, v), space = call.q, call.kv[:2], Scorer(call)
    step, cost = plan_tiles(call)
    dbias = PairSums(space, tuple(call.results[3].shape)) if call.addend else None

    def finish(blocks: list[Array], like: Array) -> Array:
        return space.narrow(space.xp.concat(blocks, axis=2), like, call.unrounded)

    def differentiate_heads(rows: slice, kv_heads: slice) -> Results:
        heads = query_heads(kv_heads, call)
        dk, dv = (_KeySums(space, take(x, rows, kv_heads)) for x in (k, v))
        blocks = (Block(rows, heads, queries) for queries in runs(q.shape[2], step))
        dq = [_differentiate(space, call, x, kv_heads, dk, dv, dbias) for x in blocks]
        return finish(dq, q), finish(dk.blocks, k), finish(dv.blocks, v)

    gradients = space.over_heads(differentiate_heads, call, cost)
    return gradients if dbias is None else (*gradients, dbias.joined())


def read_rows(
    space: Workspace, call: BackwardCall, block: Block
) -> tuple[Array, Array, Array]:
    """Return a block's q and dout, and what the softmax takes from each gradient."""
    q, out, dout = (
        space.widen(take(x, *block)) for x in (call.q, call.result, call.dout)
    )
    delta = space.xp.sum(dout * out, axis=-1, keepdims=True)
    if call.dlse is not None:
        delta = delta - take(call.dlse, *block)[..., None]
    return q, dout, delta


def _differentiate(
    space: Scorer,
    call: BackwardCall,
    block: Block,
    kv_heads: slice,
    dk: _KeySums,
    dv: _KeySums,
    dbias: PairSums | None,
) -> Array:
    """Return a block's ``dq``, and add its share to the other gradients."""
    xp, scoring = space.xp, call.scoring
    q, dout, delta = read_rows(space, call, block)
    lse = take(call.lse, *block), take(call.lse_rest, *block)
    if call.lse_rest is None:  # Traced code cannot ask whether any row needs this.
        tiles = tiles_of(space, call, block, kv_heads, q)
        lse = refine(xp, lse[0], *exact_lse(space, tiles, q, None))

    dq = space.full(tuple(q.shape), 0.0)
    for run in space.key_blocks(block.queries):
        k, v = (take(x, block.rows, kv_heads, run) for x in call.kv[:2])
        tile = Tile(space, block, run, q, k)
        tile_dout = tile.queries(dout)
        weights = tile.weights(*lse)
        dweights = tile.drop(space.grouped_product(tile_dout, tile.keys(v).mT))
        dlogits = weights * (dweights - delta)
        if dbias is not None:
            dbias.add(block, run, tile.hide(dlogits, 0.0))
        dscores = dlogits * scoring.scale
        if tile.capped is not None:
            dscores = dscores * (1 - tile.capped * tile.capped)
        dscores = tile.hide(dscores, 0.0)
        dq = dq + tile.queries(space.grouped_product(dscores, tile.k))
        dk.add(run, dscores, tile.q)
        dv.add(run, tile.drop(weights), tile_dout)
    return dq
