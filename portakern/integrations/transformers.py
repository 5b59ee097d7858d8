"""Run the attention of Hugging Face transformers models on portakern."""

from typing import Any

from portakern._contract.dtypes import Array
from portakern._ops.attention import attention

__all__ = ["register"]

_NAME = "portakern"


def register() -> None:
    """Make ``attn_implementation="portakern"`` available to transformers models.

    It registers both the attention function and the mask that goes with it.
    Calling it again does no harm.

    Examples
    --------
    >>> from portakern.integrations.transformers import register
    >>> register()
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from portakern.integrations._range_mask import build_mask

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, build_mask)


def _attend(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Array, None]:
    """Take ``(batch, heads, seq, dim)``, and return ``(batch, seq, heads, dim)``."""
    _refuse_what_is_not_computed(module, attention_mask, dropout, options)
    if key.dtype != value.dtype:  # Under autocast, RoPE widens the queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
    if query.shape[0] == 1:  # Learnt queries may be shared by the whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    sinks = options.get("sinks")  # one for each query, where s_aux has one for a head
    results = attention(
        *(x.transpose(1, 2) for x in (query, key, value)),
        **_masking(module, query.shape[2], key.shape[2], attention_mask, options),
        scale=scaling,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        return_lse=sinks is not None,
        layout="bshd",
    )
    out = results if sinks is None else _add_sinks(*results, sinks=sinks)
    return out.contiguous(), None  # Models go on with `view`.


def _add_sinks(out: Array, lse: Array, *, sinks: Array) -> Array:
    """Give ``(batch, heads, q_len, 1)`` sinks their share of each softmax."""
    kept = (lse[..., None] - sinks).sigmoid().transpose(1, 2)
    return (out * kept).to(out.dtype)


def _refuse_what_is_not_computed(
    module: Any, mask: Array | None, dropout: float, options: dict[str, Any]
) -> None:
    from portakern.integrations._range_mask import RangeMask

    cure = 'or use attn_implementation="eager"'
    if dropout and module.training:
        raise ValueError(
            f"portakern has no attention dropout, got dropout={dropout}; set the "
            f"config's attention dropout to 0, call model.eval(), {cure}"
        )
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if options.get("output_attentions", by_default):
        raise ValueError(
            "portakern never stores attention weights; "
            f"leave out output_attentions, {cure}"
        )
    # Sparse models either put their choice of keys in a mask, or leave it to a kernel.
    for name in ("indices", "block_indices"):
        if options.get(name) is not None and isinstance(mask, RangeMask | None):
            raise ValueError(
                f"portakern does not apply this model's sparse {name}; "
                'use attn_implementation="sdpa" or "eager"'
            )


def _masking(
    module: Any, q_len: int, kv_len: int, mask: Array | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Turn transformers' mask and bias into arguments of `attention`."""
    from portakern.integrations._range_mask import RangeMask, add_bias

    masking: dict[str, Any] = {}
    if mask is None:
        # As for "sdpa", no mask means that the module says whether it is causal.
        causal = options.get("is_causal")
        if causal is None:
            causal = getattr(module, "is_causal", True)
        masking = {"causal": bool(causal) and q_len > 1, "q_offset": 0}
    elif isinstance(mask, RangeMask) and mask.has_ranges(q_len, kv_len):
        masking, mask = {"key_range": mask.key_range}, mask.holes
    else:
        mask = mask[..., :kv_len]
    bias = options.get("position_bias")
    return masking | {"mask": mask if bias is None else add_bias(mask, bias)}
