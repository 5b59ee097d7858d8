"""The memory section's rows for a step through autograd that learns a pair bias."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benches.duels import pair_bias
from benches.harness import fresh, resident
from benches.harness.section import Row, Settings
from benches.harness.workload import Workload

WORK = pair_bias.triangle(256, "attention_backward")
PEERS = {"SDPA": pair_bias.SDPA, "SDPA in chunks": pair_bias.SDPA_IN_CHUNKS}
_NAME, _LIMIT = "pair bias, train", 200e6


def run(settings: Settings) -> Iterator[Row]:
    if not settings.selects(_NAME):
        return
    # Fill the disk cache, lest the new process count a compiler's memory.
    _step(WORK, settings.backend)[0]()
    rows: list[tuple[str, str, float | None]] = [(_NAME, settings.backend, _LIMIT)]
    if settings.with_peers:
        rows += [(f"the same, {name}", peer, None) for name, peer in PEERS.items()]
    for name, contestant, limit in rows:
        sizes = fresh.measure(__name__, WORK, contestant, **resident.ENVIRONMENT)
        yield {"name": name, "shape": str(WORK), "target": limit} | sizes


def _step(work: Workload, contestant: str) -> tuple[Callable[[], object], list[object]]:
    """Return the call and the inputs of a yardstick, or of one of our back ends."""
    step, mask = pair_bias.prepare(work)
    peer = pair_bias.yardsticks(mask).get(contestant)
    call = partial(step.run, peer or pair_bias.ours(mask, contestant))
    return call, [*step.arrays, step.dout, mask]


def _measure(work: Workload, contestant: str) -> dict[str, int]:
    # Libraries that a first call loads are not its memory.
    _step(replace(work, batch=2), contestant)[0]()
    return resident.measure(*_step(work, contestant))


if __name__ == "__main__":
    print(json.dumps(_measure(*fresh.assignment())))
