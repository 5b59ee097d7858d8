"""Pick and sort a query's best keys exactly, in time linear in the keys.

Scores map to integer *ranks*, lowest for the best. A radix select finds the rank
of the last winner, and a stable radix sort orders the winners, so that ties stay
in the order of their indices.
"""

from math import inf, nan

from portakern_numba.jobs import RADIX_BITS, IndexerJob, SelectScratch
from portakern_numba.kernels.blocks import Block
from portakern_numba.kernels.indexer import find_held_ranges, queries_of
from portakern_numba.kernels.pages import Keys, mark_keys
from portakern_numba.kernels.rows import locate
from portakern_numba.simd import (
    Pointer,
    Tensor,
    as_dtype,
    bits_of,
    extra,
    inline,
    itemsize,
    rebase,
    stored_pointer,
)

_DIGITS = 1 << RADIX_BITS
_RANK_BITS = 64
_LAST_RANK = 2**63 - 1
_NAN_RANK = _LAST_RANK - 2**32  # Of a float32, only the upper half is compared.
_FEW = 48  # Up to here, insertion sorts faster than counting.

_as_int32 = as_dtype("int32")


def select(job: IndexerJob, scratch: SelectScratch, task: int) -> None:
    unit, row = divmod(task, job.workspace.shape[1])
    batch, kv_head, _, first, rows, _ = queries_of(job, unit)
    if row >= rows:
        return
    query, top_k = first + row, job.indices.width
    find_held_ranges(scratch, job, Block(batch, kv_head, 1, query, 1, 0))
    start, visible = scratch.starts[0], scratch.stops[0] - scratch.starts[0]
    place = locate(job.workspace, unit, row, job.margin)
    scores = rebase(stored_pointer(scratch), place)

    ranks, winners = scratch.ranks, scratch.winners
    for key in range(visible):
        ranks[key] = _rank(scores[key])
    count = min(top_k, _apply_marks(visible, scores, job, scratch, batch))
    lowest_bit = _RANK_BITS - 8 * itemsize(scores)
    _gather_best(scratch, visible, count, lowest_bit)
    if count <= _FEW:
        _sort_by_insertion(winners, ranks, count)
    else:
        _sort_by_counting(scratch, count, lowest_bit)

    indices = _as_int32(rebase(scores, locate(job.indices, batch, kv_head, query)))
    for position in range(top_k):
        indices[position] = start + winners[position] if position < count else -1
    wanted: Tensor = job.scores
    if wanted.address:
        best = rebase(scores, locate(wanted, batch, kv_head, query))
        for position in range(top_k):
            best[position] = scores[winners[position]] if position < count else -inf


@extra
def _apply_marks(
    keys: int, scores: Pointer, job: IndexerJob, scratch: SelectScratch, batch: int
) -> int:
    """Rank the keys that have no page after all the others, and count the others."""
    if not job.kv.block_table.address:
        return keys
    block, unlisted = Block(batch, 0, 1, 0, 0, 0), rebase(scratch.starts, 0)
    run = Keys(block, scratch.starts[0], keys, unlisted)
    hidden, bad = mark_keys(scratch.marks, job.kv, run)
    for key in range(keys if hidden or bad else 0):
        if scratch.marks[key] == -inf:
            scratch.ranks[key] = _LAST_RANK
        elif scratch.marks[key] != 0:
            scratch.ranks[key], scores[key] = _NAN_RANK, nan
    return keys - hidden


@inline
def _rank(score: float) -> int:
    """Order scores from best to worst, with -0 equal to +0 and NaN last."""
    bits: int = bits_of(score)
    sign = bits >> (_RANK_BITS - 1)
    rank = sign - ((bits & _LAST_RANK) ^ sign)
    return rank if score == score else _NAN_RANK


@inline
def _digit(rank: int, shift: int) -> int:
    # Flipping the sign bit makes digits rise with the rank.
    return (rank ^ ~_LAST_RANK) >> shift & (_DIGITS - 1)


@inline
def _clear(counts: Pointer) -> None:
    for digit in range(_DIGITS):
        counts[digit] = 0


@inline
def _gather_best(
    scratch: SelectScratch, visible: int, count: int, lowest_bit: int
) -> None:
    """Put the indices of the `count` lowest ranks in ``winners``, lowest index first.

    Lists are filtered by storing first and counting after, because a branch on
    such data could not be predicted.
    """
    counts, contenders = scratch.counts, scratch.ranks
    # The last winner's rank is within [low, high]; `wanted` of the `tied` there win.
    low, high, wanted, tied = ~_LAST_RANK, _LAST_RANK, count, visible
    shift = _RANK_BITS
    while wanted < tied and shift > lowest_bit:
        shift -= RADIX_BITS
        _clear(counts)
        for position in range(tied):
            counts[_digit(contenders[position], shift)] += 1
        digit = 0
        while counts[digit] < wanted:
            wanted -= counts[digit]
            digit += 1
        kept = 0
        for position in range(tied):
            scratch.spare[kept] = contenders[position]
            kept += _digit(contenders[position], shift) == digit
        low ^= digit << shift
        high, tied, contenders = low + ((1 << shift) - 1), kept, scratch.spare

    found = 0
    for key in range(visible):
        rank = scratch.ranks[key]
        is_tied_winner = (low <= rank) & (rank <= high) & (wanted > 0)
        scratch.winners[found] = key
        found += (rank < low) | is_tied_winner
        wanted -= is_tied_winner


@inline
def _sort_by_insertion(winners: Pointer, ranks: Pointer, count: int) -> None:
    for done in range(1, count):
        key, position = winners[done], done
        while position and ranks[winners[position - 1]] > ranks[key]:
            winners[position] = winners[position - 1]
            position -= 1
        winners[position] = key


@inline
def _sort_by_counting(scratch: SelectScratch, count: int, lowest_bit: int) -> None:
    """The number of passes is even, so the result ends up in ``winners``."""
    counts, ranks = scratch.counts, scratch.ranks
    source, target = scratch.winners, scratch.spare
    for shift in range(lowest_bit, _RANK_BITS, RADIX_BITS):
        _clear(counts)
        for position in range(count):
            counts[_digit(ranks[source[position]], shift)] += 1
        before = 0
        for digit in range(_DIGITS):
            before, counts[digit] = before + counts[digit], before
        for position in range(count):
            key = source[position]
            digit = _digit(ranks[key], shift)
            place = counts[digit]
            target[place], counts[digit] = key, place + 1
        source, target = target, source
