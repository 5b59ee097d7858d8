"""Gather what a *patch* reads: a block of queries, against a run of their slots.

Neighbouring queries list mostly the same keys. So each key is copied once, widened and
aligned, into the patch's *union*, and the lists name those copies. Two rows come before
them: zeros, for slots that are hidden, and NaN, for an index past the keys.
"""

from math import inf, nan
from typing import Any, NamedTuple

from portakern_numba.jobs import LIST_STEP, SPECIAL_ROWS
from portakern_numba.kernels.blocks import Block, list_rows, query_of
from portakern_numba.kernels.key_range import find_ranges
from portakern_numba.kernels.listed_products import RowLists, dot_listed
from portakern_numba.kernels.lists import list_of
from portakern_numba.kernels.pages import Keys, checked_key, key_count, list_stored
from portakern_numba.kernels.rows import read_index, read_saturating
from portakern_numba.kernels.scales import OF_K, OF_V, stage_stored
from portakern_numba.kernels.tile import cut, fill
from portakern_numba.simd import Pointer, inline, routine, store
from portakern_numba.simd.matrices import Matrix

_ZEROS, _NANS = range(SPECIAL_ROWS)
_SCATTER = 0x9E3779B1  # Odd, and with no pattern in its bits.


class Patch(NamedTuple):
    first: int  # slot, counting each key of a block as one
    lists: RowLists
    keys: int  # in the union


@inline
def first_block(job: Any, chain: int, number: int) -> Block:
    """Find a block of rows in the first head of a *chain*, which shares its lists."""
    (_, q_heads, q_len, _), kv_heads = job.q.shape, job.kv.k.shape[1]
    batch, kv_head = divmod(chain * job.patching.heads, kv_heads)
    group, first = q_heads // kv_heads, number * job.patching.queries
    queries = min(job.patching.queries, q_len - first)
    return Block(batch, kv_head, group, first * group, queries * group, 0)


@routine
def list_patch(job: Any, scratch: Any, block: Block, first: int) -> Patch:
    """List the keys in range of each row, and put them in ``scratch.chosen``.

    Stop at a query whose keys might not fit.
    """
    patching, lists = job.patching, job.lists
    offsets = Matrix(scratch.offsets, patching.slot_pitch)
    slots = first, min(first + patching.slots, lists.indices.width * lists.keys)
    find_ranges(scratch, job, block)
    row = keys = longest = 0
    while row < block.rows and keys + patching.slots <= patching.union:
        count = _list_row(job, scratch, block, row, slots)
        keys = _join_union(job, scratch, cut(offsets, row, 0).data, count, keys)
        for slot in range(count, count + LIST_STEP):
            offsets.data[row * offsets.pitch + slot] = _ZEROS
        for member in range(row, row + block.group):
            scratch.counts[member] = count
            if member > row:
                _copy_words(cut(offsets, member, 0), cut(offsets, row, 0), count)
        row, longest = row + block.group, max(longest, count)
    row_lists = RowLists(offsets, scratch.counts, row, longest, patching.span)
    return Patch(first, row_lists, keys)


@inline
def _copy_words(target: Matrix, source: Matrix, count: int) -> None:
    for at in range(count + LIST_STEP):
        target.data[at] = source.data[at]


@routine
def _list_row(
    job: Any, scratch: Any, block: Block, row: int, slots: tuple[int, int]
) -> int:
    """Write the keys that a row sees in place of its offsets, and count them.

    A bad index becomes ``kv_len``.
    """
    lists, at = job.lists, row * job.patching.slot_pitch
    keys, origins = scratch.offsets + at, scratch.origins + at
    start, stop = scratch.starts[row], scratch.stops[row]
    kv_len = key_count(job.kv.k.shape[2], job.kv)
    column, within = divmod(slots[0], lists.keys)
    address = list_of(lists, block, query_of(block, row)) + column * lists.indices.step
    count = 0
    for slot in range(slots[1] - slots[0]):
        index = read_index(lists.indices, address, keys)
        key = index * lists.keys + within
        within += 1
        if within == lists.keys:
            address, within = address + lists.indices.step, 0
        if index >= lists.limit:
            key = kv_len
        elif index >= 0 and start <= key < stop:
            key = checked_key(key, job.kv, block.batch, kv_len, keys)
        else:
            continue
        keys[count], origins[count] = key, slot
        count += key >= 0
    return count


@routine
def _join_union(job: Any, scratch: Any, listed: Pointer, count: int, size: int) -> int:
    """Turn keys into the offsets of their rows in the union. Return its new `size`.

    The table is only a guess, so it is never cleared. After a collision a key is in the
    union twice, which costs time and nothing else.
    """
    bits, pitch = job.patching.table_bits, job.patching.pitch
    table, chosen = scratch.table, scratch.chosen
    kv_len = key_count(job.kv.k.shape[2], job.kv)
    for slot in range(count):
        key = listed[slot]
        entry = (key + (key >> bits) * _SCATTER) & ((1 << bits) - 1)
        place = table[entry]
        if not (0 <= place < size and chosen[place] == key):
            if key == kv_len:
                listed[slot] = _NANS * pitch
                continue
            table[entry], chosen[size] = size, key
            place, size = size, size + 1
        listed[slot] = (place + SPECIAL_ROWS) * pitch
    return size


@inline
def union_rows(job: Any, rows: Pointer) -> Matrix:
    return cut(Matrix(rows, job.patching.pitch), SPECIAL_ROWS, 0)


@routine
def stage_union(job: Any, scratch: Any, block: Block, count: int, of_v: bool) -> None:
    rows, pitch = scratch.values if of_v else scratch.keys, job.patching.pitch
    fill(rows + _ZEROS * pitch, pitch, 0.0)
    fill(rows + _NANS * pitch, pitch, nan)
    keys, copies = Keys(block, 0, count, scratch.chosen), union_rows(job, rows)
    list_stored(scratch.addresses, job.kv.v if of_v else job.kv.k, job.kv, keys)
    stage_stored(copies, scratch.addresses, job.kv, scratch, keys, of_v)


@routine
def score_patch(job: Any, scratch: Any, block: Block, patch: Patch) -> RowLists:
    """Fill ``scratch.scores`` with logits, and pad each row with minus infinity.

    Stage the values too, and return the lists without what a bias hides.
    """
    patching, lists = job.patching, patch.lists
    scores = Matrix(scratch.scores, patching.slot_pitch)
    stage_union(job, scratch, block, patch.keys, OF_K)
    queries = Matrix(scratch.queries, patching.pitch)
    dot_listed(queries, scratch.keys, scores, lists, job.q.width)
    if job.scoring.bias.address:
        lists = _add_bias(job, scratch, block, patch)
    for row in range(block.rows):
        store(cut(scores, row, lists.counts[row]).data, -inf)
    stage_union(job, scratch, block, patch.keys, OF_V)
    return lists


@routine
def _add_bias(job: Any, scratch: Any, block: Block, patch: Patch) -> RowLists:
    given, pitch = job.scoring.bias, job.patching.slot_pitch
    offsets, counts, rows, longest, span = patch.lists
    slots = min(job.patching.slots, job.lists.indices.width - patch.first)
    list_rows(scratch.addresses, given, block, patch.first)
    read_saturating(Matrix(scratch.bias, pitch), given, scratch.addresses, rows, slots)
    bad = _NANS * job.patching.pitch
    for row in range(rows):
        at, origins = row * pitch, origins_of(job, scratch, block, row)
        scores, listed = scratch.scores + at, offsets.data + at
        shown = scratch.shown + at
        for slot in range(counts[row]):
            bias = scratch.bias[at + origins[slot]]
            hides = bias == -inf and listed[slot] != bad
            scores[slot] = bias if hides else scores[slot] + bias
            shown[slot] = _ZEROS if hides else listed[slot]
        for slot in range(counts[row], counts[row] + LIST_STEP):
            shown[slot] = _ZEROS
    return RowLists(Matrix(scratch.shown, pitch), counts, rows, longest, span)


@inline
def origins_of(job: Any, scratch: Any, block: Block, row: int) -> Pointer:
    """Say which of the patch's slots each place in a row's list came from."""
    return scratch.origins + (row - row % block.group) * job.patching.slot_pitch
