"""Attention under ``torch.vmap``, as one call with another batch axis."""

from math import prod
from typing import Any

from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from portakern._libraries.torch.eager import is_transforming
from portakern._ops.attention import attention


def count_examples() -> int:
    """Count what is mapped over. It is 0 if any transform must see into the kernel."""
    if is_compiling() or forward_ad._current_level >= 0:
        return 0
    transforms = _functorch.get_interpreter_stack()
    if any(x.key() != _functorch.TransformType.Vmap for x in transforms):
        return 0
    return prod(_functorch.CVmapInterpreterPtr(x).batchSize() for x in transforms)


def attend_mapped(arguments: dict[str, Any]) -> Any:
    """Call `attention` by keyword, below each ``vmap``. The tensors have one rank."""
    if not is_transforming():
        return attention(**arguments)
    vmap: Any = retrieve_current_functorch_interpreter()
    with vmap.lower():
        lowered = {}
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                x, axis = _functorch._unwrap_batched(value, vmap.level())
                x = x[None] if axis is None else x.movedim(axis, 0)
                is_main = name in ("q", "k", "v")
                lowered[name] = (
                    x.expand(vmap.batch_size(), *x.shape[1:]) if is_main else x
                )
        out = attend_mapped(arguments | lowered)
    return _functorch._add_batch_dim(out, 0, vmap.level())
