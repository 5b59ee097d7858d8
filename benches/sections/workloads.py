"""Time the whole workloads of `benches.duels` beside their yardsticks."""

from collections.abc import Iterator, Sequence

from benches import duels
from benches.duels.base import Duel
from benches.harness.checking import PEER_LENIENCY, check
from benches.harness.race import OURS, compare
from benches.harness.section import Row, Settings
from benches.harness.timing import Timing, alternate


def measure(duel: Duel, settings: Settings) -> Row:
    ours, yardsticks, reference = duel.build(duel.work, settings.backend)
    sides, expected = {OURS: ours}, reference()
    if settings.with_peers:
        sides |= yardsticks
    for name, side in sides.items():
        leniency = 1 if name == OURS else PEER_LENIENCY
        wanted = side.reference() if side.reference else expected
        check(name, duel.work, side.results(), wanted, leniency)
    turns = {name: side.turn for name, side in sides.items()}
    effort, is_decoding = settings.effort, duel.work.q_len == 1
    samples = alternate(turns, effort.in_short_turns() if is_decoding else effort)
    timings = {name: Timing.of(times) for name, times in samples.items()}
    about = {"name": duel.name, "shape": str(duel.work), "target": duel.target}
    return about | compare(timings.pop(OURS), timings)


def run(settings: Settings, listed: Sequence[Duel] = duels.GENERAL) -> Iterator[Row]:
    for name in filter(settings.selects, (duel.name for duel in listed)):
        yield measure(duels.BY_NAME[name], settings)
