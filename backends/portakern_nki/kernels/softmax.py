"""The sum of an online softmax, for a tile of queries."""

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import Logits, Queries
from portakern_nki.kernels.selection import (
    FMIN,
    INF,
    NAN,
    keep,
    where,
    where_number,
)
from portakern_nki.kernels.tiles import (
    DType,
    Tile,
    combine,
    copy,
    empty,
    full,
    length,
    reciprocal,
    scale_add,
    update,
)


class OnlineSum:
    """The running sum of ``exp(logit - row_max)``."""

    def __init__(self, queries: Queries) -> None:
        # Above a hidden key's logit, so that it gets weight 0 before any is visible.
        self.row_max = full((length(queries.rows), 1), queries.lowest_logit)
        self.row_sum = full(self.row_max.shape, 0.0)

    def add_keys(self, logits: Logits, dtype: DType = nl.float32) -> tuple[Tile, Tile]:
        """Return their weights, and the factor by which earlier weights shrink."""
        factor = self._raise_max(logits.row_max)
        weights, tile_sum = empty(logits.values.shape, dtype), empty(factor.shape)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=logits.values,
            bias=combine(self.row_max, nl.multiply, -1.0),
            reduce_op=nl.add,
            reduce_res=tile_sum,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        scale_add(self.row_sum, self.row_sum, factor, tile_sum)
        return weights, factor

    def add_sink(self, sink: Tile) -> Tile:
        """Return the factor by which earlier weights shrink."""
        factor = self._raise_max(sink)
        scale_add(self.row_sum, self.row_sum, factor, _decay(sink, self.row_max))
        return factor

    def finish(self, acc: Tile, with_rest: bool) -> list[Tile]:
        """Divide `acc` by the sum. Return ``lse``, and its rest if asked.

        A row with no weight gets 0, -inf and 0.
        """
        has_weight = where(self.row_sum, nl.not_equal, 0.0)
        inverse = reciprocal(self.row_sum)
        keep(inverse, has_weight)
        update(acc, nl.multiply, inverse)

        # The Scalar engine's log gives garbage for 0 and NaN.
        log_sum = copy(self.row_sum)
        keep(log_sum, where(self.row_sum, nl.greater, 0.0), otherwise=1.0)
        nisa.activation(dst=log_sum, op=nl.log, data=log_sum)
        lse = combine(log_sum, nl.add, self.row_max)
        keep(lse, has_weight, otherwise=-INF)
        keep(lse, where_number(self.row_sum), otherwise=NAN)
        if not with_rest:
            return [lse]
        rest = combine(self.row_max, nl.subtract, lse)
        update(rest, nl.add, log_sum)
        keep(rest, has_weight)
        return [lse, rest]

    def _raise_max(self, candidate: Tile) -> Tile:
        """Return the factor that carries the sums over to the new maximum."""
        previous = self.row_max
        self.row_max = combine(previous, nl.maximum, candidate)
        return _decay(previous, self.row_max)


def _decay(low: Tile, high: Tile) -> Tile:
    """Compute ``exp(low - high)``, and exactly 1 where they are equal.

    Otherwise the error of exp(0) would compound with every tile of keys.
    """
    gap = combine(low, nl.subtract, high)
    same, factor = combine(gap, nl.equal, 0.0), empty(gap.shape)
    # Where they are equal, exp(gap + same * FMIN) is 0, and adding `same` gives 1.
    nisa.activation(dst=factor, op=nl.exp, data=same, scale=FMIN, bias=gap)
    update(factor, nl.add, same)
    return factor
