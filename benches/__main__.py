"""Time portakern beside other libraries, after checking each result.

Shapes read: batch, q_heads/kv_heads, q_len x kv_len, dim. Times are medians, with
half the interquartile range. Run nothing else on the machine meanwhile.
"""

import argparse
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benches.harness import machine
from benches.harness.section import Section, Settings
from benches.harness.timing import QUICK, THOROUGH, format_seconds
from benches.report.tables import terminal_line

# Each is a module with a function `run`.
SECTIONS = (
    "targets",
    "workloads",
    "memory",
    "agreement",
    "finetune",
    "scaling",
    "sweep",
)
# These have results files of their own, so that each can be measured on another CPU.
ON_REQUEST: tuple[str, ...] = (
    "bfloat16",
    "serving",
    "cache_memory",
    "model",
    "patterns",
    "grid_memory",
)
ON_REQUEST += ("dropin_calls", "dropin_models", "startup")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", metavar="NAME", help="run cases whose name has this text")
    add(
        "-s",
        "--section",
        action="append",
        choices=(*SECTIONS, "all", *ON_REQUEST),
        help="what to measure; repeat it for several (default: targets)",
    )
    add("-q", "--quick", action="store_true", help="take three short turns each")
    add("-v", "--verbose", action="store_true", help="print every peer's time")
    add("--backend", default="numba", choices=("numba", "portable"))
    # The report compares, so a results file needs the peers.
    add = parser.add_mutually_exclusive_group().add_argument
    add("-a", "--alone", action="store_true", help="check and time only portakern")
    add("--json", type=Path, metavar="FILE", help="replace these sections in FILE")
    return parser.parse_args(argv)


def save(path: Path, results: dict[str, Any]) -> None:
    """Update a results file, keeping other sections only if the machine is the same."""
    before = json.loads(path.read_text()) if path.exists() else {}
    if before.get("machine") == results["machine"]:
        results = before | results
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    effort = QUICK if options.quick else THOROUGH
    settings = Settings(options.backend, effort, not options.alone, options.filters)
    names = options.section or ["targets"]
    about = machine.describe(settings.backend)
    print("{cpu}, {threads} threads; {backend}".format_map(about))
    found = False
    for name in SECTIONS if "all" in names else names:
        section: Section = importlib.import_module(f"benches.sections.{name}").run
        print(f"\n{name}\n{terminal_line(name)}", flush=True)
        rows = []
        for row in section(settings):
            rows.append(row)
            print(terminal_line(name, row), flush=True)
            for peer, timing in row.get("peers", {}).items() if options.verbose else ():
                print(f"    {peer}: {format_seconds(timing['median'])}")
        if rows and options.json:
            save(options.json, {"machine": about, name: rows})
        found = found or bool(rows)
    if not found:
        raise SystemExit(f"no case's name contains any of {settings.filters}")


if __name__ == "__main__":
    main()
