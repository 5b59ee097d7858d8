"""Sparse attention: gather the listed keys, a tile at a time."""

from portakern._contract.calls import AttentionCall, Results
from portakern._portable.blocks import Block, query_heads, take
from portakern._portable.scores import Scorer
from portakern._portable.slots import plan_queries, slot_tiles
from portakern._portable.softmax import head_column


def run(call: AttentionCall) -> Results:
    space, (queries, cost) = Scorer(call), plan_queries(call)

    def for_heads(rows: slice, kv_heads: slice) -> Results:
        blocks = (Block(rows, query_heads(kv_heads, call), x) for x in queries)
        return space.join((_attend(space, call, x, kv_heads) for x in blocks), axis=2)

    return space.over_heads(for_heads, call, cost)


def _attend(
    space: Scorer, call: AttentionCall, block: Block, kv_heads: slice
) -> Results:
    q = space.widen(take(call.q, *block))
    softmax = space.softmax(q, call.kv.value_dim)
    for tile in slot_tiles(space, call, block, kv_heads, q):
        softmax.add(tile.by_head(tile.logits), tile.weigh)
    out, lse = softmax.finish(head_column(call.sinks, block.heads))
    results = space.narrow(out, call.q, call.unrounded), lse
    return (*results, softmax.rest()) if call.return_rest else results
