"""An exact top-k over rows of any length, from instructions that find eight at once.

Those search at most 16,384 values, so the best keys so far are merged with one chunk
of new keys at a time. The search takes the earlier of equal values, and the best keys
so far come first in a row, so ties go to the lower index.
"""

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import Queries, hide_out_of_range
from portakern_nki.kernels.selection import (
    FMIN,
    FMIN_STEP,
    INF,
    NAN,
    fill,
    where,
    where_nan,
)
from portakern_nki.kernels.tiles import Tile, blocks, copy, empty, full, length

CHUNK = 8192

# The search cannot order NaN, and overwrites what it has found with -inf. So hidden
# keys, NaN and -inf are ranked as the three lowest finite floats, and other scores are
# clamped to the fourth lowest.
TAKEN = -INF
HIDDEN, NAN_RANK, MINUS_INF_RANK, LOWEST_RANK = (FMIN + n * FMIN_STEP for n in range(4))


class TopK:
    """For each of a tile of queries, the best keys of the chunks merged so far."""

    def __init__(self, rows: int, count: int, kv_len: int) -> None:
        self.count, self.slots = count, -(-count // 8) * 8
        shape = rows, self.slots + min(kv_len, CHUNK)
        self.ranks, self.keys = full(shape, HIDDEN), full(shape, -1, nl.int32)

    def add(self, scores: Tile, queries: Queries, keys: slice, chunk: slice) -> None:
        """Enter the scores of some of a chunk's keys, overwriting them."""
        nans, infinite = where_nan(scores), where(scores, nl.equal, -INF)
        nisa.tensor_scalar(
            dst=scores,
            data=scores,
            op0=nl.maximum,
            operand0=LOWEST_RANK,
            op1=nl.add,
            operand1=0.0,  # makes -0 into +0
        )
        fill(scores, MINUS_INF_RANK, infinite)
        fill(scores, NAN_RANK, nans)
        hide_out_of_range(scores, queries, keys)
        first = self.slots + keys.start - chunk.start
        nisa.tensor_copy(dst=self.ranks[:, first : first + length(keys)], src=scores)

    def merge(self, chunk: slice) -> None:
        """Keep the best of the previous winners and of a chunk that was entered."""
        width, shape = self.slots + length(chunk), (self.ranks.shape[0], self.slots)
        ranks, keys = self.ranks[:, :width], self.keys[:, :width]
        nisa.iota(
            dst=keys[:, self.slots :], pattern=[[1, length(chunk)]], offset=chunk.start
        )
        best, places = empty(shape), empty(shape, nl.uint32)
        for eight in blocks(self.slots, 8):
            found = best[:, eight]
            nisa.max8(dst=found, src=ranks)
            # The positions that nc_match_replace8 offers list ties backwards.
            nisa.nc_find_index8(dst=places[:, eight], data=ranks, vals=found)
            nisa.nc_match_replace8(dst=ranks, data=ranks, vals=found, imm=TAKEN)
        winners = empty(shape, nl.int32)
        nisa.nc_n_gather(dst=winners, data=keys, indices=places)
        nisa.tensor_copy(dst=ranks[:, : self.slots], src=best)
        nisa.tensor_copy(dst=keys[:, : self.slots], src=winners)

    def finish(self) -> tuple[Tile, Tile]:
        """Return indices and scores, with -1 and -inf in the slots left unused.

        A slot starts as -1 with the rank of a hidden key. It wins ties, so no hidden
        key can replace it.
        """
        ranks = self.ranks[:, : self.count]
        scores = copy(ranks)
        fill(scores, -INF, where(ranks, nl.less_equal, MINUS_INF_RANK))
        fill(scores, NAN, where(ranks, nl.equal, NAN_RANK))
        return self.keys[:, : self.count], scores
