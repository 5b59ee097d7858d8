"""``quantize`` as one operator, for autograd and compilers. Saved programs hold it."""

from typing import Any

import array_api_compat.torch
import torch

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.base import THROUGH_QUANTIZE
from portakern._libraries.torch.eager import EagerTorch
from portakern._libraries.torch.refusals import refuse_gradient

_EAGER = EagerTorch(array_api_compat.torch)


def recorded_quantize(x: Array, dtype: str) -> Results:
    return tuple(torch.ops.portakern.quantize(x, dtype))


@torch.library.custom_op("portakern::quantize", mutates_args=())
def _quantize(x: torch.Tensor, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
    values, scale = _EAGER.quantize(x, dtype)
    # Autograd forbids writing to an operator's result if it is a view.
    return values.contiguous().detach(), scale.contiguous().detach()


@_quantize.register_fake
def _describe(x: Array, dtype: str) -> tuple[Array, Array]:
    values = x.new_empty(x.shape, dtype=getattr(torch, dtype))
    return values, x.new_empty(x.shape[:-1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _backward(ctx: Any, *douts: Array) -> tuple[Array, None]:
    given = [dout for dout in douts if dout is not None]
    return refuse_gradient(given, ctx.shape, ctx.dtype, THROUGH_QUANTIZE), None


_quantize.register_autograd(_backward, setup_context=_save)
