"""Serve the models that look their attention class up in a table of their own."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

# SAM's image encoder, and its copies.
_IMAGE_ENCODERS = {
    "sam.modeling_sam": "SAM_VISION",
    "sam_hq.modeling_sam_hq": "SAM_HQ_VISION",
    "deepseek_ocr2.modeling_deepseek_ocr2": "DEEPSEEK_OCR2_SAM_VISION",
    "unlimited_ocr.modeling_unlimited_ocr": "UNLIMITED_OCR_SAM_VISION",
}
# These keep the class that they have by default.
_OTHERS = {
    "bark.modeling_bark": "BARK",
    "data2vec.modeling_data2vec_vision": "DATA2VEC_VISION_SELF",
    "git.modeling_git": "GIT_SELF",
    "gpt_neo.modeling_gpt_neo": "GPT_NEO",
    "superglue.modeling_superglue": "SUPERGLUE_SELF",
}


def add_to_tables(name: str) -> None:
    for path, prefix in (_IMAGE_ENCODERS | _OTHERS).items():
        # Releases differ in their models, and in which still have a table.
        if find_spec(f"transformers.models.{path.split('.')[0]}") is None:
            continue
        module = import_module(f"transformers.models.{path}")
        table = getattr(module, f"{prefix}_ATTENTION_CLASSES", None)
        if table is None or name in table:
            continue
        if path in _IMAGE_ENCODERS:
            table[name] = _through_the_interface(table["eager"])
        else:
            table[name] = table.get("sdpa", table["eager"])


def _through_the_interface(eager: type) -> type:
    layer = type(f"Portakern{eager.__name__}", (_ImageAttention, eager), {})
    globals()[layer.__name__] = layer  # Pickle finds a class by its name.
    return layer


class _ImageAttention:
    """Send SAM's attention over a grid of patches through the attention interface."""

    def __init__(self: Any, config: Any, window_size: int) -> None:
        super().__init__(config, window_size)  # type: ignore[call-arg]
        self.config = config

    def forward(
        self: Any, hidden_states: torch.Tensor, output_attentions: bool | None = None
    ) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        implementation = self.config._attn_implementation
        if implementation == "eager":
            return super().forward(hidden_states)  # type: ignore[misc]
        attend: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS[implementation]

        grid, heads = hidden_states.shape[1:3], self.num_attention_heads
        fused = self.qkv(hidden_states.flatten(1, 2)).unflatten(-1, (3, heads, -1))
        q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
        bias = None
        if self.use_rel_pos:
            tables = self.rel_pos_h, self.rel_pos_w
            bias = self.get_decomposed_rel_pos(q.flatten(0, 1), *tables, grid, grid)
            bias = bias.reshape(*q.shape[:3], k.shape[2])
        out, weights = attend(
            *(self, q, k, v, bias),
            dropout=self.dropout if self.training else 0.0,
            scaling=self.scale,
            is_causal=False,
            output_attentions=output_attentions or self.config.output_attentions,
        )
        return self.proj(out.flatten(2).unflatten(1, grid)), weights
