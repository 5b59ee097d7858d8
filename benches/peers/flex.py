"""PyTorch's FlexAttention, compiled for each pattern and shape."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benches.harness.workload import Array

NAME = "FlexAttention"


def attention(
    qkv: Sequence[torch.Tensor],
    key_range: tuple[Array, Array],
    score_mod: Callable[..., torch.Tensor] | None = None,
) -> Callable[[], torch.Tensor]:
    """The first call, which is not timed, makes the block mask and compiles."""
    (q, k, v), (starts, stops) = qkv, map(torch.from_numpy, key_range)

    def is_visible(_: Any, __: Any, query: torch.Tensor, key: torch.Tensor) -> Any:
        return (key >= starts[query]) & (key < stops[query])

    @cache
    def prepared() -> Callable[[], torch.Tensor]:
        sizes, grouped = (q.shape[2], k.shape[2]), q.shape[1] > k.shape[1]
        blocks = create_block_mask(is_visible, None, None, *sizes, "cpu")
        attend: Any = torch.compile(flex_attention, dynamic=False)
        return partial(attend, q, k, v, score_mod, blocks, enable_gqa=grouped)

    return lambda: prepared()()
