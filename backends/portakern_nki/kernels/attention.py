"""Flash attention: blocks of queries stay on the chip while the keys stream past.

The keys come in sections of several tiles, so the sums are rarely rescaled.
"""

from collections.abc import Sequence
from itertools import product as each
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import CORES, Work
from portakern_nki.kernels.scoring import (
    Queries,
    Rules,
    Settings,
    require_trn2,
    write_logits,
)
from portakern_nki.kernels.selection import FMIN, keep_rows
from portakern_nki.kernels.softmax import OnlineSum
from portakern_nki.kernels.spans import KEY_TILE
from portakern_nki.kernels.stacks import load_stack, transpose
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    empty,
    heads_first,
    length,
    load,
    operand_dtype,
    plane,
    within,
)

# Query tiles that share each load and transposition of keys. At the largest head
# size, in float32, eight take a third of SBUF.
RESIDENT_TILES = 8


class _Task(NamedTuple):
    batch: int
    kv_head: int
    tiles: Sequence[tuple[slice, int]]  # rows, and which of the group's heads
    part: int
    keys: slice


class _Resident(NamedTuple):
    at: tuple[int, int, slice]  # batch row, head and rows
    queries: Queries
    q_t: list[Tile]
    total: OnlineSum


def section_length(*head_sizes: int) -> int:
    """Count the keys of a section. With their values, they take up to 32 KiB."""
    return KEY_TILE * min(1024 // max(head_sizes), 4)


def count_blocks(tiles: int, caches: int) -> int:
    """Count the blocks of a key head's query tiles, for the cores to share evenly."""
    count = -(-tiles // RESIDENT_TILES)
    return min(count + count * caches % CORES, tiles)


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
    seeing: Tensor | None,  # (batch|1, q_heads|1, q_len, 1), 0 if a query sees no key
    seen: Tensor | None,  # (batch|1, kv_heads|1, kv_len, 1), 0 if no query sees a key
) -> tuple[Tensor, ...]:
    """Return the result, laid out like `q`, then lse, and its rest if asked.

    Those two are ``(batch, q_heads, q_len, 1)``.
    """
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    q, k, v = (heads_first(x, settings.seq_major) for x in (q, k, v))
    work = Work(_tasks(q, k, 1))
    dtype = nl.float32 if settings.unrounded else q.dtype
    shape = *q.shape[:3], v.shape[3]
    results = _allocate(work, shape, dtype, settings.seq_major, with_rest)
    for task in work.own:
        for at, total in _attend(task, q, k, v, seen, rules, settings):
            total.close(v.shape[3])
            _finish(results, at, total, sinks, seeing)
    return work.finish()


def softmax_sums(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    parts: int,
    bounds: Tensor,  # the rest as in `attention`
    mask: Tensor | None,
    bias: Tensor | None,
    alibi: Tensor | None,
    constants: tuple[Any, ...],
    seen: Tensor | None,
) -> tuple[Tensor, ...]:
    """Cut the keys into parts, and return the `OnlineSum.close` of each.

    The results are ``(parts * batch, q_heads, q_len, n)``.
    """
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    q, k = (heads_first(x, settings.seq_major) for x in (q, k))
    v = None if v is None else heads_first(v, settings.seq_major)
    value_dim = 0 if v is None else v.shape[3]
    work, (batches, *shape, _) = Work(_tasks(q, k, parts)), q.shape
    results = [
        work.result(name, (parts * batches, *shape, width))
        for name, width in (("shift", 1), ("row_sum", 1), ("acc", value_dim))
        if width
    ]
    for task in work.own:
        for (batch, *at), total in _attend(task, q, k, v, seen, rules, settings):
            _store(results, (task.part * batches + batch, *at), total.close(value_dim))
    return work.finish()


def merge_sums(
    shift: Tensor,  # these three from `softmax_sums`
    row_sum: Tensor,
    acc: Tensor,
    parts: int,
    sinks: Tensor | None,
    seeing: Tensor | None,
    with_rest: bool,
    seq_major: bool,
    dtype_name: str,
) -> tuple[Tensor, ...]:
    """Return what `attention` does."""
    batches, (heads, q_len) = acc.shape[0] // parts, acc.shape[1:3]
    work = Work(each(range(batches), range(heads), blocks(q_len, PARTITIONS)))
    shape, dtype = (batches, *acc.shape[1:]), getattr(nl, dtype_name)
    results = _allocate(work, shape, dtype, seq_major, with_rest)
    for batch, head, rows in work.own:
        total = OnlineSum(length(rows), FMIN)
        for part in range(batch, parts * batches, batches):
            total.add_sums(*(load(x[part, head, rows]) for x in (shift, row_sum, acc)))
        _finish(results, (batch, head, rows), total, sinks, seeing)
    return work.finish()


def _tasks(q: Tensor, k: Tensor, parts: int) -> list[_Task]:
    batches, q_heads, q_len, _ = q.shape
    _, kv_heads, kv_len, _ = k.shape
    # A group's heads are adjacent in this list, since they read the same keys.
    tiles = list(each(blocks(q_len, PARTITIONS), range(q_heads // kv_heads)))
    size = -(-len(tiles) // count_blocks(len(tiles), batches * kv_heads * parts))
    runs = blocks(kv_len, -(-kv_len // (parts * KEY_TILE)) * KEY_TILE)
    # The cores take turns along this list, so tasks that cost the same are adjacent.
    return [
        _Task(batch, kv_head, tiles[block], *run)
        for block, batch, kv_head, run in each(
            blocks(len(tiles), size), range(batches), range(kv_heads), enumerate(runs)
        )
    ]


def _attend(
    task: _Task,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    seen: Tensor | None,
    rules: Rules,
    settings: Settings,
) -> list[tuple[tuple[int, int, slice], OnlineSum]]:
    """Take a task's keys past its queries. Give each tile's place and sums."""
    dtype, cache = operand_dtype(q, k), (task.batch, task.kv_head)
    residents = []
    for rows, member in task.tiles:
        at = task.batch, task.kv_head * (q.shape[1] // k.shape[1]) + member, rows
        queries = Queries(rules, settings.spans, *at)
        total = OnlineSum(length(rows), queries.lowest_logit)
        residents.append(_Resident(at, queries, transpose([load(q[at], dtype)]), total))

    size = section_length(*(x.shape[3] for x in (k, v) if x is not None))
    for section in blocks(task.keys.stop, size, task.keys.start):
        key_tiles = []
        for keys in blocks(section.stop, KEY_TILE, section.start):
            if any(resident.queries.span.visits(keys) for resident in residents):
                k_t = transpose(load_stack(k[cache][keys], dtype))
                flags = None if seen is None else plane(seen, *cache)[keys]
                values = [] if v is None else load_stack(v[cache][keys], dtype, flags)
                key_tiles.append((keys, k_t, values))
        for resident in residents:
            if resident.queries.span.visits(section):
                _add_section(resident, section, key_tiles, settings)
    return [(resident.at, resident.total) for resident in residents]


def _add_section(
    resident: _Resident,
    section: slice,
    key_tiles: Sequence[tuple[slice, list[Tile], list[Tile]]],
    settings: Settings,
) -> None:
    _, queries, q_t, total = resident
    visited = queries.span.clip(section)
    key_tiles = [tile for tile in key_tiles if queries.span.visits(tile[0])]
    logits = empty((total.rows, length(visited)))
    maxima, values = empty((total.rows, len(key_tiles))), []
    for index, (whole, k_t, stack) in enumerate(key_tiles):
        keys = queries.span.clip(whole)
        own = within(keys, whole)
        k_t = [strip[:, own] for strip in k_t]
        places = logits[:, within(keys, visited)], maxima[:, index : index + 1]
        write_logits(*places, q_t, k_t, queries, keys, settings)
        values += stack[own.start // PARTITIONS : -(-own.stop // PARTITIONS)]
    total.add_keys(logits, maxima, values)


def _allocate(
    work: Work[Any], shape: Sequence[int], dtype: Any, seq_major: bool, with_rest: bool
) -> list[Tensor]:
    batches, heads, q_len, dim = shape
    stored = (batches, q_len, heads, dim) if seq_major else shape
    out = heads_first(work.result("out", stored, dtype), seq_major)
    names = ("lse", "lse_rest")[: 1 + with_rest]
    return [out, *(work.result(name, (batches, heads, q_len, 1)) for name in names)]


def _finish(
    results: Sequence[Tensor],
    at: tuple[int, int, slice],
    total: OnlineSum,
    sinks: Tensor | None,
    seeing: Tensor | None,
) -> None:
    batch, head, rows = at
    if sinks is not None:
        total.add_sink(load(sinks[0, head, rows]))
    tiles = total.finish(with_rest=len(results) > 2)
    if seeing is not None:
        keep_rows(tiles[0], load(plane(seeing, batch, head)[rows]))
    _store(results, at, tiles)


def _store(
    results: Sequence[Tensor], at: tuple[Any, ...], tiles: Sequence[Tile]
) -> None:
    for result, tile in zip(results, tiles, strict=True):
        nisa.dma_copy(dst=result[at], src=tile)
