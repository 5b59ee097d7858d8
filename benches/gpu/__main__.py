"""Check and time the CUDA kernels on a real GPU, in under ten minutes.

It needs CuPy, PyTorch, pytest and Hypothesis, but portakern may be a bare checkout:
PYTHONPATH=.:backends python -m benches.gpu
"""

import argparse
import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import portakern as pk
import portakern_cupy
from benches.gpu import checks
from benches.harness.timing import format_seconds
from portakern._contract.backend import DeclinedError

# Each step is cut off after this many seconds, so that the later ones still run.
SECONDS = {"suite": 220, "streams": 40, "targets": 180, "sanitizer": 120}


STEPS = {
    "suite": checks.suite,
    "streams": checks.streams,
    "targets": checks.targets,
    "sanitizer": checks.sanitizer,
}


def summary(outcome: dict[str, Any]) -> str:
    if "timings" not in outcome:
        verdict = {0: "ok", None: "NOT RUN"}.get(outcome["status"], "FAILED")
        return f"{verdict}: {''.join(outcome['output'].strip().splitlines()[-1:])}"
    speedup, target = outcome["speedup"], outcome["target"]
    parts = [
        f"{n} {format_seconds(x['median'])}" for n, x in outcome["timings"].items()
    ]
    parts += [f"{name} left out" for name in outcome["notes"]]
    if speedup:
        parts.append(f"{speedup:.2f}x {outcome['rival']}")
    if speedup and target:
        parts.append(f"target {target:g}x {'met' if speedup >= target else 'missed'}")
    return ", ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu", description=__doc__)
    parser.add_argument("-s", "--step", action="append", choices=STEPS)
    default = checks.ROOT / "benches" / "results" / "gpu.json"
    parser.add_argument("--json", type=Path, default=default, metavar="FILE")
    options = parser.parse_args(argv)
    try:
        gpu = portakern_cupy.describe()
    except DeclinedError as reason:
        raise SystemExit(f"nothing was run: {reason}") from None

    print(gpu)
    versions = {"portakern": pk.__version__, "torch": metadata.version("torch")}
    results: dict[str, Any] = {"gpu": gpu, "versions": versions}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    complete = True
    for step in options.step or STEPS:
        print(f"\n{step}", flush=True)
        results[step] = STEPS[step](SECONDS[step])
        options.json.write_text(json.dumps(results, indent=1) + "\n")
        for name, outcome in results[step].items():
            print(f"  {name}: {summary(outcome)}", flush=True)
            complete = complete and outcome["status"] == 0
    if not complete:
        raise SystemExit(f"some checks failed or did not run; see {options.json}")


if __name__ == "__main__":
    main()
