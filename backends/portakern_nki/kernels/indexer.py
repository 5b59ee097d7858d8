"""The lightning indexer. Scores are made and ranked on the chip, and never stored."""

from itertools import product as each

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import Work
from portakern_nki.kernels.scoring import Queries, Rules, require_trn2
from portakern_nki.kernels.selection import fill, where
from portakern_nki.kernels.spans import KEY_TILE, Spans
from portakern_nki.kernels.stacks import load_stack, transpose
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    full,
    heads_first,
    length,
    load,
    operand_dtype,
    product,
    scale_add,
)
from portakern_nki.kernels.top_k import CHUNK, TopK

# Keys that share each transposition of a head's queries. At the largest head size,
# in float32, they take a third of SBUF.
RESIDENT_KEYS = 4 * KEY_TILE


def lightning_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,  # (batch, q_heads, q_len, 1)
    bounds: Tensor,  # (batch|1, 1, q_len, 2)
    spans: Spans,
    top_k: int,
    seq_major: bool,
) -> tuple[Tensor, ...]:
    """Return indices and scores, each ``(batch, kv_heads, q_len, top_k)``."""
    require_trn2()
    q, k = heads_first(q, seq_major), heads_first(k, seq_major)
    batches, q_heads, q_len, _ = q.shape
    _, kv_heads, kv_len, _ = k.shape
    groups = blocks(q_heads, q_heads // kv_heads)
    work = Work(each(range(batches), range(kv_heads), blocks(q_len, PARTITIONS)))
    indices = work.result("indices", (batches, kv_heads, q_len, top_k), nl.int32)
    scores = work.result("scores", indices.shape)

    for batch, kv_head, rows in work.own:
        at = batch, groups[kv_head], rows
        queries = Queries(Rules(bounds, None, None, None), spans, batch, 0, rows)
        best = TopK(length(rows), top_k, kv_len)
        for chunk in blocks(queries.span.stop, CHUNK, queries.span.start):
            for keys in blocks(chunk.stop, RESIDENT_KEYS, chunk.start):
                sums = _score(q[at], weights[at], k[batch, kv_head, keys])
                best.add(sums, queries, keys, chunk)
            best.merge(chunk)
        best_indices, best_scores = best.finish()
        nisa.dma_copy(dst=indices[batch, kv_head, rows], src=best_indices)
        nisa.dma_copy(dst=scores[batch, kv_head, rows], src=best_scores)
    return work.finish()


def _score(q: Tensor, weights: Tensor, k: Tensor) -> Tile:
    """Sum ``weights * relu(q . k)`` over the heads on axis 0 of `q`."""
    dtype, key_tiles = operand_dtype(q, k), blocks(k.shape[0], KEY_TILE)
    transposed = [transpose(load_stack(k[keys], dtype)) for keys in key_tiles]
    sums = full((q.shape[1], k.shape[0]), 0.0)
    for head in range(q.shape[0]):
        q_t, weight = transpose([load(q[head], dtype)]), load(weights[head])
        for keys, k_t in zip(key_tiles, transposed, strict=True):
            dots = product(q_t, k_t)
            # The Scalar engine's ReLU may be off by an ULP, which would break ties.
            fill(dots, 0.0, where(dots, nl.less_equal, 0.0))
            scale_add(sums[:, keys], dots, weight, sums[:, keys])
    return sums
