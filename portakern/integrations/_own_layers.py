"""Serve the models that look their attention class up in a table of their own."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from portakern.integrations._attention import attend

# SAM's image encoder, and its copies.
_IMAGE_ENCODERS = {
    "sam.modeling_sam": "SAM_VISION",
    "sam_hq.modeling_sam_hq": "SAM_HQ_VISION",
    "deepseek_ocr2.modeling_deepseek_ocr2": "DEEPSEEK_OCR2_SAM_VISION",
    "unlimited_ocr.modeling_unlimited_ocr": "UNLIMITED_OCR_SAM_VISION",
}
_DATA2VEC = {"data2vec.modeling_data2vec_vision": "DATA2VEC_VISION_SELF"}
# These keep the class that they have by default.
_OTHERS = {
    "bark.modeling_bark": "BARK",
    "git.modeling_git": "GIT_SELF",
    "gpt_neo.modeling_gpt_neo": "GPT_NEO",
    "superglue.modeling_superglue": "SUPERGLUE_SELF",
}


def add_to_tables(name: str) -> None:
    for path, prefix in (_IMAGE_ENCODERS | _DATA2VEC | _OTHERS).items():
        # Releases differ in their models, and in which still have a table.
        if find_spec(f"transformers.models.{path.split('.')[0]}") is None:
            continue
        module = import_module(f"transformers.models.{path}")
        table = getattr(module, f"{prefix}_ATTENTION_CLASSES", None)
        if table is None or name in table:
            continue
        if path in _OTHERS:
            table[name] = table.get("sdpa", table["eager"])
        else:
            forward = _Data2VecAttention if path in _DATA2VEC else _ImageAttention
            table[name] = _through_the_interface(forward, table["eager"])


def _through_the_interface(forward: type, eager: type) -> type:
    layer = type(f"Portakern{eager.__name__}", (forward, eager), {})
    globals()[layer.__name__] = layer  # Pickle finds a class by its name.
    return layer


def _attend(layer: Any, *qkv: torch.Tensor, bias: Any, **options: Any) -> Any:
    """Follow the config, since the model may have been switched since it was built."""
    function = ALL_ATTENTION_FUNCTIONS[layer.config._attn_implementation]
    if function is attend:
        bias, options["position_bias"] = None, bias
    return function(layer, *qkv, bias, is_causal=False, **options)


class _ImageAttention:
    """Send SAM's attention over a grid of patches through the attention interface."""

    def __init__(self: Any, config: Any, window_size: int) -> None:
        super().__init__(config, window_size)  # type: ignore[call-arg]
        self.config = config

    def forward(
        self: Any, hidden_states: torch.Tensor, output_attentions: bool | None = None
    ) -> Any:
        if self.config._attn_implementation == "eager":
            return super().forward(hidden_states)  # type: ignore[misc]
        grid, heads = hidden_states.shape[1:3], self.num_attention_heads
        fused = self.qkv(hidden_states.flatten(1, 2)).unflatten(-1, (3, heads, -1))
        q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
        bias = None
        if self.use_rel_pos:
            tables = self.rel_pos_h, self.rel_pos_w
            bias = self.get_decomposed_rel_pos(q.flatten(0, 1), *tables, grid, grid)
            bias = bias.reshape(*q.shape[:3], k.shape[2])
        out, weights = _attend(
            *(self, q, k, v),
            bias=bias,
            dropout=self.dropout if self.training else 0.0,
            scaling=self.scale,
            output_attentions=output_attentions,
        )
        out = self.proj(out.flatten(2).unflatten(1, grid))
        return out, None if weights is None else weights.flatten(0, 1)


class _Data2VecAttention:
    """Data2Vec-Vision may learn a bias for each layer, and one for them all."""

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        output_attentions: bool = False,
        relative_position_bias: torch.Tensor | None = None,
        interpolate_pos_encoding: bool = False,
        resolution: Any = None,
    ) -> Any:
        bias = relative_position_bias
        if self.config._attn_implementation == "eager":
            rest = output_attentions, bias, interpolate_pos_encoding, resolution
            return super().forward(hidden_states, *rest)  # type: ignore[misc]
        if self.has_relative_position_bias:
            grid = tuple(side // self.config.patch_size for side in resolution)
            own = self.relative_position_bias(
                grid, interpolate_pos_encoding, dim_size=hidden_states.shape[1]
            )
            bias = own if bias is None else own + bias
        projected = (x(hidden_states) for x in (self.query, self.key, self.value))
        heads = self.num_attention_heads, -1
        out, weights = _attend(
            self,
            *(x.unflatten(-1, heads).transpose(1, 2) for x in projected),
            bias=bias,
            dropout=self.dropout.p if self.training else 0.0,
            output_attentions=output_attentions,
        )
        return out.flatten(2), weights
