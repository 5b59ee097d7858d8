"""Autocast: keep it from narrowing our sums, and take the dtypes that it mixes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from portakern._contract.calls import AttentionCall, BackwardCall, Call, WeightsCall
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, replace

# Not every torch.compile can follow `torch.amp.is_autocast_available`.
_NO_AUTOCAST = ("meta", "lazy")
# The fields that have the accumulation dtype, or for these two may have q's.
_ALSO_LIKE_Q = ("result", "dout")
_SUMMED = ("sinks", "alibi_slopes", "lse", "lse_rest", "dlse", *_ALSO_LIKE_Q)


def is_autocast(like: Array) -> bool:
    kind = like.device.type
    return kind not in _NO_AUTOCAST and torch.is_autocast_enabled(kind)


def without_autocast(like: Array) -> AbstractContextManager[Any]:
    """Keep the sums of array code from running in half precision."""
    if like.device.type in _NO_AUTOCAST:
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def with_contract_dtypes(call: Call) -> Call:
    """Restore the dtypes that kernels rely on.

    An exported program holds the casts that its example inputs needed. Under autocast,
    other dtypes reach its operator, and no front end stands between.
    """
    if not isinstance(call, (AttentionCall, BackwardCall, WeightsCall)):
        return call
    k, v, own, changes = call.kv.k, call.kv.v, call.q.dtype, {}
    wide = torch.float64 if own is torch.float64 else torch.float32
    if v is not None and k.dtype != v.dtype:
        common = torch.promote_types(k.dtype, v.dtype)
        changes = {"k": k.to(common), "v": v.to(common)}
    arrays = arrays_of(call)
    for name in _SUMMED:
        x = arrays.get(name)
        if x is None or x.dtype == wide or (x.dtype == own and name in _ALSO_LIKE_Q):
            continue
        changes[name] = x.to(wide)
    return replace(call, **changes) if changes else call
