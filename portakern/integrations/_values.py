"""Read a tensor's value in Python, where a tracer or a transform may be watching."""

# mypy: allow-untyped-calls

import torch
from transformers.utils.import_utils import is_tracing


def is_readable(tensor: torch.Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.is_meta)


def holds_anywhere(flags: torch.Tensor) -> bool:
    """Under ``torch.vmap``, answer for all the examples, which share one path."""
    return bool(torch.func.debug_unwrap(flags).any())


def require(condition: torch.Tensor, message: str) -> None:
    if not is_readable(condition):
        torch._assert_async(condition, message)
    elif holds_anywhere(~condition):
        raise ValueError(message)
