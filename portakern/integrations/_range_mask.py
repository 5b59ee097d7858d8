"""Turn the masks of transformers models into one range of keys for each query."""

# mypy: allow-untyped-calls

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import sdpa_mask

from portakern.integrations._values import holds_anywhere, is_readable

_BLOCK_ELEMENTS = 1 << 20

# These negate their mask, so an additive one gives NaN, under "eager" too.
_NEED_BOOLEANS = {"nemotron_asr_streaming_encoder"}

# What models and torch.compile may ask of a RangeMask without building it.
_METHODS = "dim size stride storage_offset untyped_storage is_conj is_neg _is_view"
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad _base "
    "is_leaf is_nested is_sparse is_quantized is_mkldnn is_meta"
)
_METADATA = {
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
}


class RangeMask(torch.Tensor):
    """A ``(batch, 1, q_len, kv_len)`` mask that is stored as ranges.

    Models pass masks around as tensors, and some add them to scores of their own.
    Any such computation gets the dense, additive mask of the eager implementation.
    It may write to that, so from then on the ranges no longer count.
    """

    key_range: tuple[torch.Tensor, torch.Tensor]
    holes: torch.Tensor | None  # the boolean mask, if it hides keys inside the ranges
    visible: Callable[[], torch.Tensor]  # builds the boolean mask
    additive: torch.Tensor | None = None
    met_positions = False  # whether it was compared with the position_ids

    def dense(self) -> torch.Tensor:
        if self.additive is None:
            self.additive = _additive(self.visible(), self.dtype)
        return self.additive

    def has_ranges(self, q_len: int, kv_len: int) -> bool:
        return self.additive is None and self.shape[2:] == (q_len, kv_len)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.contiguous:
            return args[0]
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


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
        return _additive(rows(0, q_length), dtype)
    step = max(1, _BLOCK_ELEMENTS // (batch_size * kv_length))
    blocks = (rows(i, min(step, q_length - i))[:, 0] for i in range(0, q_length, step))
    starts, stops, holes = zip(*map(_outline, blocks), strict=True)

    shape = batch_size, 1, q_length, kv_length
    shell = torch.empty((), dtype=dtype, device=holes[0].device).expand(shape)
    mask: RangeMask = shell.as_subclass(RangeMask)
    mask.key_range = torch.cat(starts, 1), torch.cat(stops, 1)
    mask.visible = partial(rows, 0, q_length)
    has_holes = not is_readable(holes[0]) or holds_anywhere(torch.stack(holes))
    mask.holes = mask.visible() if has_holes else None
    return mask


def _outline(visible: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Bound each row's visible keys, and say whether any hidden key lies between."""
    any_visible, start = visible.max(-1)
    stop = torch.where(any_visible, visible.shape[-1] - visible.flip(-1).max(-1)[1], 0)
    return start, stop, visible.count_nonzero() != (stop - start).sum()


def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(
        visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min
    )
