"""The sums of an online softmax, for a tile of queries."""

from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import FMIN, INF, fill, unless, where
from portakern_nki.kernels.stacks import transpose
from portakern_nki.kernels.tiles import (
    BANK,
    Tile,
    add_product,
    blocks,
    combine,
    empty,
    full,
    product,
    reciprocal,
    reduce_last,
    scale_add,
    update,
)


class OnlineSum:
    """The running sums of the weights ``exp(logit + shift)``, and of weighted values.

    The `shift` is minus the highest logit. The first keys create the tiles, so that
    nothing is zeroed or rescaled for them.
    """

    def __init__(self, rows: int, lowest_logit: float) -> None:
        self.rows = rows
        # Above a hidden key's logit, so that it gets weight 0 before any is visible.
        self.shift: Tile = -lowest_logit
        self.row_sum: Tile = None
        self.acc: Tile = None

    def add_keys(self, logits: Tile, maxima: Tile, values: Sequence[Tile]) -> None:
        """Take logits, the row maxima of their parts, and a stack of values, if any."""
        if maxima.shape[1] > 1:
            maxima = reduce_last(maxima, nl.maximum)
        factor = self._raise_max(maxima)
        weights = empty(logits.shape, values[0].dtype if values else nl.float32)
        added = empty(maxima.shape)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=logits,
            bias=self.shift,
            reduce_op=nl.add,
            reduce_res=added,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        if factor is None:
            self.row_sum = added
        else:
            scale_add(self.row_sum, self.row_sum, factor, added)
        if values:
            self._add_values(transpose([weights]), values, factor)

    def add_sums(self, shift: Tile, row_sum: Tile, acc: Tile) -> None:
        """Take the sums of other keys, overwriting them."""
        factor = self._raise_max(combine(shift, nl.multiply, -1.0))
        if factor is None:
            self.row_sum, self.acc = row_sum, acc
            return
        other_factor = _decay(shift, self.shift)
        for own, other in (self.row_sum, row_sum), (self.acc, acc):
            update(other, nl.multiply, other_factor)
            scale_add(own, own, factor, other)

    def add_sink(self, sink: Tile) -> None:
        """It comes after `close`, or it might flush half-precision weights to 0."""
        factor = self._raise_max(sink)
        weight = _decay(combine(sink, nl.multiply, -1.0), self.shift)
        scale_add(self.row_sum, self.row_sum, factor, weight)
        update(self.acc, nl.multiply, factor)

    def close(self, value_dim: int) -> list[Tile]:
        """End the keys. Return the shift, the row sum and, with values, `acc`."""
        if self.row_sum is None:
            self.shift = full((self.rows, 1), self.shift)
            self.row_sum = full((self.rows, 1), 0.0)
            self.acc = full((self.rows, value_dim), 0.0) if value_dim else None
        return [self.shift, self.row_sum, *([self.acc] if value_dim else [])]

    def finish(self, with_rest: bool) -> list[Tile]:
        """Return the result, ``lse``, and its rest if asked.

        A row with no weight gets 0, -inf and 0.
        """
        row_sum = self.row_sum
        weightless = where(row_sum, nl.equal, 0.0)
        fill(row_sum, 1.0, weightless)
        update(self.acc, nl.multiply, reciprocal(row_sum))

        # The Scalar engine's log gives garbage for NaN, so the maximum carries that.
        row_max, log_sum = empty(row_sum.shape), empty(row_sum.shape)
        nisa.tensor_scalar(
            dst=row_max,
            data=row_sum,
            op0=nl.multiply,
            operand0=0.0,
            op1=nl.subtract,
            operand1=self.shift,
        )
        fill(row_sum, 1.0, unless(row_sum, nl.greater, 0.0))
        nisa.activation(dst=log_sum, op=nl.log, data=row_sum)
        lse = combine(log_sum, nl.add, row_max)
        fill(lse, -INF, weightless)
        if not with_rest:
            return [self.acc, lse]
        rest = combine(row_max, nl.subtract, lse)
        update(rest, nl.add, log_sum)
        fill(rest, 0.0, weightless)
        return [self.acc, lse, rest]

    def _raise_max(self, candidate: Tile) -> Tile | None:
        """Return the factor that carries the sums, if any, over to the new maximum."""
        previous, self.shift = self.shift, empty(candidate.shape)
        nisa.tensor_scalar(
            dst=self.shift,
            data=candidate,
            op0=nl.multiply,
            operand0=-1.0,
            op1=nl.minimum,
            operand1=previous,
        )
        return None if self.row_sum is None else _decay(previous, self.shift)

    def _add_values(
        self, weights_t: Sequence[Tile], values: Sequence[Tile], factor: Tile | None
    ) -> None:
        if factor is not None:
            add_product(self.acc, weights_t, values, factor)
            return
        self.acc = empty((self.rows, values[0].shape[1]))
        for columns in blocks(self.acc.shape[1], BANK):
            sums = product(weights_t, [tile[:, columns] for tile in values])
            nisa.tensor_copy(dst=self.acc[:, columns], src=sums)


def _decay(old_shift: Tile, new_shift: Tile) -> Tile:
    """Compute ``exp(new_shift - old_shift)``, and exactly 1 where they are equal.

    Otherwise the error of exp(0) would compound with every run of keys.
    """
    gap = combine(new_shift, nl.subtract, old_shift)
    same, factor = combine(gap, nl.equal, 0.0), empty(gap.shape)
    # Where they are equal, exp(gap + same * FMIN) is 0, and adding `same` gives 1.
    nisa.activation(dst=factor, op=nl.exp, data=same, scale=FMIN, bias=gap)
    update(factor, nl.add, same)
    return factor
