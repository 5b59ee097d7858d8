"""``merge_attention`` under autograd, which then saves only the parts."""

from typing import Any

import array_api_compat.torch as xp
import torch

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.formulas import of_merge
from portakern._portable.softmax import merge


def recorded_merge(outs: Results, lses: Results, sinks: Array | None) -> Results:
    tensors = [*outs, *lses, *(() if sinks is None else (sinks,))]
    return tuple(torch.ops.portakern.merge(tensors))


def _record(tensors: Results) -> Any:
    # It saves copies, because a running merge overwrites its parts.
    return _Merge.apply(*[x.clone() for x in tensors])  # type: ignore[no-untyped-call]


# The operator only hides `_Merge` from Dynamo, which would cut its second derivatives.
# The compilers behind Dynamo see through it, and no saved program holds it.
torch.library.define("portakern::merge", "(Tensor[] tensors) -> (Tensor, Tensor)")
torch.library.impl("portakern::merge", "CompositeImplicitAutograd", _record)


def _unflatten(tensors: Results) -> tuple[Results, Results, Array | None]:
    """Part a list of outs, as many lses, and perhaps sinks."""
    count = len(tensors) // 2
    sinks = tensors[-1] if len(tensors) % 2 else None
    return tensors[:count], tensors[count : 2 * count], sinks


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Array) -> Results:
        ctx.set_materialize_grads(False)  # Its zeros would not mix with a subclass.
        ctx.save_for_backward(*tensors)
        out, lse = merge(xp, *_unflatten(tensors))
        return out, lse.clone()  # Autograd forbids writing to a result that is a view.

    @staticmethod
    def backward(ctx: Any, dout: Array, dlse: Array) -> Results:
        outs, lses, sinks = _unflatten(ctx.saved_tensors)
        dout = torch.zeros_like(outs[0]) if dout is None else dout.to_dense()
        dlse = torch.zeros_like(lses[0]) if dlse is None else dlse.to_dense()
        return of_merge(xp, outs, lses, sinks, (dout, dlse))
