"""Check and time the CUDA kernels on a real GPU, in under ten minutes.

It needs CuPy, PyTorch, pytest, Hypothesis and threadpoolctl beside portakern's
dependencies. It runs this checkout's code, which need not be installed.
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benches.gpu.processes import ROOT, Outcome, Runner
from benches.gpu.steps import STEPS, Steps
from benches.harness.timing import format_seconds


def summary(outcome: Outcome) -> str:
    if "timings" not in outcome:
        verdict = {0: "ok", None: "NOT RUN"}.get(outcome["status"], "FAILED")
        return f"{verdict}: {''.join(outcome['output'].strip().splitlines()[-1:])}"
    speedup, target = outcome["speedup"], outcome["target"]
    parts = [
        f"{n} {format_seconds(x['median'])}" for n, x in outcome["timings"].items()
    ]
    parts.append(f"host {format_seconds(outcome['host_seconds'])}")
    parts += [f"{name} left out" for name in outcome["notes"]]
    if speedup:
        parts.append(f"{speedup:.2f}x {outcome['rival']}")
    if speedup and target:
        parts.append(f"target {target:g}x {'met' if speedup >= target else 'missed'}")
    return ", ".join(parts)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu", description=__doc__)
    add = parser.add_argument
    add("-s", "--step", action="append", choices=STEPS, help="repeat it for several")
    add("--json", type=Path, default=ROOT / "build" / "gpu.json", metavar="FILE")
    add("--seconds", type=float, default=540, help="for all steps (default: 540)")
    add("--rehearse", action="store_true", help="run a little of each, with no GPU")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    end, results = time.monotonic() + options.seconds, dict[str, Any]()
    steps = Steps(options.rehearse)
    found = Runner(end).run(steps.find_gpu())
    if found["status"] != 0:
        raise SystemExit(f"nothing was run: {found['output'].strip()}")
    results["machine"] = found["output"]
    print(found["output"], end="")
    options.json.parent.mkdir(parents=True, exist_ok=True)

    names, complete = list(options.step or STEPS), True
    for at, step in enumerate(names):
        print(f"\n{step}", flush=True)
        # Time that a step leaves over goes to the later ones.
        share, now = STEPS[step] / sum(STEPS[x] for x in names[at:]), time.monotonic()
        for name, outcome in getattr(steps, step)(Runner(now + share * (end - now))):
            results.setdefault(step, {})[name] = outcome
            (draft := options.json.with_suffix(".draft")).write_text(
                json.dumps(results, indent=1)
            )
            draft.replace(options.json)
            print(f"  {name}: {summary(outcome)}", flush=True)
            complete = complete and outcome["status"] == 0
    if not complete:
        raise SystemExit(f"some checks failed or did not run; see {options.json}")


if __name__ == "__main__":
    main()
