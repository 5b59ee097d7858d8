"""Choose where a call's axes are cut, given the chunks of its arrays."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple, TypeAlias

import dask.array as da

from portakern._contract import Array

Cuts: TypeAlias = tuple[int, ...]
"""The edges of an axis's chunks, from 0 to its size. An empty axis has ``(0, 0)``."""

Index: TypeAlias = tuple[int, ...]
"""The numbers of a chunk along some axes."""


def common_cuts(axis: int, lead: Array, *others: Array | None) -> Cuts:
    """Cut an axis wherever any array does, so that no task outgrows a chunk."""
    size = lead.shape[axis]
    edges = {0, size}
    for array in (lead, *others):
        if isinstance(array, da.Array) and array.shape[axis] == size:
            edges.update(map(int, accumulate(array.chunks[axis])))
    return tuple(sorted(edges)) if size else (0, 0)


def leading_cuts(count: int, lead: Array, *others: Array | None) -> tuple[Cuts, ...]:
    """Find the common cuts of the first `count` axes."""
    return tuple(common_cuts(axis, lead, *others) for axis in range(count))


def lengths(cuts: Cuts) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in pairwise(cuts))


def run_of(cuts: Cuts, number: int) -> slice:
    return slice(cuts[number], cuts[number + 1])


def shape_of(axes: Sequence[Cuts], index: Index) -> tuple[int, ...]:
    return tuple(cuts[i + 1] - cuts[i] for cuts, i in zip(axes, index, strict=True))


def indices_of(axes: Sequence[Cuts]) -> Iterator[Index]:
    return product(*(range(len(cuts) - 1) for cuts in axes))


class Block(NamedTuple):
    """A chunk of queries, by its number along each of the grid's axes."""

    batch: Index
    q_heads: int
    kv_heads: int
    queries: int

    @property
    def q_index(self) -> Index:
        return (*self.batch, self.q_heads, self.queries)

    @property
    def selection_index(self) -> Index:
        return (*self.batch, self.kv_heads, self.queries)

    def k_index(self, keys: int) -> Index:
        """Locate one of the chunks of k or v that these queries read."""
        return (*self.batch, self.kv_heads, keys)


class Grid(NamedTuple):
    """The cuts of a call with queries and keys.

    A chunk of query heads reads exactly one chunk of key heads: it is their whole
    groups, or a part of a single group.
    """

    batch: tuple[Cuts, ...]
    q_heads: Cuts
    kv_heads: Cuts
    queries: Cuts
    keys: Cuts

    @property
    def q_axes(self) -> tuple[Cuts, ...]:
        return (*self.batch, self.q_heads, self.queries)

    @property
    def k_axes(self) -> tuple[Cuts, ...]:
        return (*self.batch, self.kv_heads, self.keys)

    @property
    def selection_axes(self) -> tuple[Cuts, ...]:
        """The axes of the indices that the indexer gives and sparse attention takes."""
        return (*self.batch, self.kv_heads, self.queries)

    def blocks(self) -> Iterator[Block]:
        group = self.q_heads[-1] // max(self.kv_heads[-1], 1)
        for *batch, heads, queries in indices_of(self.q_axes):
            first = self.q_heads[heads] // max(group, 1)
            kv_heads = bisect_right(self.kv_heads[:-1], first) - 1
            yield Block(tuple(batch), heads, kv_heads, queries)


def plan_grid(
    q_side: Sequence[Array],
    k_side: Sequence[Array],
    *,
    mask: Array | None = None,
    indices: Array | None = None,
    whole_groups: bool = False,
) -> Grid:
    """Fit a grid to the arrays shaped like q, those shaped like k, and the rest."""
    q_heads, kv_heads = _head_cuts(
        common_cuts(-3, *q_side, mask), common_cuts(-3, *k_side, indices), whole_groups
    )
    # The keys are the last axis of a mask.
    turned_mask = None if mask is None else mask.swapaxes(-1, -2)
    return Grid(
        leading_cuts(q_side[0].ndim - 3, *q_side, *k_side, mask, indices),
        q_heads,
        kv_heads,
        common_cuts(-2, *q_side, mask, indices),
        common_cuts(-2, *k_side, turned_mask),
    )


def _head_cuts(q_heads: Cuts, kv_heads: Cuts, whole_groups: bool) -> tuple[Cuts, Cuts]:
    if q_heads[-1] == 0:
        return q_heads, (0, kv_heads[-1])
    group = q_heads[-1] // kv_heads[-1]
    # A group that is cut in two gets a chunk of key heads to itself.
    kv_edges = {*kv_heads}
    kv_edges.update(edge // group for edge in q_heads)
    kv_edges.update(-(-edge // group) for edge in q_heads)
    q_edges = {edge * group for edge in kv_edges}
    if not whole_groups:
        q_edges.update(q_heads)
    return tuple(sorted(q_edges)), tuple(sorted(kv_edges))
