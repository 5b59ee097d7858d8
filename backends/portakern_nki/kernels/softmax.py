"""The online softmax of a tile of queries."""

from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.scoring import Logits
from portakern_nki.kernels.selection import (
    FMIN,
    FMIN_STEP,
    INF,
    NAN,
    keep,
    where,
    where_number,
)
from portakern_nki.kernels.tiles import (
    Tile,
    add_product,
    combine,
    copy,
    empty,
    full,
    reciprocal,
    scale_add,
    transpose,
    update,
)


class OnlineSoftmax:
    """Running sums of ``exp(logit - row_max)``, alone and weighting the values."""

    def __init__(self, rows: int, value_dim: int) -> None:
        # Above FMIN, so that hidden keys get weight 0 even before any is visible.
        self.row_max = full((rows, 1), FMIN + FMIN_STEP)
        self.row_sum = full((rows, 1), 0.0)
        self.acc = full((rows, value_dim), 0.0)

    def add_keys(self, logits: Logits, v: Sequence[Tile]) -> None:
        factor = self._raise_max(logits.row_max)
        weights, tile_sum = empty(logits.values.shape, v[0].dtype), empty(factor.shape)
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
        add_product(self.acc, transpose([weights]), v, factor)

    def add_sink(self, sink: Tile) -> None:
        """Call this last, or a large sink would flush half-precision weights to 0."""
        factor = self._raise_max(sink)
        scale_add(self.row_sum, self.row_sum, factor, _decay(sink, self.row_max))
        update(self.acc, nl.multiply, factor)

    def finish(self) -> tuple[Tile, Tile]:
        """Return the weighted mean and ``lse``: 0 and -inf for a row with no weight."""
        has_weight = where(self.row_sum, nl.not_equal, 0.0)
        inverse = reciprocal(self.row_sum)
        keep(inverse, has_weight)
        update(self.acc, nl.multiply, inverse)

        # The Scalar engine's log gives garbage for 0 and NaN.
        lse = copy(self.row_sum)
        keep(lse, where(self.row_sum, nl.greater, 0.0), otherwise=1.0)
        nisa.activation(dst=lse, op=nl.log, data=lse)
        update(lse, nl.add, self.row_max)
        keep(lse, has_weight, otherwise=-INF)
        keep(lse, where_number(self.row_sum), otherwise=NAN)
        return self.acc, lse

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
