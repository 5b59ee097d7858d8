"""Get a sparse model's choice of keys to attention, with no mask of all pairs."""

# mypy: allow-untyped-calls

import sys
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from portakern.integrations._choice import Choice
from portakern.integrations._lazy_mask import LazyMask
from portakern.integrations._range_mask import RangeMask, outline
from portakern.integrations._values import holds_anywhere, is_readable

# Our own keyword, which takes MiniMax-M3's padding past its layer.
TOKEN_COUNTS = "portakern_token_counts"
_BUILDER = "build_attention_mask_from_topk"
_UNKNOWN_BLOCKS = (
    "portakern does not know the size or the padding of this model's block_indices; "
    'use attn_implementation="sdpa" or "eager"'
)


class ListMask(LazyMask):
    """A mask that is stored as a list of keys for each query."""

    choice: Choice

    def visible(self) -> Tensor:
        return self.choice.mask(self.shape[1])


def with_choice(
    module: Any, query: Tensor, key: Tensor, mask: Tensor | None, options: Any
) -> Choice | Tensor | None:
    """Join a layer's mask and its choice of keys, if it made one."""
    q_heads, q_len, kv_len = query.shape[1], query.shape[2], key.shape[2]
    if isinstance(mask, ListMask):
        if not mask.is_intact(q_len, kv_len):
            return mask
        choice = mask.choice
    elif options.get("block_indices") is not None:
        if mask is None:
            return _from_blocks(module, kv_len, options)
        if not isinstance(mask, RangeMask):
            return mask  # The model has put its blocks there.
        raise ValueError(_UNKNOWN_BLOCKS)
    elif options.get("indices") is None:
        return mask
    else:
        try:
            choice = _from_keyword(options["indices"], query, key)
        except ValueError:
            if isinstance(mask, RangeMask | None):
                raise
            return mask  # Whatever they mean, the caller has built the mask itself.
        if isinstance(mask, RangeMask) and mask.is_intact(q_len, kv_len):
            choice = choice._replace(key_range=mask.key_range)
            choice = choice if mask.holes is None else choice.among(mask.holes)
        elif mask is not None:
            hidden = False if mask.dtype == torch.bool else -torch.inf
            return mask[..., :kv_len].where(choice.mask(q_heads), hidden)
    # Where the dense kernel is faster, a boolean mask is no larger than the lists.
    is_sparse = choice.is_worth_listing(q_heads // key.shape[1])
    return choice if is_sparse else choice.mask(q_heads)


def _from_keyword(indices: Any, query: Tensor, key: Tensor) -> Choice:
    (batch, kv_heads, kv_len), q_len = key.shape[:3], query.shape[2]
    given = torch.as_tensor(indices, device=key.device)
    lists = given[:, None] if given.ndim == 3 else given
    shapes = (batch, 1, q_len), (batch, kv_heads, q_len)
    if lists.shape[:-1] not in shapes or lists.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices must be int32 or int64 of shape ({batch}, {q_len}, n) or "
            f"({batch}, {kv_heads}, {q_len}, n), to list each query's keys, got "
            f"{given.dtype} {tuple(given.shape)}"
        )
    return Choice(lists, kv_len)


def _from_blocks(module: Any, kv_len: int, options: Any) -> Choice:
    """Hide the future and the padding within the chosen blocks.

    Each row of `counts` is a running count of its real tokens. Before its 0 it has a
    negative number for each place of a static cache that is still empty.
    """
    counts = options.get(TOKEN_COUNTS)
    if counts is None:
        raise ValueError(_UNKNOWN_BLOCKS)
    choice = Choice(options["block_indices"], kv_len, module.indexer.block_size)
    q_len, places = choice.indices.shape[2], counts.shape[1] - 1
    empty = -counts[:, :1]
    keys = torch.arange(kv_len, device=counts.device)
    real = (counts.diff() > 0).gather(1, (keys + empty).clamp(max=places - 1))
    real = real & (keys < places - empty)
    start, stop, has_holes = outline(real[:, None])
    reach = places - empty + torch.arange(1 - q_len, 1, device=counts.device)
    choice = choice._replace(key_range=(start.expand_as(reach), stop.minimum(reach)))
    if is_readable(has_holes) and not holds_anywhere(has_holes):
        return choice
    return choice.among(real[:, None, None])


def keep_choices(name: str) -> None:
    """Change what sparse models hand to attention, under this implementation alone."""
    _defer_masks(name)
    _pass_padding_on(name)


def _defer_masks(name: str) -> None:
    """transformers turns a choice into a dense mask for all but FlashAttention."""
    build = getattr(masking_utils, _BUILDER, None)  # Older releases have none.
    if build is None or hasattr(build, "serves"):
        return

    def build_lazily(
        config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int
    ) -> Any:
        shell = torch.empty((), dtype=query_states.dtype, device=query_states.device)
        # The fake tensors of torch.export cannot take another class.
        if config._attn_implementation != name or type(shell) is not Tensor:
            return build(config, topk_indices, query_states, kv_length)
        indices = topk_indices[:, None] if topk_indices.ndim == 3 else topk_indices
        shell = shell.expand(*indices.shape[:3], kv_length)
        mask: ListMask = shell.as_subclass(ListMask)
        mask.choice = Choice(indices, kv_length)
        mask.additive = None  # torch.compile does not find the default of the class.
        return mask

    build_lazily.serves = name  # type: ignore[attr-defined]
    # Models import it by name, so those that are loaded have their own reference.
    for path, module in list(sys.modules.items()):
        if path.startswith("transformers") and vars(module).get(_BUILDER) is build:
            setattr(module, _BUILDER, build_lazily)


def _pass_padding_on(name: str) -> None:
    """MiniMax-M3 gives a kernel its blocks, but not the padding that lies in them."""
    package = "transformers.models.minimax_m3_vl"
    if find_spec(package) is None:
        return
    layer = import_module(f"{package}.modeling_minimax_m3_vl").MiniMaxM3VLAttention
    forward = layer.forward
    if hasattr(forward, "serves"):
        return

    @wraps(forward)
    def forward_with_counts(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Tensor | None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if self.config._attn_implementation == name and self.indexer is not None:
            options[TOKEN_COUNTS] = attention_mask
        inputs = hidden_states, position_embeddings, attention_mask
        return forward(self, *inputs, *rest, **options)

    forward_with_counts.serves = name  # type: ignore[attr-defined]
    layer.forward = forward_with_counts
