"""Peak memory of one training step on a global weather grid. It needs Linux."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import portakern as pk
from benches.harness import fresh, resident
from benches.harness.section import Row, Settings
from benches.harness.workload import Array, Workload

_LIMIT = 3  # the peak, over the bytes of the inputs, indices and results


def on_grid(*grid: int) -> Workload:
    shape = 1, 4, 4, math.prod(grid), math.prod(grid), 32
    return Workload("sparse_attention_backward", *shape, grid=grid, kernel_size=7)


def _in_numpy(backend: str, *arrays: Array) -> Sequence[Any]:
    dout, q, k, v, indices = arrays
    out, lse = pk.sparse_attention(q, k, v, indices, return_lse=True, backend=backend)
    given = dout, q, k, v, indices, out, lse
    return out, *pk.sparse_attention_backward(*given, backend=backend)


def _through_autograd(backend: str, *arrays: Array) -> Sequence[Any]:
    # Not at the top, where it would load PyTorch into NumPy's process.
    from benches.duels.steps import Step
    from benches.peers.base import to_torch

    dout, *learnt, indices = map(to_torch, arrays)
    attend = partial(pk.sparse_attention, indices=indices, backend=backend)
    return Step(learnt, dout).run(attend)


WORK = on_grid(721, 1440)
STEPS = {"NumPy": _in_numpy, "PyTorch's autograd": _through_autograd}


def run(settings: Settings) -> Iterator[Row]:
    for name in filter(settings.selects, STEPS):
        # Fill the disk cache, lest the new process count a compiler's memory.
        _warm_up(settings.backend, name)
        sizes = fresh.measure(
            __name__, WORK, settings.backend, name, **resident.ENVIRONMENT
        )
        needed = sizes["inputs"] + sizes["results"]
        about = {"name": name, "shape": str(WORK), "target": _LIMIT}
        yield about | sizes | {"ratio": 1 + sizes["extra"] / needed}


def prepare(
    work: Workload, backend: str, name: str
) -> tuple[Callable[[], Any], list[Array]]:
    """Return the step and its inputs."""
    inputs = replace(work, operation="attention_backward").make_inputs()
    indices = pk.neighborhood_indices(
        work.grid, work.kernel_size, periodic=(False, True)
    )
    arrays = [*(inputs[x] for x in ("dout", "q", "k", "v")), indices]
    return partial(STEPS[name], backend, *arrays), arrays


def _warm_up(backend: str, name: str) -> None:
    prepare(on_grid(8, 16), backend, name)[0]()


def _measure(work: Workload, backend: str, name: str) -> dict[str, int]:
    _warm_up(backend, name)  # Its libraries are not the step's memory.
    return resident.measure(*prepare(work, backend, name))


if __name__ == "__main__":
    print(json.dumps(_measure(*fresh.assignment(), sys.argv[3])))
