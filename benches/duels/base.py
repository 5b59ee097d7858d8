"""What a duel is."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benches.harness.timing import Turn, one_turn
from benches.harness.workload import Array, Workload
from benches.peers.base import to_numpy

Results = Callable[[], list[Array]]


class Side(NamedTuple):
    results: Results  # to be checked; this also warms the side up
    turn: Turn
    reference: Results | None = None  # for a yardstick whose results are not ours

    @classmethod
    def of(cls, call: Callable[[], object], reference: Results | None = None) -> "Side":
        return cls(lambda: to_numpy(call()), partial(one_turn, call), reference)


class Sides(NamedTuple):
    ours: Side
    yardsticks: dict[str, Side]  # The fastest counts.
    reference: Results  # the right results, by the plain formula


class Duel(NamedTuple):
    name: str
    work: Workload
    build: Callable[[Workload, str], Sides]  # from `work` and the back end's name
    target: float | None = None  # the yardstick's time over ours
