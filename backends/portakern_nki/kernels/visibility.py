"""Find the queries that see a key and the keys that a query sees.

The others may hold NaN, which a product would spread even at a weight of 0, so the
attention kernels zero them as they load them. Heads that share the mask and the bias
share this work.
"""

from itertools import product as each

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import Work
from portakern_nki.kernels.scoring import (
    Queries,
    Rules,
    load_addends,
    require_trn2,
    visible_pairs,
)
from portakern_nki.kernels.spans import KEY_TILE, Spans
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    add_product,
    blocks,
    combine,
    empty,
    full,
    length,
    update,
)


def visibility(
    bounds: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    spans: Spans,
    mask_floor: float,
    kv_len: int,
) -> tuple[Tensor, ...]:
    """Return `seeing`, and `seen` as ``(batch|1, q_heads|1, 1, kv_len)``.

    Each is 0 for a query that sees no key, or for a key that no query sees.
    """
    require_trn2()
    rules, q_len = Rules(bounds, mask, bias, None), bounds.shape[2]
    batches, heads = (
        max(x.shape[axis] for x in rules if x is not None) for axis in (0, 1)
    )
    work = Work(each(range(batches), range(heads)))
    seeing = work.result("seeing", (batches, heads, q_len, 1))
    seen = work.result("seen", (batches, heads, 1, kv_len))
    ones = full((PARTITIONS, 1), 1.0, nl.bfloat16)

    for batch, head in work.own:
        tiles = [
            (Queries(rules, spans, batch, head, rows), full((length(rows), 1), 0.0))
            for rows in blocks(q_len, PARTITIONS)
        ]
        for keys in blocks(kv_len, KEY_TILE):
            viewers = full((1, length(keys)), 0.0)
            for queries, best in tiles:
                if not queries.span.visits(keys):
                    continue
                addends, row_max = load_addends(queries, keys), empty(best.shape)
                pairs = visible_pairs(queries, keys, *addends, mask_floor, row_max)
                update(best, nl.maximum, row_max)
                visible = empty(pairs.shape, ones.dtype)
                combine(pairs, nl.equal, 1.0, dst=visible)
                add_product(viewers, [ones[: pairs.shape[0]]], [visible])
            nisa.dma_copy(dst=seen[batch, head, :, keys], src=viewers)
        for queries, best in tiles:
            nisa.dma_copy(dst=seeing[batch, head, queries.rows], src=best)
    return work.finish()
