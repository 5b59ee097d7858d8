"""Steps on tensors, forward or through autograd, and the formula that checks them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benches.harness.workload import Array, Workload
from benches.peers.base import to_numpy, to_torch

Attend = Callable[..., torch.Tensor]

_CHUNK_QUERIES = 512


class Step(NamedTuple):
    """What attention is called on. With `dout`, all of `arrays` are being learnt."""

    arrays: Sequence[torch.Tensor]
    dout: torch.Tensor | None

    @classmethod
    def of(cls, work: Workload, *more: torch.Tensor) -> "Step":
        dense = replace(work, operation=work.operation.removeprefix("sparse_"))
        inputs = {name: to_torch(x) for name, x in dense.make_inputs().items()}
        return cls([*(inputs[name] for name in "qkv"), *more], inputs.get("dout"))

    def with_tokens_first(self) -> "Step":
        """Copy the arrays to memory in "bshd", and keep their shapes."""

        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.transpose(1, 2).contiguous().transpose(1, 2)

        dout = None if self.dout is None else copy(self.dout)
        return Step([*map(copy, self.arrays)], dout)

    def run(self, attend: Attend) -> list[torch.Tensor]:
        """Return attention's result, and then any gradients."""
        if self.dout is None:
            return [attend(*self.arrays)]
        leaves = [x.detach().requires_grad_() for x in self.arrays]
        out = attend(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, self.dout)]

    def exact(self, attend: Attend) -> list[Array]:
        dout = None if self.dout is None else self.dout.double()
        return to_numpy(Step([x.double() for x in self.arrays], dout).run(attend))

    def exact_in_chunks(self, attend: Attend) -> list[Array]:
        """Bound the memory of `exact`. `attend` first takes a slice of the queries."""
        q, *shared = (x.double() for x in self.arrays)
        by_query: list[list[Array]] = []
        sums = [] if self.dout is None else [np.zeros(x.shape) for x in shared]
        for start in range(0, q.shape[2], _CHUNK_QUERIES):
            rows = slice(start, start + _CHUNK_QUERIES)
            dout = None if self.dout is None else self.dout[:, :, rows]
            results = Step([q[:, :, rows], *shared], dout).exact(partial(attend, rows))
            by_query.append(results[:2])
            for total, gradient in zip(sums, results[2:], strict=True):
                total += gradient
        return [np.concatenate(x, 2) for x in zip(*by_query, strict=True)] + sums


def formula(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    added: torch.Tensor | float = 0.0,
    factors: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    scores: torch.Tensor = q @ k.mT * q.shape[-1] ** -0.5 + added
    return (scores.softmax(-1) * factors) @ v
