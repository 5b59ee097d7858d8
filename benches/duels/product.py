"""Large attention, beside a float32 matrix product that does as much arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benches.duels.base import Duel, Side, Sides
from benches.harness.timing import one_turn
from benches.harness.workload import Workload
from benches.peers import BY_OPERATION
from benches.sections import targets

_SIZE = 2048
_TARGETS = dict.fromkeys(("encoder", "video", "causal"), 0.95)
_TARGETS |= dict.fromkeys(("backward", "backward, causal"), 0.88)


def _build(work: Workload, backend: str) -> Sides:
    a, b = np.random.default_rng(0).standard_normal((2, _SIZE, _SIZE), np.float32)
    out, products = np.empty_like(a), work.flops / (2 * _SIZE**3)
    exact = [a.astype(float) @ b.T.astype(float)]

    def side(call: Callable[[], object]) -> Side:
        checked = Side.of(call, lambda: exact)
        return checked._replace(turn=lambda seconds: one_turn(call, seconds) * products)

    left, right, target = map(torch.from_numpy, (a, b, out))
    in_one_dnn = torch.ops.mkldnn._linear_pointwise
    inputs = work.make_inputs()
    return Sides(
        Side.of(work.bind(inputs, backend)),
        {
            "OpenBLAS": side(partial(np.matmul, a, b.T, out=out)),
            "MKL": side(partial(torch.mm, left, right.T, out=target)),
            "oneDNN": side(partial(in_one_dnn, left, right, None, "none", [], "")),
        },
        partial(BY_OPERATION[work.operation].reference, work, inputs),
    )


DUELS = [
    Duel(f"{case.name}, beside a product", case.work, _build, _TARGETS[case.name])
    for case in targets.CASES
    if case.name in _TARGETS
]
