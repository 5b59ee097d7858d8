"""Which calls portakern takes, and which it leaves to PyTorch."""

from typing import Any

import torch
from torch import Tensor, _C
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_exporting

from portakern._libraries.torch.eager import is_transforming
from portakern._libraries.torch.views import ORDINARY
from portakern.integrations.torch._mapped import count_examples

LEAST_WORK = 0

_KINDS = (*ORDINARY, FakeTensor, FunctionalTensor)  # The last two are a compiler's.


def are_ours(*tensors: Any) -> bool:
    """Say whether the CPU kernels can read these, and nobody has asked for others."""
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _KINDS or not x.is_cpu or x.layout is not torch.strided:
            return False
        if x.is_nested:
            return False
    return _C._get_flash_sdp_enabled() and not torch.jit.is_tracing()


def is_worth_it(q: Any, k: Any, dropout: Any) -> bool:
    return True
