"""Which calls portakern takes, and which it leaves to PyTorch."""

from typing import Any

import torch
from torch import Tensor, _C
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import statically_known_true

from portakern._libraries.torch.eager import is_transforming
from portakern._libraries.torch.views import ORDINARY
from portakern.integrations.torch._mapped import count_examples

LEAST_WORK = 2**22

_KINDS = (*ORDINARY, FakeTensor, FunctionalTensor)  # The last two are a compiler's.


def are_ours(*tensors: Any) -> bool:
    """Say whether the CPU kernels can read these, and nobody has asked for others."""
    for x in tensors:
        if type(x) not in _KINDS or not x.is_cpu or x.layout is not torch.strided:
            return False
        if x.is_nested:
            return False
    return _C._get_flash_sdp_enabled() and not torch.jit.is_tracing()


def is_worth_it(q: Tensor, k: Tensor, dropout: float) -> bool:
    examples = count_examples() if is_transforming() else 1
    if not examples or (dropout and is_transforming()) or k.ndim < 2:
        return False
    if not is_compiling() and _C._len_torch_dispatch_stack():
        return True
    is_small = examples * q.numel() * k.shape[-2] < LEAST_WORK
    if is_exporting():
        return not statically_known_true(is_small)
    return not is_small
