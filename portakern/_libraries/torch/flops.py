"""Tell ``FlopCounterMode`` what our operator computes.

It follows PyTorch's rule for attention: only matrix products count, hidden pairs count
too, and the backward pass repeats the first product.
"""

from math import prod
from typing import Any

from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from portakern._contract.calls import AttentionCall, BackwardCall, RopeCall
from portakern._libraries.torch.encoding import decode


def count(
    tensors: Any, ints: Any, floats: Any, spelling: str, *_: Any, **__: Any
) -> Any:
    call = decode(tensors, ints, floats, spelling)
    if isinstance(call, RopeCall):
        return 0
    channels, keys = call.q.shape[-1], call.kv.kv_len
    if isinstance(call, (AttentionCall, BackwardCall)):
        dims = channels, call.kv.value_dim
        channels = (
            sum(dims) if isinstance(call, AttentionCall) else 3 * dims[0] + 2 * dims[1]
        )
        if call.indices is not None:
            keys = call.indices.shape[-1] * (call.k_block or 1)
    return 2 * prod(call.q.shape[:-1]) * keys * channels


def register(operator: Any) -> None:
    flop_counter.register_flop_formula(operator, get_raw=True)(count)


def tell_counters(operator: Any) -> None:
    """A counter copies the formulas when it is made, perhaps before our first call."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, flop_counter._FlopCounterMode):
            mode.counter.flop_registry.setdefault(operator, count)
