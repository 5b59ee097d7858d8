"""Steps on tensors, forward or through autograd, and the formula that checks them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benches.harness.workload import Array, Workload
from benches.peers.base import to_numpy, to_torch

Attend = Callable[..., torch.Tensor]


class Step(NamedTuple):
    """What attention is called on. With `dout`, all of `arrays` are being learnt."""

    arrays: Sequence[torch.Tensor]
    dout: torch.Tensor | None

    @classmethod
    def of(cls, work: Workload, *more: torch.Tensor) -> "Step":
        inputs = {name: to_torch(x) for name, x in work.make_inputs().items()}
        return cls([*(inputs[name] for name in "qkv"), *more], inputs.get("dout"))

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


def formula(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    added: torch.Tensor | float = 0.0,
    factors: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    scores: torch.Tensor = q @ k.mT * q.shape[-1] ** -0.5 + added
    return (scores.softmax(-1) * factors) @ v
