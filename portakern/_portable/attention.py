"""Attention, a tile at a time."""

from functools import partial

from portakern._contract.calls import AttentionCall, Results
from portakern._portable.blocks import Block, plan_tiles, take
from portakern._portable.cache import fetch_run
from portakern._portable.scores import Scorer, Tile
from portakern._portable.softmax import head_column


def run(call: AttentionCall) -> Results:
    space = Scorer(call)
    return space.over_queries(partial(_attend, space, call), call, *plan_tiles(call))


def _attend(
    space: Scorer, call: AttentionCall, block: Block, kv_heads: slice
) -> Results:
    q = space.widen(take(call.q, *block))
    softmax = space.softmax(q, call.kv.value_dim)
    for keys in space.key_blocks(block.queries):
        k, v, held = fetch_run(space, call.kv, block.rows, kv_heads, keys)
        tile = Tile(space, block, keys, q, k, held)
        softmax.add(tile.logits, partial(tile.weigh, v))
    out, lse = softmax.finish(head_column(call.sinks, block.heads))
    results = space.narrow(out, call.q, call.unrounded), lse
    return (*results, softmax.rest()) if call.return_rest else results
