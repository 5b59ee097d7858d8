"""Attention's weights, a block of queries at a time."""

from collections.abc import Iterable, Iterator
from functools import partial

from portakern._contract.calls import KeyedCall, Results, WeightsCall
from portakern._contract.dtypes import Array
from portakern._portable.blocks import Block, plan_tiles, take
from portakern._portable.scores import Scorer, Tile
from portakern._portable.softmax import head_column


def run(call: WeightsCall) -> Results:
    space = Scorer(call)
    return space.over_queries(partial(_weigh, space, call), call, *plan_tiles(call))


def _weigh(space: Scorer, call: WeightsCall, block: Block, kv_heads: slice) -> Results:
    q = space.widen(take(call.q, *block))
    tiles = list(tiles_of(space, call, block, kv_heads, q))
    lse = exact_lse(space, tiles, q, head_column(call.sinks, block.heads))
    span = space.band.span(block.queries.start, block.queries.stop)
    start, stop = span if tiles else (0, 0)
    before, after = (
        space.full((*q.shape[:-1], keys), 0.0)
        for keys in (start, call.kv.kv_len - stop)
    )
    weights = [before, *(tile.drop(tile.weights(*lse)) for tile in tiles), after]
    return (space.narrow(space.xp.concat(weights, axis=3), call.q),)


def tiles_of(
    space: Scorer, call: KeyedCall, block: Block, kv_heads: slice, q: Array
) -> Iterator[Tile]:
    for keys in space.key_blocks(block.queries):
        yield Tile(space, block, keys, q, take(call.kv.k, block.rows, kv_heads, keys))


def exact_lse(
    space: Scorer, tiles: Iterable[Tile], q: Array, sinks: Array | None
) -> tuple[Array, Array]:
    """Return the ``lse`` of some tiles of the same queries, and its rest."""
    softmax = space.softmax(q, 1)
    for tile in tiles:
        softmax.add(tile.logits, None)
    return softmax.finish(sinks)[1], softmax.rest()
