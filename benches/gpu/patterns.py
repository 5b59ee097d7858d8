"""Sparse patterns: lists for us, and for peers the mask that means the same."""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

import portakern as pk
from benches.harness.workload import Array, Workload


class Pattern(NamedTuple):
    """Lists that all heads share. With `as_mask`, we are given the mask too."""

    indices: Array
    block: int = 1
    as_mask: bool = False

    def mask(self, work: Workload) -> Array:
        blocks = np.zeros((len(self.indices), work.kv_len // self.block), bool)
        np.put_along_axis(blocks, self.indices, True, 1)
        return blocks.repeat(self.block, 0).repeat(self.block, 1)

    def bind(
        self, work: Workload, placed: dict[str, Any], put: Callable[[Array], Any]
    ) -> Callable[[], Any]:
        """Return our call, as `Workload.bind` does for a dense one."""
        if self.as_mask:
            return work.bind(placed | {"mask": put(self.mask(work))}, "cupy")
        inputs = *(placed[name] for name in "qkv"), put(self.indices)
        options: dict[str, Any] = {"block_size": (self.block,) * 2, "backend": "cupy"}
        forward = partial(pk.sparse_attention, *inputs, **options)
        if work.operation == "attention":
            return forward
        backward = partial(pk.sparse_attention_backward, placed["dout"], *inputs)
        return partial(backward, *forward(return_lse=True), **options)


def neighborhood(work: Workload) -> Pattern:
    """List 7 x 7 neighbours, on the squarest grid that the tokens fill."""
    rows = max(n for n in range(1, isqrt(work.q_len) + 1) if work.q_len % n == 0)
    return Pattern(pk.neighborhood_indices((rows, work.q_len // rows), min(7, rows)))


def crowded_neighborhood(work: Workload) -> Pattern:
    """Every query also lists the first key."""
    indices = neighborhood(work).indices.copy()
    indices[:, 0] = 0  # A list that has this key has it there already.
    return Pattern(indices)


def blocks(work: Workload, as_mask: bool = False) -> Pattern:
    """List an eighth of the blocks, which are 64 x 64 if the tokens allow."""
    size = np.gcd(work.q_len, 64).item()
    count = work.q_len // size
    picks = np.random.default_rng(0).random((count, count)).argsort()
    return Pattern(picks[:, : max(2, count // 8)].astype(np.int32), size, as_mask)
