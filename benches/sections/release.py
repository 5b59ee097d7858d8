"""Time the targets and the workloads in this checkout and in an earlier release.

Two processes take turns, both with this checkout's benchmarks. The ratio is the earlier
release's time over this checkout's: the median over the rounds, with half the
interquartile range. Run nothing else on the machine meanwhile.

With --startup, each turn is a first call in a new process with an empty cache.
"""

import argparse
import io
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benches import duels
from benches.harness import worker
from benches.harness.checking import check
from benches.harness.fresh import ROOT
from benches.harness.section import Settings
from benches.harness.timing import QUICK, THOROUGH, Timing, alternate, format_seconds
from benches.harness.workload import Array, Workload
from benches.peers import BY_OPERATION
from benches.sections import startup, targets

_LINE = "{:34}  {:9}  {:9}  {}"


def unpack(commit: str, folder: Path) -> None:
    command = ["git", "archive", "--end-of-options", commit, "portakern", "backends"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode().strip()
        raise SystemExit(f"{commit} is neither a folder nor a commit ({reason})")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")


def compare(
    name: str,
    work: Workload,
    workers: Mapping[str, Callable[..., Any]],
    settings: Settings,
) -> str:
    expected = _reference(name, work, settings.backend)
    for when, ask in workers.items():
        results = ask("load", name, work, settings.backend)
        if isinstance(results, str):
            if when == "now":
                raise SystemExit(f"this checkout refuses {name}: {results}")
            return _LINE.format(name, "", "", f"refused then: {results}")
        check(f"portakern {when}", work, results, expected)
    turns = {when: partial(ask, "turn") for when, ask in workers.items()}
    return _line(name, *alternate(turns, settings.effort.in_short_turns()).values())


def compare_first_calls(
    name: str, work: Workload, folders: Mapping[str, Path], settings: Settings
) -> str:
    def first_call(folder: Path) -> float:
        with tempfile.TemporaryDirectory() as cache, worker.importing(folder) as paths:
            return startup.in_new_process(work, settings.backend, cache, **paths)["cpu"]

    rounds = [
        [first_call(folder) for folder in folders.values()]
        for _ in range(settings.effort.rounds)
    ]
    return _line(name, *zip(*rounds, strict=True))


def _line(name: str, now: Sequence[float], then: Sequence[float]) -> str:
    ratio = Timing.of([old / new for old, new in zip(then, now, strict=True)])
    times = (format_seconds(Timing.of(each).median) for each in (now, then))
    return _LINE.format(name, *times, f"{ratio.median:.2f}x ±{ratio.spread / 2:.0%}")


def _reference(name: str, work: Workload, backend: str) -> list[Array]:
    if name in duels.BY_NAME:
        return duels.BY_NAME[name].build(work, backend).reference()
    results = BY_OPERATION[work.operation].reference(work, work.make_inputs())
    if work.operation == "lightning_indexer":
        return list(results)
    return [work.in_layout(result) for result in results]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benches.sections.release", description=__doc__
    )
    add = parser.add_argument
    add("release", metavar="COMMIT_OR_FOLDER")
    add("filters", nargs="*", metavar="NAME", help="run cases whose name has this text")
    add("-q", "--quick", action="store_true", help="take a third as many turns")
    add("--startup", action="store_true", help="compare the CPU time of first calls")
    add("--backend", default="numba", choices=("numba", "portable"))
    options = parser.parse_intermixed_args(argv)
    effort = QUICK if options.quick else THOROUGH
    settings = Settings(options.backend, effort, False, options.filters)
    works = {case.name: case.work for case in targets.CASES}
    works |= {name: duel.work for name, duel in duels.BY_NAME.items()}
    if options.startup:
        works = startup.CASES
    names = list(filter(settings.selects, works))
    if not names:
        raise SystemExit(f"no case's name contains any of {settings.filters}")

    with ExitStack() as stack:
        earlier = Path(options.release).resolve()
        if not earlier.is_dir():
            earlier = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            unpack(options.release, earlier)
        folders = {"now": ROOT, "then": earlier}
        workers = {x: stack.enter_context(worker.start(folders[x])) for x in folders}
        print(f"now: {ROOT}\nthen: {options.release}")
        print(_LINE.format("Case", "Now", "Then", "Then over now"))
        for name in names:
            if options.startup:
                line = compare_first_calls(name, works[name], folders, settings)
            else:
                line = compare(name, works[name], workers, settings)
            print(line, flush=True)


if __name__ == "__main__":
    main()
