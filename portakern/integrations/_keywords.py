"""Account for every keyword that transformers passes to an attention function."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import inspect
import sys
import warnings
from functools import cache
from typing import Any

import torch

from portakern.integrations._sparse_models import TOKEN_COUNTS

_SPARSE = "indices", "block_indices"
HONOURED = {
    *("query", "key", "value", "attention_mask", "position_bias"),
    *("scaling", "softcap", "s_aux", "sinks", "dropout", "output_attentions"),
    *("is_causal", "sliding_window"),  # A mask, if there is one, already holds these.
    *("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
    *(*_SPARSE, TOKEN_COUNTS),
}

# A paged cache.
REFUSED = {"block_table", "read_index", "write_index", "k_cache", "v_cache"}

IRRELEVANT = {
    # Bounds on the documents' lengths, by which FlashAttention sizes its grid.
    *("max_length_q", "max_length_k"),
    # Picks FlashAttention's backward pass, and changes only the order of its sums.
    "deterministic",
    # Already in the queries, keys and mask. Positions may restart for other reasons
    # than packing, so where transformers does not part documents by them, we only warn.
    *("position_ids", "cache_position"),
    # The layer has updated its cache before it calls.
    *("cache", "use_cache"),
    # On their way to the model's outputs, its loss or its sampler.
    *("output_hidden_states", "output_router_logits", "num_items_in_batch"),
    *("input_ids", "logits_indices", "logits_processor_args"),
}

_KNOWN = HONOURED | REFUSED | IRRELEVANT
_CURE = 'use attn_implementation="eager"'


def refuse_what_is_not_computed(module: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is None:
            continue
        if name in REFUSED:
            raise ValueError(
                f"portakern does not read a paged cache, got {name}; "
                'use attn_implementation="sdpa"'
            )
        if name not in _KNOWN and _changes_eager_attention(type(module), name):
            raise ValueError(
                f"portakern does not know {name}, which this model's own attention "
                f"reads; {_CURE}"
            )


def chooses_keys(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _SPARSE)


@torch.compiler.assume_constant_result
def _changes_eager_attention(layer: type, keyword: str) -> bool:
    """Judge an unknown keyword by the code of the model that passes it.

    Whatever a user gives a model reaches attention, so most mean nothing here.
    """
    read, passed = _names_in_model(layer)
    if keyword in passed and keyword not in read:
        warnings.warn(
            f"portakern ignores {keyword}, which {layer.__name__} passes to "
            'attention; compare the results with attn_implementation="eager"',
            stacklevel=2,
        )
    return keyword in read


@cache
def _names_in_model(layer: type) -> tuple[set[str], set[str]]:
    """List the keywords that a layer's eager function reads, and that it passes."""
    read: set[str] = set()
    passed: set[str] = set()
    for kind in layer.__mro__:
        for name, function in vars(sys.modules.get(kind.__module__, object)).items():
            if "eager_attention" in name and inspect.isfunction(function):
                code = inspect.unwrap(function).__code__
                read |= set(inspect.signature(function).parameters)
                read |= {x for x in code.co_consts if isinstance(x, str)}
        if inspect.isfunction(forward := vars(kind).get("forward")):
            passed |= _keywords_beside_scaling(inspect.unwrap(forward))
    return read, passed


def _keywords_beside_scaling(function: Any) -> set[str]:
    """Bytecode keeps the keywords of each call as a constant tuple."""
    calls = (x for x in function.__code__.co_consts if isinstance(x, tuple))
    return {name for call in calls if "scaling" in call for name in call}
