"""What a duel is."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benches.harness.timing import Turn, one_turn
from benches.harness.workload import Array, Workload
from benches.peers.base import to_numpy


class Side(NamedTuple):
    results: Callable[[], list[Array]]  # to be checked; this also warms the side up
    turn: Turn

    @classmethod
    def of(cls, call: Callable[[], object]) -> "Side":
        return cls(lambda: to_numpy(call()), partial(one_turn, call))


class Sides(NamedTuple):
    ours: Side
    yardsticks: dict[str, Side]  # The fastest counts.
    reference: Callable[[], list[Array]]  # the right results, found without portakern


class Duel(NamedTuple):
    name: str
    work: Workload
    build: Callable[[Workload, str], Sides]  # from `work` and the back end's name
    target: float | None = None  # the yardstick's time over ours
