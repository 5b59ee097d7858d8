"""Run one workload against its peers and against the machine's limit."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Literal, NamedTuple

import portakern as pk
from benches.harness import machine
from benches.harness.checking import PEER_LENIENCY, check
from benches.harness.section import Row, Settings
from benches.harness.timing import Timing, one_turn, settle, take_turns
from benches.harness.workload import Array, Inputs, Workload
from benches.peers import BY_OPERATION
from benches.peers.base import to_numpy

OURS = "portakern"
_PROBE = "probe"
_OUT_OF_THE_RUNNING = 2.5  # times the fastest peer, in a trial turn


class Case(NamedTuple):
    name: str
    work: Workload
    target: float  # the fastest peer's time over ours
    limit: Literal["FMA", "read", "copy"] = "FMA"
    threads: int | None = None  # None is all of them
    share_target: float | None = None  # of the limit, needed as well as `target`
    share_suffices: bool = False  # Either of the two will do.


def race(case: Case, settings: Settings) -> Row:
    threads = case.threads or pk.get_num_threads()
    with machine.thread_count(threads):
        return {
            "name": case.name,
            "shape": str(case.work),
            "workload": asdict(case.work),
            "threads": threads,
            "target": case.target,
            "share_target": case.share_target,
            "share_suffices": case.share_suffices,
            "limit": case.limit,
        } | _measure(case, settings)


def _measure(case: Case, settings: Settings) -> Row:
    work = case.work
    inputs = work.make_inputs()
    expected = BY_OPERATION[work.operation].reference(work, inputs)
    ours = work.bind(inputs, settings.backend)
    results = to_numpy(ours())
    if work.operation != "lightning_indexer":
        results = [work.in_layout(result) for result in results]
    check(OURS, work, results, expected)
    contestants, timings = _shortlist(work, inputs, expected, settings)
    del results, expected

    streamed = sum(inputs[name].nbytes for name in "qkv" if name in inputs)
    contestants[OURS] = ours
    if case.limit != "FMA":
        stream = {"read": machine.streaming_read, "copy": machine.streaming_copy}
        contestants[_PROBE] = stream[case.limit](streamed)
        contestants[_PROBE]()
    timings |= take_turns(contestants, settings.effort)

    timing = timings.pop(OURS)
    if case.limit == "FMA":
        amount, peak = (
            work.flops,
            machine.fma_peak(work.sum_dtype, pk.get_num_threads()),
        )
    else:
        amount = streamed * (2 if case.limit == "copy" else 1)
        peak = amount / timings.pop(_PROBE).median
    # The peak is in FLOP/s or bytes/s.
    limit = {"peak": peak, "share": amount / timing.median / peak}
    return compare(timing, timings) | limit


def compare(ours: Timing, peers: dict[str, Timing]) -> Row:
    fastest = min(peers, key=peers.__getitem__, default=None)
    return {
        "seconds": ours.median,
        "spread": ours.spread,
        "peers": {name: each._asdict() for name, each in peers.items()},
        "fastest_peer": fastest,
        "speedup": peers[fastest].median / ours.median if fastest else None,
    }


def _shortlist(
    work: Workload, inputs: Inputs, expected: list[Array], settings: Settings
) -> tuple[dict[str, Callable[[], object]], dict[str, Timing]]:
    """Check and try every peer. Return those worth more turns, and all trial times."""
    if not settings.with_peers:
        return {}, {}
    peers = BY_OPERATION[work.operation].peers(work, inputs)
    trials = {}
    for name, peer in peers.items():
        check(name, work, peer.unpack(peer.call()), expected, PEER_LENIENCY)
        settle()
        trials[name] = Timing.of([one_turn(peer.call, settings.effort.turn_seconds)])
    cutoff = _OUT_OF_THE_RUNNING * min(trials.values()).median
    return {n: peers[n].call for n in peers if trials[n].median <= cutoff}, trials
