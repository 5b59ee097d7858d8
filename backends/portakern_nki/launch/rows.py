"""Lay queries along the partitions."""

from collections.abc import Sequence

from portakern._contract.calls import AttentionCall, BackwardCall
from portakern._contract.dtypes import Array
from portakern_nki.kernels.tiles import PARTITIONS
from portakern_nki.launch.arrays import laid_out, stored, strides


class Rows:
    """How a call's queries are laid along the partitions.

    A few queries would leave most partitions idle, so then the heads of a group are
    folded into one head with that many more queries.
    """

    def __init__(
        self,
        call: AttentionCall | BackwardCall,
        addend_shape: Sequence[int] | None = None,  # of a gradient that is asked for
    ) -> None:
        batch, q_heads, q_len, _ = call.q.shape
        self.mask = _without_repeats(call.scoring.mask)
        self.bias = _without_repeats(call.scoring.bias)
        shapes = [x.shape for x in (self.mask, self.bias) if x is not None]
        shapes += [] if addend_shape is None else [addend_shape]
        # Folding an array that broadcasts along just one of the two would expand it.
        foldable = all(tuple(x[1:3]) in ((1, 1), (q_heads, q_len)) for x in shapes)
        group = q_heads // call.kv.kv_heads
        self.folds = group if foldable and q_len < PARTITIONS else 1
        self.shape = batch, q_heads, q_len
        self.seq_major = call.seq_major

    def folded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        batch, heads, length, width = shape
        folds = self.folds if heads > 1 else 1
        return batch, heads // folds, length * folds, width

    def fold(self, array: Array) -> Array:
        """Rearrange ``(batch|1, q_heads|1, q_len|1, n)``."""
        return array.reshape(self.folded_shape(array.shape))

    def to_kernel(self, array: Array) -> Array:
        return stored(self.fold(array), self.seq_major)

    def from_kernel(self, array: Array) -> Array:
        array = stored(array, self.seq_major).reshape(*self.shape, array.shape[3])
        return laid_out(array, self.seq_major)


def _without_repeats(array: Array | None) -> Array | None:
    """Undo a broadcast, which making the array dense would fill in."""
    steps = strides(array)
    if array is None or steps is None:
        return array
    return array[tuple(slice(None if step else 1) for step in steps)]
