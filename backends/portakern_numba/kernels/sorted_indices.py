"""Sort a query's indices, nearly, and drop the unused ones.

Keys that share a page are then read together, which spares address translations.
"""

from typing import Any

from portakern_numba.jobs import SORT_BUCKETS, AttentionJob, AttentionScratch
from portakern_numba.kernels.blocks import Block, query_of
from portakern_numba.kernels.pages import checked_key, key_count
from portakern_numba.kernels.rows import locate, read_index
from portakern_numba.simd import routine

_KEYS_PER_BUCKET = 4


@routine
def sort_indices(
    job: AttentionJob, scratch: AttentionScratch, block: Block, first: int, stop: int
) -> tuple[int, bool]:
    """Fill ``scratch.sorted_indices`` from a run of slots, by a counting sort.

    Return their number, and whether an index lay past the last key.
    """
    indices: Any = job.indices
    unsorted, places = scratch.unsorted, scratch.buckets
    kv_len = key_count(job.kv.k.shape[2], job.kv)
    buckets, shift = min(SORT_BUCKETS, (stop - first) // _KEYS_PER_BUCKET + 1), 0
    while (kv_len - 1) >> shift >= buckets:
        shift += 1
    for bucket in range(buckets):
        places[bucket] = 0

    slots = locate(indices, block.batch, block.kv_head, query_of(block, 0))
    count, overshot = 0, False
    for slot in range(first, stop):
        key = read_index(indices, slots + slot * indices.step, unsorted)
        key = checked_key(key, job.kv, block.batch, kv_len, unsorted)
        if key >= kv_len:
            overshot = True
        elif key >= 0:
            unsorted[count] = key
            places[key >> shift] += 1
            count += 1

    place = 0
    for bucket in range(buckets):
        places[bucket], place = place, place + places[bucket]
    for index in range(count):
        key = unsorted[index]
        place = places[key >> shift]
        scratch.sorted_indices[place], places[key >> shift] = key, place + 1
    return count, overshot
