"""Flash attention: blocks of queries stay on the chip while the keys stream past."""

from collections.abc import Sequence
from itertools import product as each
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import (
    KEY_TILE,
    Queries,
    Settings,
    key_blocks,
    locate,
    logits,
    require_trn2,
    visits,
)
from portakern_nki.kernels.selection import keep_rows, load_rows
from portakern_nki.kernels.softmax import OnlineSoftmax
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    heads_first,
    length,
    load,
    operand_dtype,
    own_share,
    plane,
    result_tensor,
    transpose,
)

# Query tiles that share each load and transposition of keys. At the largest head
# size, in float32, eight take a third of SBUF.
RESIDENT_TILES = 8


class _Resident(NamedTuple):
    queries: Queries
    q_t: list[Tile]
    softmax: OnlineSoftmax


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,  # (1, q_heads, q_len, 1)
    bounds: Tensor,  # (batch|1, 1, q_len, 2)
    mask: Tensor | None,  # (batch|1, q_heads|1, q_len|1, kv_len|1)
    seeing: Tensor,  # (batch|1, q_heads|1, q_len, 1), 0 for a query that sees no key
    seen: Tensor,  # (batch|1, kv_heads|1, kv_len, 1), 0 for a key that no query sees
    constants: tuple[Any, ...],
) -> tuple[Tensor, Tensor]:
    """Return the result, laid out like `q`, and ``(batch, q_heads, q_len, 1)`` lse."""
    require_trn2()
    settings, dtype = Settings(*constants), operand_dtype(q, k)
    result = result_tensor(
        (*q.shape[:3], v.shape[3]), nl.float32 if settings.unrounded else q.dtype
    )
    q, k, v, out = (heads_first(x, settings.seq_major) for x in (q, k, v, result))
    batches, q_heads, q_len, _ = q.shape
    kv_heads, group = k.shape[1], q_heads // k.shape[1]
    lse = result_tensor((batches, q_heads, q_len, 1))

    # A group's heads are adjacent in this list, since they read the same keys.
    tiles = list(each(blocks(q_len, PARTITIONS), range(group)))
    tasks = each(range(batches), range(kv_heads), blocks(len(tiles), RESIDENT_TILES))
    for batch, kv_head, block in own_share(list(tasks)):
        places = [(kv_head * group + member, rows) for rows, member in tiles[block]]
        residents = [
            _Resident(
                locate(bounds, mask, batch, head, rows),
                transpose([load(q[batch, head, rows], dtype)]),
                OnlineSoftmax(length(rows), v.shape[3]),
            )
            for head, rows in places
        ]
        flags = plane(seen, batch, kv_head)
        _stream_keys(residents, k[batch, kv_head], v[batch, kv_head], flags, settings)
        for (head, rows), (_, _, softmax) in zip(places, residents, strict=True):
            if sinks is not None:
                softmax.add_sink(load(sinks[0, head, rows]))
            mean, row_lse = softmax.finish()
            keep_rows(mean, load(plane(seeing, batch, head)[rows]))
            nisa.dma_copy(dst=out[batch, head, rows], src=mean)
            nisa.dma_copy(dst=lse[batch, head, rows], src=row_lse)
    return result, lse


def _stream_keys(
    residents: Sequence[_Resident],
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    settings: Settings,
) -> None:
    dtype = residents[0].q_t[0].dtype
    for keys in blocks(k.shape[0], KEY_TILE):
        visitors = [
            r for r in residents if visits(settings.spans, r.queries.rows, keys)
        ]
        if not visitors:
            continue
        parts = key_blocks(keys)
        k_t = transpose([load(k[part], dtype) for part in parts])
        values = [load_rows(v[part], load(seen[part]), dtype) for part in parts]
        for queries, q_t, softmax in visitors:
            softmax.add_keys(logits(q_t, k_t, queries, keys, settings), values)
