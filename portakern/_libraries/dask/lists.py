"""Share out a sparse call's lists among the chunks of keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from portakern._contract.calls import ListingCall
from portakern._contract.dtypes import Array
from portakern._contract.lists import blocks_of
from portakern._libraries.dask.graph import Chunk
from portakern._libraries.dask.grid import Block, Grid, Index, in_blocks, run_of
from portakern._libraries.numpy import without_repeats
from portakern._portable.blocks import take


@dataclass(frozen=True, slots=True)
class _LocalLists(Chunk):
    """Indices that a task counts from its own chunk of keys, leaving out the others."""

    own: slice
    limit: int

    def accept(self, values: Array) -> Array:
        indices = Chunk.accept(self, values).astype(np.int64, copy=False)
        # An index past every key is past this chunk too, and so still gives NaN.
        here = (indices < self.own.stop) | (indices >= self.limit)
        return np.where(
            here & (indices >= self.own.start), indices - self.own.start, -1
        )


class Lists:
    """A sparse call's indices, on a grid whose cuts divide none of its blocks."""

    def __init__(self, grid: Grid, call: ListingCall) -> None:
        blocks, self._indices = blocks_of(call), call.indices
        self.rows = in_blocks(grid.queries, blocks.queries)
        self._axes = *grid.batch, grid.kv_heads, self.rows
        self._keys = in_blocks(grid.keys, blocks.keys)
        self._named: Callable[[Index], Array] = cache(self._find_named)

    def in_play(self, block: Block, in_range: Array) -> Array:
        """Pick the chunks of keys that a block may read, from those in its range."""
        if not isinstance(self._indices, np.ndarray):
            # They are unchecked, and a bad one gives NaN even where no key is in range.
            return in_range if len(in_range) else [0]
        if len(self._keys) == 2:
            return in_range
        numbers = zip(block.selection_index, self._indices.shape, strict=False)
        named = self._named(tuple(i if size > 1 else 0 for i, size in numbers))
        return in_range[named[in_range]]

    def for_keys(self, chunk: Any, keys: int) -> Any:
        if len(self._keys) == 2:
            return chunk
        place = chunk.key, chunk.argument, chunk.shape, chunk.dtype
        return _LocalLists(*place, run_of(self._keys, keys), self._keys[-1])

    def _find_named(self, index: Index) -> Array:
        """Say for each chunk of keys whether a chunk of indices names any of them."""
        indices = without_repeats(take(self._indices, *map(run_of, self._axes, index)))
        after = np.searchsorted(self._keys, indices.ravel(), side="right")
        return np.bincount(after, minlength=len(self._keys))[1:] > 0
