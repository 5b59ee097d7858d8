"""Which calls portakern takes, and which it leaves to PyTorch."""

from math import prod
from typing import Any

import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_exporting

from portakern._libraries.torch.eager import is_tracing, is_transforming
from portakern._libraries.torch.views import ORDINARY
from portakern.integrations._work import count_scores
from portakern.integrations.torch._checkpoints import is_in_checkpoint
from portakern.integrations.torch._mapped import count_examples

# In multiply-adds for each thread. With less, Python costs more than the kernel saves.
LEAST_WORK = 2**23
# That cost is so many times higher through our operator, autograd, and a whole layer.
_COMPILED, _TRAINED, _FUSED = 4, 16, 2
# With wider heads, nearly all the time is in products, where PyTorch's BLAS is ahead.
_WIDEST, _WIDEST_TRAINED = 256, 128

# PyTorch has AMX kernels for these on this CPU, and we have none.
ON_AMX = [
    dtype
    for dtype, name in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16"))
    if torch.cpu.get_capabilities().get(name)
]

_KINDS = (*ORDINARY, FakeTensor, FunctionalTensor)  # The last two are a compiler's.


def is_tiny(q: Any, k: Any) -> bool:
    """Spot the calls of microseconds, beside which the other checks would be slow."""
    if is_tracing() or is_transforming():
        return False
    if not (type(q) is type(k) is Tensor) or k.is_nested or k.ndim < 2:
        return False
    # No call counts for more than a causal one with one query.
    return bool(2 * count_scores(q.numel(), 1, k.size(-2)) < LEAST_WORK)


def are_ours(*tensors: Any, nested: bool = False) -> bool:
    """Say whether the CPU kernels can read these, and nobody has asked for others."""
    for x in tensors:
        if type(x) not in _KINDS or not x.is_cpu or x.layout is not torch.strided:
            return False
        if x.is_nested and not nested:
            return False
    # The compiler cannot follow `_C._is_tracing`.
    return _C._get_flash_sdp_enabled() and (is_compiling() or not _C._is_tracing())


def is_worth_it(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> bool:
    if q.ndim < 2 or k.ndim < 2:
        return False
    *rows, q_len, dim = q.shape
    work = count_scores(prod(rows), q_len, k.shape[-2]) * dim
    if is_transforming():
        if dropout or not (examples := count_examples()):
            return False
        work = work * examples // _COMPILED
    if dropout:
        # PyTorch leaves its fused kernel. The choice decides which weights are dropped,
        # so neither the threads nor a checkpoint's grad mode may change it.
        return _reaches(work, 4 * LEAST_WORK, dim, _WIDEST)
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    if trains and torch.is_grad_enabled():
        cost, widest = _TRAINED, _WIDEST_TRAINED
    else:
        cost, widest = _COMPILED if is_compiling() else 1, _WIDEST
    # PyTorch skips few of a causal call's hidden keys.
    work = 2 * work if causal else work
    return _is_watched() or _reaches(work, cost * _least_work(), dim, widest)


def is_worth_fusing(x: Tensor, width: int, heads: int) -> bool:
    """Judge the tokens of a layer's fused path, which runs without gradients."""
    if x.is_nested:
        scores = int(x._nested_tensor_size()[:, 0].square().sum())
    else:
        scores = x.shape[0] * x.shape[1] ** 2
    least = _FUSED * _least_work()
    return bool(scores) and (
        _is_watched() or _reaches(scores * width, least, width // heads, _WIDEST)
    )


def _is_watched() -> bool:
    """PyTorch's FLOP counter has no formula for its own fused CPU kernel."""
    if is_compiling() or not _C._len_torch_dispatch_stack():
        return False
    return not is_in_checkpoint()  # Its other run may have no counter.


def _least_work() -> int:
    return LEAST_WORK * torch.get_num_threads()


# The public way to say this imports the compiler, which takes seconds.
_least_work._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _reaches(work: Any, least: int, dim: Any, widest: int) -> bool:
    if not is_compiling():
        return bool(work >= least and dim <= widest)
    from torch.fx.experimental import symbolic_shapes  # This imports SymPy.

    if is_exporting():  # Its lengths must stay free.
        is_poor = (work < least) | (dim > widest)
        return not symbolic_shapes.statically_known_true(is_poor)
    # A length may depend on the data, and then has no value to guard on.
    return symbolic_shapes.guard_or_false(work >= least) and bool(dim <= widest)
