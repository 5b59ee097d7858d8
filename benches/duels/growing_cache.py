"""Decoding on a cache that gains a key at every call, so that no call is a repeat.

A run grows the cache from half the workload's length to one and a half times it. So few
lengths could all be remembered from the last run. Each run therefore has a scale of its
own, too close to the usual one to matter, and its first call is not timed.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.harness.workload import Array, Workload
from benches.peers import attention


def _sliced(cache: Array, length: int) -> Array:
    return cache[:, :, :length]


def _contiguous(cache: Array, length: int) -> Array:
    """Give the strides of a concatenation, in memory as warm as a slice's."""
    batch, heads, _, dim = cache.shape
    return cache.ravel()[: batch * heads * length * dim].reshape(batch, heads, -1, dim)


def _build(cut: Callable[[Array, int], Array], work: Workload, backend: str) -> Sides:
    inputs = replace(work, kv_len=2 * work.kv_len).make_inputs()
    lengths = range(work.kv_len // 2, work.kv_len * 3 // 2 + 1)
    steps = [(inputs["q"], cut(inputs["k"], n), cut(inputs["v"], n)) for n in lengths]
    scales = (work.dim**-0.5 * (1 + run * 1e-14) for run in itertools.count())

    def new_call() -> Callable[..., Array]:
        return partial(pk.attention, causal=True, scale=next(scales), backend=backend)

    def run(repeated: bool) -> float:
        """Return the mean time of a step: a median would hide a few slow ones."""
        call, seconds = new_call(), 0.0
        call(*steps[0])
        for step in steps[1:]:
            if repeated:
                call(*step)
            start = time.perf_counter()
            call(*step)
            seconds += time.perf_counter() - start
        return seconds / len(steps[1:])

    def turn(repeated: bool, seconds: float) -> float:
        deadline = time.perf_counter() + seconds
        times = [run(repeated)]
        while time.perf_counter() < deadline:
            times.append(run(repeated))
        return statistics.median(times)

    def results(repeated: bool) -> list[Array]:
        call = new_call()
        return [[call(*step) for _ in range(1 + repeated)][-1] for step in steps]

    def reference() -> list[Array]:
        return [
            attention.reference(replace(work, kv_len=n), {"q": q, "k": k, "v": v})[0]
            for n, (q, k, v) in zip(lengths, steps, strict=True)
        ]

    ours, again = (Side(partial(results, x), partial(turn, x)) for x in (False, True))
    return Sides(ours, {"the same lengths, repeated": again}, reference)


_STEP = Workload("attention", 1, 9, 3, 1, 128, 64)

DUELS = [
    Duel("growing cache, sliced", _STEP, partial(_build, _sliced)),
    Duel("growing cache, contiguous", _STEP, partial(_build, _contiguous)),
]
