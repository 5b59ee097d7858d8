"""Large attention, beside a float32 matrix product that does as much arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benches.duels.base import Duel, Side, Sides
from benches.harness.timing import one_turn
from benches.harness.workload import Workload
from benches.peers import BY_OPERATION

_SIZE = 2048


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


_attention = partial(Workload, "attention")
_backward = partial(Workload, "attention_backward")

DUELS = [
    Duel(f"{name}, beside a product", work, _build, 0.88 if work.is_backward else 0.95)
    for name, work in {
        "encoder": _attention(1, 8, 8, 1024, 1024, 64),
        "video": _attention(1, 12, 12, 858, 2574, 128),
        "causal": _attention(1, 16, 4, 2048, 2048, 128, causal=True),
        "backward, causal": _backward(2, 16, 4, 512, 512, 128, causal=True),
        "backward": _backward(1, 4, 4, 2048, 2048, 64),
    }.items()
]
