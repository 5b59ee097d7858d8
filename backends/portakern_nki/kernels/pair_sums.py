"""The gradient of a bias or mask: the logits' gradients, summed where it broadcasts.

Two cores may not write one element. So the tasks that add to the same elements form a
team, which one core runs in a fixed order, adding each step to HBM.
"""

from collections.abc import Sequence
from itertools import product as each
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import CORES
from portakern_nki.kernels.scoring import pairs_of
from portakern_nki.kernels.spans import KEY_TILE
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    copy,
    full,
    load,
    product,
    reduce_last,
    update,
)


class Team(NamedTuple):
    tasks: list[tuple[int, int]]  # batch rows and key heads
    place: tuple[int, slice] | None = None  # of its part of the gradient


class PairSums:
    """A team's part of the gradient, ``(group|1, q_len|1, kv_len|1)``."""

    def __init__(self, sums: Tensor) -> None:
        self.sums = sums
        self._written: set[tuple[int, ...]] = set()

    def add(self, member: int, rows: slice, keys: slice, dlogits: Tile) -> None:
        """Add the tile of one of a group's heads."""
        shape = self.sums.shape
        if shape[2] == 1:
            dlogits = reduce_last(dlogits, nl.add)
        if shape[1] == 1:
            dlogits = copy(product([full((dlogits.shape[0], 1), 1.0)], [dlogits]))
        starts = zip((member, rows.start, keys.start), shape, strict=True)
        corner = tuple(start if size > 1 else 0 for start, size in starts)
        place = pairs_of(self.sums[corner[0]], rows, keys)
        if corner in self._written:
            earlier = load(place)
            update(earlier, nl.add, dlogits)
            dlogits = earlier
        nisa.dma_copy(dst=place, src=dlogits)
        self._written.add(corner)

    def finish(self) -> None:
        """Zero the tiles that no step visited."""
        members, q_len, kv_len = self.sums.shape
        tiles = blocks(q_len, PARTITIONS), blocks(kv_len, KEY_TILE)
        for member, rows, keys in each(range(members), *tiles):
            if (member, rows.start, keys.start) not in self._written:
                place = self.sums[member, rows, keys]
                nisa.dma_copy(dst=place, src=full(place.shape, 0.0))


def form_teams(
    tasks: Sequence[tuple[int, int]], group: int, shape: Sequence[int]
) -> tuple[tuple[int, ...], list[Team]]:
    """Give also the shape to allocate, whose first axis may hold copies to be added.

    If every task adds to the same elements, a single team would leave a core idle.
    Only then are there two copies, however many cores run, so the bits are the same.
    """
    by_batch, by_head = shape[0] > 1, shape[1] > 1
    copies = 1 if by_batch or shape[1] > group else min(len(tasks), CORES)
    teams: dict[tuple[int, int], Team] = {}
    for number, (batch, kv_head) in enumerate(tasks):
        at = batch if by_batch else number % copies, kv_head * group * by_head
        heads = slice(at[1], at[1] + (group if by_head else 1))
        teams.setdefault(at, Team([], (at[0], heads))).tasks.append((batch, kv_head))
    return (copies * shape[0], *shape[1:]), list(teams.values())
