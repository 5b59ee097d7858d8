"""``merge_attention`` under autograd, which then saves nothing but the parts."""

from typing import Any

import array_api_compat.torch as xp
import torch
from torch.compiler import is_compiling

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.formulas import of_merge
from portakern._portable.softmax import merge


def recorded_merge(outs: Results, lses: Results, sinks: Array | None) -> Results:
    tensors = *outs, *lses, *(() if sinks is None else (sinks,))
    results: Results = _Merge.apply(*map(_safe_to_save, tensors))  # type: ignore[no-untyped-call]
    return results


def _safe_to_save(tensor: Array) -> Array:
    """Copy a buffer, such as ``out=`` has filled: the next part may overwrite it.

    A compiler cannot ask, refuses a tensor given twice, and drops needless copies.
    """
    if is_compiling() or tensor.is_inference() or tensor._version:
        return tensor.clone()
    return tensor


def _sorted(tensors: Results) -> tuple[Results, Results, Array | None]:
    count = len(tensors) // 2
    sinks = tensors[-1] if len(tensors) % 2 else None
    return tensors[:count], tensors[count : 2 * count], sinks


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Array) -> Results:
        ctx.save_for_backward(*tensors)
        out, lse = merge(xp, *_sorted(tensors))
        return out, lse.clone()  # Autograd forbids writing to a result that is a view.

    @staticmethod
    def backward(ctx: Any, dout: Array, dlse: Array) -> Results:
        douts = dout.to_dense(), dlse.to_dense()
        return of_merge(xp, *_sorted(ctx.saved_tensors), douts)
