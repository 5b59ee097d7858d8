"""Find where keys lie. Only this file reads a block table.

An entry that names no page of the pool is followed to page 0 instead, and a *mark*
then takes the place of whatever was read there.
"""

from math import inf, nan
from typing import Any, NamedTuple

from portakern._contract.calls import KeyValues
from portakern_numba.kernels.blocks import Block, list_evenly, list_keys
from portakern_numba.kernels.rows import locate, read_index
from portakern_numba.kernels.tile import fill
from portakern_numba.simd import Pointer, Tensor, address_of, extra, inline, routine
from portakern_numba.simd.prefetching import Upcoming, upcoming_runs


class Keys(NamedTuple):
    """Some keys of one key head: a run of them, or those that a run of a list names."""

    block: Block
    first: int
    length: int
    chosen: Pointer  # the list, or null


@extra
def key_count(rows: int, kv: KeyValues) -> int:
    """Turn the rows of k into ``kv_len``."""
    entries: int = kv.block_table.width
    return rows * entries if kv.block_table.address else rows


@inline
def is_strided(keys: Keys, kv: KeyValues) -> bool:
    """Say whether each key is sure to lie one stride after the last."""
    return not address_of(keys.chosen) and key_count(1, kv) == 1


@routine
def list_stored(addresses: Pointer, tensor: Tensor, kv: Any, keys: Keys) -> None:
    """List where keys start in k, v or their scales. It may overrun by `STEPS`."""
    block, first, count, chosen = keys
    if _list_paged(False, addresses, tensor, kv, keys):
        return
    if address_of(chosen):
        head, stride = locate(tensor, block.batch, block.kv_head, 0), tensor.strides[2]
        for key in range(count):
            addresses[key] = head + chosen[first + key] * stride
    else:
        list_keys(addresses, tensor, block, first, count)


@extra
def _list_paged(
    unpaged: bool, addresses: Pointer, tensor: Tensor, kv: KeyValues, keys: Keys
) -> bool:
    if not kv.block_table.address:
        return unpaged
    (block, first, count, chosen), (pages, _, page_size, _) = keys, kv.k.shape
    entry, row = divmod(first, page_size)
    listed = 0
    while listed < count:
        run = page_size - row
        if address_of(chosen):
            (entry, row), run = divmod(chosen[first + listed], page_size), 1
        page = _page(kv, block.batch, entry, addresses)
        start = locate(tensor, page if 0 <= page < pages else 0, block.kv_head, row)
        run = min(run, count - listed)
        list_evenly(addresses + listed, start, tensor.strides[2], run)
        listed, entry, row = listed + run, entry + 1, 0
    return True


@extra
def by_page(rows: Upcoming, kv: KeyValues, keys: Keys) -> Upcoming:
    """Prefetch the pages that begin among adjacent rows, if they are as much memory."""
    page_size, pages = kv.k.shape[2], 0
    if not kv.block_table.address or address_of(keys.chosen) or keys.length % page_size:
        return rows
    for key in range(-keys.first % page_size, keys.length, page_size):
        rows.addresses[pages] = rows.addresses[key]
        pages += 1
    return upcoming_runs(rows.addresses, pages, page_size * rows.size)


@extra
def checked_key(key: int, kv: KeyValues, batch: int, kv_len: int, like: Pointer) -> int:
    """Turn a key with no page into an unused slot, and a bad one into a bad index."""
    if not (kv.block_table.address and 0 <= key < kv_len):
        return key
    page = _page(kv, batch, key // kv.k.shape[2], like)
    return -1 if page < 0 else key if page < kv.k.shape[0] else kv_len


@inline
def mark_keys(marks: Pointer, kv: KeyValues, keys: Keys) -> tuple[int, int]:
    """Write what keys add to their scores: ``-inf`` with no page, NaN with a bad one,
    and else 0. Count the keys of each of the two kinds.
    """
    hidden = bad = marked = 0
    (block, first, count, chosen), (pages, _, page_size, _) = keys, kv.k.shape
    entry, row = divmod(first, page_size)
    fill(marks, count, 0.0)
    while marked < count:
        run = min(page_size - row, count - marked)
        if address_of(chosen):
            entry, run = chosen[first + marked] // page_size, 1
        page = _page(kv, block.batch, entry, marks)
        if not 0 <= page < pages:
            for key in range(marked, marked + run):
                marks[key] = -inf if page < 0 else nan
            hidden, bad = (hidden + run, bad) if page < 0 else (hidden, bad + run)
        marked, entry, row = marked + run, entry + 1, 0
    return hidden, bad


@inline
def _page(kv: KeyValues, batch: int, entry: int, like: Pointer) -> int:
    return read_index(kv.block_table, locate(kv.block_table, batch, entry, 0), like)
