"""Flash attention: blocks of queries stay on the chip while the keys stream past."""

from collections.abc import Iterator, Sequence
from itertools import product as each
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import (
    KEY_TILE,
    Queries,
    Rules,
    Settings,
    key_blocks,
    logits,
    require_trn2,
    visits,
)
from portakern_nki.kernels.selection import keep_rows, load_rows
from portakern_nki.kernels.softmax import OnlineSum
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    add_product,
    blocks,
    full,
    heads_first,
    length,
    load,
    operand_dtype,
    own_share,
    plane,
    result_tensor,
    transpose,
    update,
)

# Query tiles that share each load and transposition of keys. At the largest head
# size, in float32, eight take a third of SBUF.
RESIDENT_TILES = 8


class _Resident(NamedTuple):
    head: int
    queries: Queries
    q_t: list[Tile]
    total: OnlineSum


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,  # (1, q_heads, q_len, 1)
    with_rest: bool,
    bounds: Tensor,  # these four are the `Rules`
    mask: Tensor | None,
    bias: Tensor | None,
    alibi: Tensor | None,
    constants: tuple[Any, ...],
    seeing: Tensor,  # (batch|1, q_heads|1, q_len, 1), 0 for a query that sees no key
    seen: Tensor,  # (batch|1, kv_heads|1, kv_len, 1), 0 for a key that no query sees
) -> tuple[Tensor, ...]:
    """Return the result, laid out like `q`, then lse, and its rest if asked.

    Those two are ``(batch, q_heads, q_len, 1)``.
    """
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    result = result_tensor(
        (*q.shape[:3], v.shape[3]), nl.float32 if settings.unrounded else q.dtype
    )
    q, k, v, out = (heads_first(x, settings.seq_major) for x in (q, k, v, result))
    lses = [result_tensor((*q.shape[:3], 1)) for _ in range(1 + with_rest)]
    dtype = operand_dtype(q, k)

    for batch, kv_head, residents in _own_residents(q, k, rules):
        cache, flags = (batch, kv_head), plane(seen, batch, kv_head)
        sums = [full((length(r.queries.rows), v.shape[3]), 0.0) for r in residents]
        for keys, k_t, visitors in _stream_keys(residents, k[cache], settings):
            values = [
                load_rows(v[cache][part], load(flags[part]), dtype)
                for part in key_blocks(keys)
            ]
            for index in visitors:
                _, queries, q_t, total = residents[index]
                scored = logits(q_t, k_t, queries, keys, settings)
                weights, factor = total.add_keys(scored, dtype)
                add_product(sums[index], transpose([weights]), values, factor)
        for (head, queries, _, total), acc in zip(residents, sums, strict=True):
            at = batch, head, queries.rows
            # It comes last, or a large sink would flush half-precision weights to 0.
            if sinks is not None:
                sink = load(sinks[0, head, queries.rows])
                update(acc, nl.multiply, total.add_sink(sink))
            _store(lses, at, total.finish(acc, with_rest))
            keep_rows(acc, load(plane(seeing, batch, head)[queries.rows]))
            nisa.dma_copy(dst=out[at], src=acc)
    return result, *lses


def softmax_sums(
    q: Tensor,
    k: Tensor,
    bounds: Tensor,  # these five as in `attention`
    mask: Tensor | None,
    bias: Tensor | None,
    alibi: Tensor | None,
    constants: tuple[Any, ...],
) -> tuple[Tensor, ...]:
    """Return each query's highest logit, and its sum of ``exp(logit - highest)``."""
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    q, k = (heads_first(x, settings.seq_major) for x in (q, k))
    results = tuple(result_tensor((*q.shape[:3], 1)) for _ in range(2))
    for batch, kv_head, residents in _own_residents(q, k, rules):
        for keys, k_t, visitors in _stream_keys(residents, k[batch, kv_head], settings):
            for index in visitors:
                _, queries, q_t, total = residents[index]
                total.add_keys(logits(q_t, k_t, queries, keys, settings))
        for head, queries, _, total in residents:
            _store(results, (batch, head, queries.rows), (total.row_max, total.row_sum))
    return results


def _own_residents(
    q: Tensor, k: Tensor, rules: Rules
) -> Iterator[tuple[int, int, list[_Resident]]]:
    """Load each of this core's blocks of queries. Give its batch row and key head."""
    batches, q_heads, q_len, _ = q.shape
    kv_heads, group, dtype = k.shape[1], q_heads // k.shape[1], operand_dtype(q, k)
    # A group's heads are adjacent in this list, since they read the same keys.
    tiles = list(each(blocks(q_len, PARTITIONS), range(group)))
    tasks = each(range(batches), range(kv_heads), blocks(len(tiles), RESIDENT_TILES))
    for batch, kv_head, block in own_share(list(tasks)):
        residents = []
        for rows, member in tiles[block]:
            head = kv_head * group + member
            queries = rules.locate(batch, head, rows)
            q_t = transpose([load(q[batch, head, rows], dtype)])
            residents.append(_Resident(head, queries, q_t, OnlineSum(queries)))
        yield batch, kv_head, residents


def _stream_keys(
    residents: Sequence[_Resident], k: Tensor, settings: Settings
) -> Iterator[tuple[slice, list[Tile], list[int]]]:
    """Load and transpose each tile of keys that some visit. Give their indices too."""
    dtype = residents[0].q_t[0].dtype
    for keys in blocks(k.shape[0], KEY_TILE):
        visitors = [
            index
            for index, resident in enumerate(residents)
            if visits(settings.spans, resident.queries.rows, keys)
        ]
        if visitors:
            k_t = transpose([load(k[part], dtype) for part in key_blocks(keys)])
            yield keys, k_t, visitors


def _store(
    results: Sequence[Tensor], at: tuple[int, int, slice], columns: Sequence[Tile]
) -> None:
    for result, column in zip(results, columns, strict=True):
        nisa.dma_copy(dst=result[at], src=column)
