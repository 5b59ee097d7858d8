"""The keys, or blocks of keys, that a model has chosen for each query."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_GATHER_COST = 4  # of a key that one head reads, in pairs of the dense kernel
_QUERIES_FOR_TILES = 32


class Choice(NamedTuple):
    """A query sees each listed key once, however often it is listed, as in a mask."""

    indices: Tensor  # (batch, kv_heads or 1, q_len, n)
    kv_len: int
    block: int = 1
    key_range: tuple[Tensor, Tensor] | None = None  # each (batch, q_len)

    def is_worth_listing(self, group: int) -> bool:
        """Say if gathering beats a mask, with `group` query heads to a key head."""
        *_, q_len, slots = self.indices.shape
        fills_tiles = q_len >= _QUERIES_FOR_TILES
        cost = max(1, _GATHER_COST // group) if fills_tiles else 1
        return cost * slots * self.block < self.kv_len

    def arguments(self) -> dict[str, Any]:
        """Give those of `sparse_attention`, which would count a repeat each time."""
        ordered = self._in_bounds().sort().values
        repeats = ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) == 0
        return {
            "indices": ordered.masked_fill(repeats, -1),
            "block_size": (1, self.block),
            "key_range": self.key_range,
        }

    def keys(self) -> Tensor:
        """List single keys, with -1 in place of those that are out of range."""
        keys = self._in_bounds()
        if self.block > 1:
            within = torch.arange(self.block, device=keys.device, dtype=keys.dtype)
            keys = (keys[..., None] * self.block + within).flatten(-2)
        hidden = (keys < 0) | (keys >= self.kv_len)
        if self.key_range is not None:
            start, stop = (x[:, None, :, None] for x in self.key_range)
            hidden = hidden | (keys < start) | (keys >= stop)
        return keys.masked_fill(hidden, -1)

    def among(self, visible: Tensor) -> "Choice":
        """Keep the keys that a boolean ``(batch, 1, q_len or 1, kv_len)`` allows."""
        keys = self.keys()
        seen = visible.take_along_dim(keys.clamp(min=0).long(), -1)
        return Choice(keys.masked_fill(~seen, -1), self.kv_len)

    def span(self) -> tuple[Tensor, Tensor]:
        """Bound the keys that each query sees in any head."""
        keys = self.keys().long()
        stop = keys.amax((1, 3)) + 1
        start = keys.masked_fill(keys < 0, self.kv_len).amin((1, 3))
        return start.minimum(stop), stop

    def mask(self, q_heads: int) -> Tensor:
        """Build the boolean mask of all pairs."""
        keys = self.keys().long()
        # Unused slots go to a spare first column.
        blank = keys.new_zeros((*keys.shape[:-1], self.kv_len + 1), dtype=torch.bool)
        mask = blank.scatter(-1, keys + 1, True)[..., 1:]
        heads = keys.shape[1]
        return mask if heads == 1 else mask.repeat_interleave(q_heads // heads, 1)

    def _in_bounds(self) -> Tensor:
        blocks = (self.kv_len + self.block - 1) // self.block
        return self.indices.masked_fill(self.indices >= blocks, -1)
