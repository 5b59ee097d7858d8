"""Find the queries that see a key and the keys that a query sees.

The others may hold NaN, which a product would spread even at a weight of 0, so the
attention kernels zero them as they load them. Heads that share a mask share this work.
"""

from itertools import product as each

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import (
    KEY_TILE,
    Spans,
    hide_masked,
    hide_out_of_range,
    load_mask,
    locate,
    require_trn2,
    visits,
)
from portakern_nki.kernels.selection import FMIN
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    add_product,
    blocks,
    combine,
    empty,
    full,
    length,
    own_share,
    result_tensor,
    update,
)


def visibility(
    bounds: Tensor, mask: Tensor | None, spans: Spans, mask_floor: float, kv_len: int
) -> tuple[Tensor, Tensor]:
    """Return `seeing`, and `seen` as ``(batch|1, q_heads|1, 1, kv_len)``.

    Each is 0 for a query that sees no key, or for a key that no query sees.
    """
    require_trn2()
    batches, heads, q_len, _ = bounds.shape
    if mask is not None:
        batches, heads = max(batches, mask.shape[0]), mask.shape[1]
    seeing = result_tensor((batches, heads, q_len, 1))
    seen = result_tensor((batches, heads, 1, kv_len))
    ones = full((PARTITIONS, 1), 1.0, nl.bfloat16)

    for batch, head in own_share(list(each(range(batches), range(heads)))):
        tiles = [
            (locate(bounds, mask, batch, head, rows), full((length(rows), 1), FMIN))
            for rows in blocks(q_len, PARTITIONS)
        ]
        for keys in blocks(kv_len, KEY_TILE):
            viewers = full((1, length(keys)), 0.0)
            for queries, best in tiles:
                if not visits(spans, queries.rows, keys):
                    continue
                scores = full((length(queries.rows), length(keys)), 0.0)
                if queries.mask is not None:
                    part = load_mask(queries.mask, queries.rows, keys)
                    hide_masked(scores, part, mask_floor)
                row_max = hide_out_of_range(scores, queries.bounds, keys)
                update(best, nl.maximum, row_max)
                visible = empty(scores.shape, ones.dtype)
                combine(scores, nl.equal, 0.0, dst=visible)
                add_product(viewers, [ones[: scores.shape[0]]], [visible])
            nisa.dma_copy(dst=seen[batch, head, :, keys], src=viewers)
        for queries, best in tiles:
            flags = combine(best, nl.equal, 0.0)
            nisa.dma_copy(dst=seeing[batch, head, queries.rows], src=flags)
    return seeing, seen
