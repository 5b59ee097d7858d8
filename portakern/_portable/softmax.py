"""The online softmax: a weighted sum of values that grows a block at a time."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from portakern._contract.dtypes import Array


class RunningSoftmax:
    """Sums relative to the highest logit so far. All keep a last axis."""

    def __init__(self, xp: Any, zeros: Array, zero_column: Array) -> None:
        self.xp, self.weighted = xp, zeros
        self.row_max, self.row_sum = zero_column - inf, zero_column

    def add(self, logits: Array, weigh: Callable[[Array], Array] | None) -> None:
        """Take in more logits. `weigh` sums their values, given their weights."""
        xp = self.xp
        origin = self._raise_max(xp.max(logits, axis=-1, keepdims=True))
        weights = xp.exp(logits - origin)
        self.row_sum = self.row_sum + xp.sum(weights, axis=-1, keepdims=True)
        if weigh is not None:
            self.weighted = self.weighted + weigh(weights)

    def finish(self, sinks: Array | None) -> tuple[Array, Array]:
        """Return ``(out, lse)``. `sinks` broadcasts against the sums."""
        xp = self.xp
        # A query that saw nothing is zero even beside a NaN that others saw.
        self.weighted = xp.where(self.row_sum == 0, 0.0, self.weighted)
        if sinks is not None:
            origin = self._raise_max(sinks)
            self.row_sum = self.row_sum + xp.exp(sinks - origin)
        self.row_sum = xp.where(self.row_sum == 0, 1.0, self.row_sum)
        lse = self.row_max + xp.log(self.row_sum)
        return self.weighted / self.row_sum, lse[..., 0]

    def rest(self) -> Array:
        """Return what rounding took from the ``lse`` that `finish` gave."""
        row_max = self.xp.where(self.row_max == -inf, 0.0, self.row_max)
        log_sum = self.xp.log(self.row_sum)
        return ((row_max - (row_max + log_sum)) + log_sum)[..., 0]

    def _raise_max(self, candidate: Array) -> Array:
        """Rescale the sums to a new maximum. Return what to subtract from logits."""
        xp = self.xp
        row_max = xp.maximum(self.row_max, candidate)
        origin = xp.where(row_max == -inf, 0.0, row_max)
        decay = xp.exp(self.row_max - origin)
        self.row_max, self.row_sum = row_max, self.row_sum * decay
        self.weighted = self.weighted * decay
        return origin


def weights_of(xp: Any, logits: Array, lse: Array, rest: Array) -> Array:
    """Take a softmax again, given its ``lse`` and the rest of that."""
    logs = logits - xp.where(lse == -inf, 0.0, lse)[..., None]
    logs = logs - rest[..., None]
    # Rounding of a huge lse must not lift a weight above 1.
    return xp.exp(xp.where(logs > 0, 0.0, logs))


def head_column(sinks: Array | None, heads: slice = slice(None)) -> Array | None:
    """Shape sinks to broadcast against ``(..., heads, queries, 1)``."""
    return None if sinks is None else sinks[heads][:, None, None]


def merge(
    xp: Any, outs: Sequence[Array], lses: Sequence[Array], sinks: Array | None
) -> tuple[Array, Array]:
    """Join partial results: each acts as one key whose logit is its ``lse``."""
    zeros = xp.zeros_like(outs[0], dtype=lses[0].dtype)
    softmax = RunningSoftmax(xp, zeros, xp.zeros_like(lses[0][..., None]))
    for out, lse in zip(outs, lses, strict=True):
        logit = lse[..., None]
        value = xp.where(logit == -inf, 0.0, xp.astype(out, lse.dtype, copy=False))
        softmax.add(logit, value.__mul__)
    out, lse = softmax.finish(head_column(sinks))
    return xp.astype(out, outs[0].dtype, copy=False), lse
