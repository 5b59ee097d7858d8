"""Turn the masks of transformers models into one range of keys for each query."""

# mypy: allow-untyped-calls

from functools import partial
from typing import Any

import torch
from transformers.masking_utils import sdpa_mask

from portakern.integrations._lazy_mask import LazyMask, to_additive
from portakern.integrations._values import holds_anywhere, is_readable

_BLOCK_ELEMENTS = 1 << 20

# These negate their mask, so an additive one gives NaN, under "eager" too.
_NEED_BOOLEANS = {"nemotron_asr_streaming_encoder"}


class RangeMask(LazyMask):
    """A ``(batch, 1, q_len, kv_len)`` mask that is stored as ranges."""

    key_range: tuple[torch.Tensor, torch.Tensor]
    holes: torch.Tensor | None  # the boolean mask, if it hides keys inside the ranges
    met_positions = False  # whether it was compared with the position_ids


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> torch.Tensor:
    """Serve as the mask interface.

    A model describes its mask only as a function of positions, so this evaluates
    it, a block of queries at a time. `sdpa_mask` reads the other options, except
    those that let it return None and leave the pattern to the layer.
    """
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # A static cache advances its own in place.

    def rows(first: int, count: int) -> torch.Tensor:
        mask = sdpa_mask(batch_size, count, kv_length, q_offset + first, **options)
        assert mask is not None
        return mask

    if getattr(options.get("config"), "model_type", None) in _NEED_BOOLEANS:
        return rows(0, q_length)
    # A compiled graph cannot ask whether there are holes.
    if torch.compiler.is_compiling() or batch_size * q_length * kv_length == 0:
        return to_additive(rows(0, q_length), dtype)
    step = max(1, _BLOCK_ELEMENTS // (batch_size * kv_length))
    blocks = (rows(i, min(step, q_length - i))[:, 0] for i in range(0, q_length, step))
    starts, stops, holes = zip(*map(outline, blocks), strict=True)

    shape = batch_size, 1, q_length, kv_length
    shell = torch.empty((), dtype=dtype, device=holes[0].device).expand(shape)
    mask: RangeMask = shell.as_subclass(RangeMask)
    mask.key_range = torch.cat(starts, 1), torch.cat(stops, 1)
    mask.visible = partial(rows, 0, q_length)
    has_holes = not is_readable(holes[0]) or holds_anywhere(torch.stack(holes))
    mask.holes = mask.visible() if has_holes else None
    return mask


def outline(visible: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Bound each row's visible keys, and say whether any hidden key lies between."""
    any_visible, start = visible.max(-1)
    stop = torch.where(any_visible, visible.shape[-1] - visible.flip(-1).max(-1)[1], 0)
    return start, stop, visible.count_nonzero() != (stop - start).sum()
