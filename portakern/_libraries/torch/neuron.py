"""Show the NKI kernels to ``torch.compile(backend="neuron")``.

That compiler lowers a whole graph, and so cannot call an opaque operator. It can call a
kernel. So for Neuron tensors, the operator is replaced by what it does, as AWS's
``nki_op`` and PyTorch's ``triton_op`` are, once autograd has seen it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.compiler import is_exporting

from portakern._contract.dtypes import Array


def expose_kernels(
    operator: Any,
    native_backend: Callable[[Array], str],
    library: torch.library.Library | None = None,  # whose end undoes this
) -> None:
    """Take a ``custom_op`` whose first two arguments list its tensors and its ints."""

    def trace(
        mode: Any, overload: Any, types: Any, arguments: Any, options: Any
    ) -> Any:
        tensors, ints, *others = arguments
        # An exported program may be moved to another device.
        if is_exporting() or native_backend(tensors[0]) != "nki":
            return mode.__torch_dispatch__(overload, types, arguments, options)
        with mode:
            return operator._init_fn(tensors, [int(x) for x in ints], *others)

    torch.library.register_torch_dispatch(
        operator._opoverload, FunctionalTensorMode, trace, lib=library
    )
