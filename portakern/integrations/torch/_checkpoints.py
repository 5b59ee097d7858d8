"""Have ``torch.utils.checkpoint`` recompute with the attention that it first ran.

It restores autocast by itself, and has no hook for other state. So a backward pass
outside `patch` would find other saved tensors, or silently drop other weights.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_MODULE = "torch.utils.checkpoint"


def repeat_in_checkpoints(context: Callable[[], Any]) -> None:
    """Wrap the recomputation of each checkpoint that this call is inside."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != _MODULE:
            continue
        names = frame.f_locals
        if frame.f_code.co_name == "forward" and "ctx" in names:  # reentrant
            _wrap(names["ctx"], "run_function", context)
        elif steps := getattr(names.get("gen"), "gi_frame", None):
            _wrap(steps.f_locals["new_frame"], "recompute_fn", context)


def _wrap(owner: Any, name: str, context: Callable[[], Any]) -> None:
    if not hasattr(owner, "is_patched"):
        owner.is_patched = True
        setattr(owner, name, context()(getattr(owner, name)))
