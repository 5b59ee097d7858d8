"""What a peer is, and the passage between NumPy and PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from benches.harness.workload import Array


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(result: Any) -> list[Array]:
    """Turn an array, a tensor or a sequence of them into a list of arrays."""
    if isinstance(result, tuple | list):
        return [array for part in result for array in to_numpy(part)]
    if not isinstance(result, torch.Tensor):
        return [result]
    return [(result.float() if result.dtype == torch.bfloat16 else result).numpy()]


class Peer(NamedTuple):
    call: Callable[[], Any]
    unpack: Callable[[Any], list[Array]] = to_numpy  # to "bhsd"; it is not timed
