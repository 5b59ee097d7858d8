"""Time rivals fairly on a noisy machine: in turns, with pauses, by medians."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

_LONGEST_PAUSE = 0.4
_NAP = 0.01

Turn: TypeAlias = Callable[[float], float]
"""Keeps calling for about this many seconds, and returns the seconds per call."""


class Effort(NamedTuple):
    """How long to keep measuring."""

    rounds: int
    turn_seconds: float

    def in_short_turns(self) -> "Effort":
        """Cut finer for calls of microseconds, so that rivals meet the same noise."""
        return Effort(self.rounds * 8, self.turn_seconds / 8)


THOROUGH = Effort(rounds=9, turn_seconds=0.08)
QUICK = Effort(rounds=3, turn_seconds=0.03)


class Timing(NamedTuple):
    """Seconds per call, over a contestant's turns."""

    median: float
    spread: float  # the interquartile range, as a share of the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        if len(samples) == 1:
            return cls(samples[0], 0.0)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / median)


def take_turns(
    contestants: Mapping[str, Callable[[], object]], effort: Effort = THOROUGH
) -> dict[str, Timing]:
    """Time calls that are already warm and checked. Each must finish its work."""
    turns = {name: partial(one_turn, call) for name, call in contestants.items()}
    return {name: Timing.of(times) for name, times in alternate(turns, effort).items()}


def alternate(turns: Mapping[str, Turn], effort: Effort) -> dict[str, list[float]]:
    """Return each contestant's time in each round."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(effort.rounds):
        for name, turn in turns.items():
            settle()
            samples[name].append(turn(effort.turn_seconds))
    return samples


def one_turn(call: Callable[[], object], seconds: float) -> float:
    """Repeat a call, at least once, until the time is up. Return its median."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end >= deadline:
            return statistics.median(times)


def settle() -> None:
    """Wait until the last contestant's idle threads have stopped spinning."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        busy = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - busy < _NAP / 10:
            return


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"
