"""Time what Python adds to a CUDA call, in this checkout and in an earlier release.

It needs no GPU. Two processes take turns with the real CuPy on the tests' mock runtime,
whose launches return at once. Run nothing else on the machine meanwhile.
"""

import argparse
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import portakern as pk
from benches.harness.timing import (
    THOROUGH,
    Effort,
    Timing,
    alternate,
    format_seconds,
    one_turn,
)

ROOT = Path(__file__).parents[2]
_LINE = "{:34}  {:9}  {:9}  {}"
_LAYERS = 32


def calls(cupy: Any) -> dict[str, Callable[[], object]]:
    """Each is part of a decoding step, with 32/8 heads of 128 and 1,024 keys."""
    q, new, k = (
        cupy.empty((1, h, n, 128), "float16") for h, n in ((32, 1), (8, 1), (8, 1024))
    )
    table, weight = cupy.empty((2048, 64), "float32"), cupy.empty(128, "float16")
    offsets = cupy.empty(1, "int32")
    step = partial(pk.attention, q, causal=True, backend="cupy")
    rows: dict[str, Any] = {"offset": 1023, "backend": "cupy"}
    views = [k[:, :, :n] for n in range(512, 1024)]
    each = itertools.cycle([x for x in views for _ in range(_LAYERS)])
    every = itertools.cycle(views)

    def through_layers() -> None:
        for x in itertools.islice(each, _LAYERS):
            step(x, x)

    return {
        "decode": partial(step, k, k),
        "decode, q_offset on the device": partial(step, k, k, q_offset=offsets),
        "RoPE": partial(pk.rope, q, table, table, **rows),
        "QK-norm + RoPE": partial(
            pk.qk_norm_rope, q, new, weight, weight, table, table, **rows
        ),
        f"{_LAYERS} layers of a growing cache": through_layers,
        "a new length at every call": lambda: step(x := next(every), x),
    }


def serve() -> None:
    """Answer each line, a number of seconds and a name, with the time of a call."""
    cuda = importlib.import_module("tests.backends.cupy.mock_runtime.install").install()
    cuda.notes_launches = False
    named = calls(importlib.import_module("cupy"))
    for call in named.values():
        call()
    print(pk.__file__, *named, sep="\t", flush=True)
    for line in sys.stdin:
        seconds, name = line.strip().split(" ", 1)
        time = one_turn(named[name], float(seconds))
        if cuda.faults:
            raise SystemExit(cuda.faults[0])
        print(time, flush=True)


@contextmanager
def _start(release: Path) -> Iterator[tuple[list[str], Callable[[str, float], float]]]:
    paths = os.pathsep.join(map(str, (release, release / "backends", ROOT)))
    with subprocess.Popen(
        [sys.executable, "-Pc", "from benches.gpu.host_time import serve; serve()"],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        replies: Any = process.stdout

        def turn(name: str, seconds: float) -> float:
            print(seconds, name, file=process.stdin, flush=True)
            return float(replies.readline())

        file, *names = replies.readline().strip().split("\t")
        if not Path(file).is_relative_to(release):
            raise SystemExit(f"the worker for {release} did not start with its code")
        yield names, turn


def compare(earlier: Path, effort: Effort) -> Iterator[str]:
    with ExitStack() as stack:
        (names, now), (_, then) = (
            stack.enter_context(_start(x)) for x in (ROOT, earlier)
        )
        yield _LINE.format("Call", "Now", "Then", "Now over then")
        for name in names:
            turns = {"now": partial(now, name), "then": partial(then, name)}
            new, old = alternate(turns, effort).values()
            ratio = Timing.of([x / y for x, y in zip(new, old, strict=True)])
            times = (format_seconds(Timing.of(x).median) for x in (new, old))
            yield _LINE.format(
                name, *times, f"{ratio.median:.2f} ±{ratio.spread / 2:.0%}"
            )


def main(argv: Sequence[str] | None = None) -> None:
    from benches.sections.release import (
        unpack,  # A worker's release may lack its needs.
    )

    parser = argparse.ArgumentParser(
        "python -m benches.gpu.host_time", description=__doc__
    )
    parser.add_argument("release", metavar="COMMIT")
    with tempfile.TemporaryDirectory() as folder:
        unpack(parser.parse_args(argv).release, Path(folder))
        for line in compare(Path(folder), THOROUGH.in_short_turns()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
