"""Refuse a gradient when it is asked for, so that the forward pass still works."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from portakern._contract.dtypes import Array


# A compiler traces the backward pass before it is needed. This raises only when it
# runs, and `douts` keep it from being moved into the forward pass.
@torch.library.custom_op("portakern::refuse_gradient", mutates_args=())
def refuse_gradient(
    douts: Sequence[torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    refusal: str,
) -> torch.Tensor:
    raise TypeError(refusal)


@refuse_gradient.register_fake
def _describe(douts: Any, shape: Any, dtype: torch.dtype, refusal: str) -> Array:
    return douts[0].new_empty(shape, dtype=dtype)


class Constant(torch.autograd.Function):
    """Passes a tensor on under ``torch.func``, which cannot follow our operators."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Array, refusal: str) -> Array:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        ctx.refusal = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise TypeError(ctx.refusal)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise TypeError(ctx.refusal)
