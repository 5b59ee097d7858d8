"""The function that a transformers layer calls for its attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from portakern._contract.dtypes import Array
from portakern._libraries.torch.adapter import LIBRARY as TORCH
from portakern._ops.attention import attention
from portakern._ops.sparse import sparse_attention
from portakern._ops.weights import attention_weights
from portakern.integrations import _weights
from portakern.integrations._choice import Choice
from portakern.integrations._keywords import refuse_what_is_not_computed
from portakern.integrations._packing import Documents, find_documents
from portakern.integrations._range_mask import RangeMask
from portakern.integrations._sparse_models import with_choice

# What `sparse_attention` lacks. Its bias is for slots, not for keys.
_DENSE_ONLY = "bias", "softcap", "dropout"


def attend(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Array, Array | None]:
    """Take ``(batch, heads, seq, dim)``, and return ``(batch, seq, heads, dim)``."""
    refuse_what_is_not_computed(module, options)
    if key.dtype != value.dtype:  # Under autocast, RoPE widens the queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
    if query.shape[0] == 1:  # Learnt queries may be shared by the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    scoring: dict[str, Any] = {
        "bias": options.get("position_bias"),
        "scale": scaling,
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
        "layout": "bshd",
    }
    if dropout and module.training:  # The weights need the same seed as the result.
        scoring |= {"dropout": dropout, "seed": TORCH.draw_seed(query)}
    mask = with_choice(module, query, key, attention_mask, options)
    documents = find_documents(module, query, key, mask, options)
    masking = partial(_masking, module, query, key, mask, documents, options)
    run: Callable[..., Any]
    if isinstance(mask, Choice) and all(scoring.get(x) is None for x in _DENSE_ONLY):
        shared = {x: scoring[x] for x in scoring if x not in _DENSE_ONLY}
        run = partial(sparse_attention, **mask.arguments(), **shared)
    else:
        run = partial(attention, **masking(), **scoring)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    sinks = options.get("sinks")  # one for each query, where s_aux has one for a head
    if sinks is None:
        out, share = run(q, k, v), None
    else:
        out, lse = run(q, k, v, return_lse=True)
        share = (lse[..., None] - sinks).sigmoid()  # what is left for the keys
        out = (out * share.transpose(1, 2)).to(out.dtype)
    weights = None
    if _weights.are_wanted(module, options):
        with _weights.outside_checkpoints():
            weights = attention_weights(q, k, **masking(), **scoring)
            if share is not None:
                weights = (weights * share).to(weights.dtype)
    return out.contiguous(), weights  # Models go on with `view`.


def _masking(
    module: Any,
    query: Array,
    key: Array,
    mask: Choice | Array | None,
    documents: Documents | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Turn transformers' mask and packing into arguments of `attention`."""
    if isinstance(mask, Choice):  # It keeps within documents, or has been refused.
        return {"mask": mask.mask(query.shape[1])}
    q_len, kv_len = query.shape[2], key.shape[2]
    masking: dict[str, Any] = {}
    if mask is None:
        causal, behind, ahead = _reach(module, options)
        if documents is not None:
            start, stop = documents.key_range()
            own = documents.positions(stop)
            start = start if behind is None else start.maximum(own - behind)
            stop = stop if ahead is None else stop.minimum(own + ahead + 1)
            masking = {"key_range": (start, stop)}
        elif (behind, ahead) != (None, None):
            # As for "sdpa", several causal queries are the first of a static cache.
            q_offset = 0 if causal and q_len > 1 else None
            masking = {"window": (behind, ahead), "q_offset": q_offset}
    else:
        ranges = None if documents is None else documents.key_range()
        if isinstance(mask, RangeMask) and mask.is_intact(q_len, kv_len):
            (start, stop), mask = mask.key_range, mask.holes
            if ranges is not None:
                start, stop = start.maximum(ranges[0]), stop.minimum(ranges[1])
            ranges = start, stop
        else:
            mask = mask[..., :kv_len]
        masking = {"key_range": ranges}
    return masking | {"mask": mask}


def _reach(module: Any, options: dict[str, Any]) -> tuple[bool, int | None, int | None]:
    """Say whether a layer with no mask is causal, and how far it sees each way."""
    causal = options.get("is_causal")
    if causal is None:
        # Of transformers' own layers, those that do not say see every key, as Mllama's
        # cross-attention does. Others may count on the default of "sdpa".
        is_own = type(module).__module__.startswith("transformers.models.")
        causal = getattr(module, "is_causal", not is_own)
    window = options.get("sliding_window")
    behind = ahead = None
    if isinstance(window, tuple | list):  # FlashAttention's, where -1 is no bound
        behind, ahead = (None if side < 0 else side for side in window)
    elif window:
        behind = ahead = window - 1
    return bool(causal), behind, 0 if causal else ahead
