"""Have ``torch.utils.checkpoint`` recompute with the attention that it first ran.

It restores autocast by itself, and has no hook for other state. So a backward pass
on the other side of `patch` would find other saved tensors, or silently drop other
weights.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_MODULE = "torch.utils.checkpoint"


def repeat_in_checkpoints(context: Callable[[], Any]) -> None:
    """Wrap the recomputation of each checkpoint that this call is inside, once."""
    for owner, name in _checkpoints():
        if name and not hasattr(owner, "is_wrapped"):
            owner.is_wrapped = True
            setattr(owner, name, context()(getattr(owner, name)))


def is_in_checkpoint() -> bool:
    return any(_checkpoints())


def is_repeating_pytorch() -> bool:
    """Say whether this call recomputes a checkpoint in which we took no part."""
    recomputed = (owner for owner, name in _checkpoints() if not name)
    owner = next(recomputed, None)
    return owner is not None and not hasattr(owner, "is_wrapped")


def _checkpoints() -> Iterator[tuple[Any, str | None]]:
    """From the innermost: the state, and in a first run, its function's attribute."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != _MODULE:
            continue
        names, function = frame.f_locals, frame.f_code.co_name
        if function in ("forward", "backward") and "ctx" in names:  # reentrant
            yield names["ctx"], "run_function" if function == "forward" else None
        elif function == "unpack_hook" and "frame" in names:
            yield names["frame"], None
        elif steps := getattr(names.get("gen"), "gi_frame", None):
            yield steps.f_locals["new_frame"], "recompute_fn"
