"""Turn a list of indices into the keys that the dense kernels walk.

The keys are sorted, and each row's range is turned into a run of *places* among them.
So whatever follows hides keys, and skips them, just as it does without a list.
"""

from typing import Any, NamedTuple

from portakern_numba.jobs import RADIX_BITS
from portakern_numba.kernels.blocks import Block, query_of
from portakern_numba.kernels.key_range import seen_by_all, seen_by_any, share_of
from portakern_numba.kernels.rows import locate, read_index
from portakern_numba.simd import Pointer, extra, inline, rebase, routine

_INDICES_PER_BUCKET = 4


class Walk(NamedTuple):
    """The keys that a block of rows is taken through."""

    start: int
    stop: int
    overshot: bool  # An index lay past the last key.


class Share(NamedTuple):
    part: int
    parts: int


@inline
def chosen_keys(job: Any, scratch: Any) -> Pointer:
    """Point at the keys that `follow_list` has found. Without lists, this is null."""
    return _chosen(rebase(scratch.starts, 0), job, scratch)


@extra
def _chosen(null: Pointer, job: Any, scratch: Any) -> Pointer:
    return scratch.chosen if job.lists.indices.address else null


@extra
def sharing_queries(q_len: int, job: Any) -> int:
    """Count the queries that have the same keys before them."""
    queries: int = job.lists.queries or q_len
    return queries


@inline
def list_of(lists: Any, block: Block, query: int) -> int:
    return locate(lists.indices, block.batch, block.kv_head, query // lists.queries)


@extra
def follow_list(
    dense: Walk, job: Any, scratch: Any, block: Block, slots: Share, tiles: Share
) -> Walk:
    """Take a share of the block's slots, and of their keys those in a share of the
    tiles, which are dealt in turn.
    """
    if not job.lists.indices.address:
        return dense
    seen = seen_by_any(scratch, block, 0, job.band.stop)
    count, overshot = _read(job.lists, scratch.unsorted, block, slots, seen)
    differ = seen_by_all(scratch, block, seen[0], seen[1]) != seen
    indices = _sort(scratch, count, job.lists.limit, differ)
    count = _expand(job, scratch.chosen, (indices, count), seen, tiles)
    for row in range(block.rows):
        start, stop = 0, count
        if differ:
            start = _place_of(scratch.starts[row], scratch.chosen, count)
            stop = _place_of(scratch.stops[row], scratch.chosen, count)
        scratch.starts[row], scratch.stops[row] = start, stop
    return Walk(0, count, overshot)


@routine
def _read(
    lists: Any, into: Pointer, block: Block, slots: Share, seen: tuple[int, int]
) -> tuple[int, bool]:
    """Count the indices that stand for a key in range, and say if any is past all."""
    indices, address = lists.indices, list_of(lists, block, query_of(block, 0))
    least, beyond = seen[0] // lists.keys, (seen[1] + lists.keys - 1) // lists.keys
    first, stop = share_of(0, indices.width, slots.part, slots.parts)
    count, overshot = 0, False
    for slot in range(first, stop):
        into[count] = index = read_index(indices, address + slot * indices.step, into)
        overshot |= index >= lists.limit
        count += least <= index < beyond
    return count, overshot


@routine
def _sort(scratch: Any, count: int, limit: int, exactly: bool) -> Pointer:
    """Sort ``scratch.unsorted`` by its digits, or else only by the highest.

    Even then keys that share a page are read together, which spares translations.
    """
    bits, top = 2, 0
    while bits < RADIX_BITS and _INDICES_PER_BUCKET << bits < count:
        bits += 1
    while (limit - 1) >> (top + bits):
        top += 1
    source, target, places = scratch.unsorted, scratch.unsorted + count, scratch.buckets
    mask = (1 << bits) - 1
    for shift in range(0 if exactly else top, top + bits, bits):
        for digit in range(mask + 1):
            places[digit] = 0
        for at in range(count):
            places[source[at] >> shift & mask] += 1
        place = 0
        for digit in range(mask + 1):
            places[digit], place = place, place + places[digit]
        for at in range(count):
            digit = source[at] >> shift & mask
            target[places[digit]], places[digit] = source[at], places[digit] + 1
        source, target = target, source
    return source


@routine
def _expand(
    job: Any,
    keys: Pointer,
    given: tuple[Pointer, int],
    seen: tuple[int, int],
    tiles: Share,
) -> int:
    """List the keys of sorted indices, in order even where an index is repeated."""
    (indices, count), size = given, job.lists.keys
    if size == tiles.parts == 1:
        for at in range(count):
            keys[at] = indices[at]
        return count
    at = found = 0
    while at < count:
        index, times = indices[at], 1
        while at + times < count and indices[at + times] == index:
            times += 1
        for key in range(max(seen[0], index * size), min(seen[1], (index + 1) * size)):
            if tiles.parts == 1 or key // job.tiling.keys % tiles.parts == tiles.part:
                for _ in range(times):
                    keys[found] = key
                    found += 1
        at += times
    return found


@inline
def _place_of(key: int, keys: Pointer, count: int) -> int:
    """Count the sorted keys that are less than `key`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low
