"""Choose where a call's axes are cut, given the chunks of its arrays."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise, product, starmap, takewhile
from typing import Any, NamedTuple, TypeAlias

import dask.array as da

from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, fields_of
from portakern._contract.lists import Blocks, blocks_of, is_sparse

Cuts: TypeAlias = tuple[int, ...]
"""The edges of an axis's chunks, from 0 to its size. An empty axis has ``(0, 0)``."""

Index: TypeAlias = tuple[int, ...]
"""The numbers of a chunk along some axes."""


def common_cuts(size: int, chunkings: Iterable[Sequence[int]]) -> Cuts:
    """Cut an axis wherever any array does, so that no task outgrows a chunk."""
    edges = {0, size}
    for chunks in chunkings:
        if sum(chunks) == size:  # Else the array broadcasts.
            edges.update(map(int, accumulate(chunks)))
    return tuple(sorted(edges)) if size else (0, 0)


def leading_cuts(*arrays: Array) -> tuple[Cuts, ...]:
    """Find the common cuts of all axes but the last."""
    sizes = enumerate(arrays[0].shape[:-1])
    return tuple(common_cuts(n, (x.chunks[i] for x in arrays)) for i, n in sizes)


def along(axes: Sequence[str], places: Mapping[str, Any]) -> tuple[Any, ...]:
    """Pick the cuts, or chunk numbers, of a field's axes up to the first uncut one."""
    named = takewhile(places.__contains__, axes)
    return tuple(chain(*(places[x] if x == "batch" else [places[x]] for x in named)))


def in_blocks(cuts: Cuts, size: int) -> Cuts:
    """Count an axis's cuts in blocks, the last of which may be short."""
    return tuple(-(-edge // size) for edge in cuts)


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

    def pair_axes(self, shape: Sequence[int]) -> tuple[Cuts, ...]:
        """The axes, as far as `shape` goes, of what broadcasts to the scores."""
        axes = zip((*self.q_axes, self.keys), shape, strict=False)
        return tuple((0, 1) if size == 1 else cuts for cuts, size in axes)

    def blocks(self) -> Iterator[Block]:
        group = self.q_heads[-1] // max(self.kv_heads[-1], 1)
        for *batch, heads, queries in indices_of(self.q_axes):
            first = self.q_heads[heads] // max(group, 1)
            kv_heads = bisect_right(self.kv_heads[:-1], first) - 1
            yield Block(tuple(batch), heads, kv_heads, queries)


def plan_grid(call: KeyedCall, whole_groups: bool = False) -> Grid:
    """Fit a grid to a call's large arrays: those with as many axes as q."""
    *batch, q_heads, q_len, _ = call.q.shape
    chunkings = defaultdict(list)
    for name, array in arrays_of(call).items():
        if isinstance(array, da.Array) and array.ndim == call.q.ndim:
            axes = *range(len(batch)), *fields_of(call)[name].axes[1:]
            for axis, chunks in zip(axes, array.chunks, strict=True):
                chunkings[axis].append(chunks)

    def cuts(axis: int | str, size: int) -> Cuts:
        return common_cuts(size, chunkings[axis])

    heads = cuts("q_heads", q_heads), cuts("kv_heads", call.kv.kv_heads)
    blocks = blocks_of(call) if is_sparse(call) else Blocks(1, 1, call.kv.kv_len)
    lists = (n * blocks.queries for n in cuts("lists", -(-q_len // blocks.queries)))
    return Grid(
        tuple(starmap(cuts, enumerate(batch))),
        *_head_cuts(*heads, whole_groups),
        _between_blocks([*cuts("queries", q_len), *lists], blocks.queries, q_len),
        _between_blocks(cuts("keys", call.kv.kv_len), blocks.keys, call.kv.kv_len),
    )


def _between_blocks(edges: Iterable[int], block: int, size: int) -> Cuts:
    """Move each cut back to the start of its block."""
    return (*sorted({0, *(edge - edge % block for edge in edges if edge < size)}), size)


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
