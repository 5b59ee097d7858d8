"""The tables that transformers' own rotary modules compute for any of its configs."""

import functools
import importlib
import re

import numpy as np
import torch

import portakern as pk

# Where a config's folder has no rotary module, or several for sequences.
MODULES = {
    "cohere_asr_v2_decoder": "cohere_asr_v2.CohereAsrV2",
    "cohere_asr_v2_encoder": "cohere_asr_v2.CohereAsrV2Encoder",
    "deepseek_ocr2_encoder": "deepseek_ocr2.DeepseekOcr2Vision",
    "dots3_note_audio_encoder": "dots3_note.Dots3NoteAudio",
    "dots3_note_text": "dots3_note.Dots3NoteText",
    "evolla": "evolla.Evolla",
    "granite4_vision_text": "granite4_vision.Granite4VisionText",
    "qwen2_5_omni_dit": "qwen2_5_omni.Qwen2_5OmniDiT",
    "qwen2_5_omni_talker": "qwen2_5_omni.Qwen2_5Omni",
    "qwen2_5_omni_text": "qwen2_5_omni.Qwen2_5Omni",
    "qwen3_omni_moe_talker_code_predictor": "qwen3_omni_moe.Qwen3OmniMoe",
    "qwen3_omni_moe_talker_text": "qwen3_omni_moe.Qwen3OmniMoeTalker",
    "qwen3_omni_moe_text": "qwen3_omni_moe.Qwen3OmniMoeThinkerText",
    "Qwen3OmniMoeCode2WavConfig": "qwen3_omni_moe.Qwen3OmniMoe",
    "SaProtConfig": "evolla.EvollaSaProt",
    # transformers has only the configs of these, so a like model's module reads them.
    "exaone": "llama.Llama",
    "internlm3": "llama.Llama",
    "iquestcoder": "llama.Llama",
    "param2moe": "phi.Phi",
    "sarvam_mla": "deepseek_v3.DeepseekV3",
    "sarvam_moe": "phi.Phi",
}


def has_rope(config):
    return any(re.search("(^|_)(rope|rotary)", key) for key in vars(config))


def text_part(config):
    for name in ("text_config", "thinker_config", "vlm_config"):
        if (part := vars(config).get(name)) is not None:
            return text_part(part)
    return config


def modeling(folder):
    return importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")


@functools.cache
def rotary_class(kind):
    if name := MODULES.get(kind.model_type or kind.__name__):
        folder, prefix = name.split(".")
        return getattr(modeling(folder), f"{prefix}RotaryEmbedding")
    module = importlib.import_module(
        kind.__module__.replace("configuration_", "modeling_")
    )
    names = [x for x in vars(module) if re.fullmatch(r"\w+Rotary\w*Embedding", x)]
    (name,) = (x for x in names if "Vision" not in x)
    return getattr(module, name)


class Reference:
    """One config's rotary module, behind one way of calling it."""

    def __init__(self, config, plain_text=False):
        self.config = config = text_part(config)
        if config.model_type == "roformer":
            head = config.hidden_size // config.num_attention_heads
            self.module = modeling("roformer").RoFormerSinusoidalPositionalEmbedding(
                64, head
            )
        else:
            self.module = rotary_class(type(config))(config)
        kinds = getattr(self.module, "rope_type", None)
        self.layer_types = sorted(kinds) if isinstance(kinds, dict) else [None]
        self.axes = 0
        if hasattr(self.module, "recomposition_frequencies") and not plain_text:
            self.axes = 2 if config.model_type == "neomme" else 3
        self.cases = list(self._compute_cases())

    def positions(self, length):
        if not hasattr(self.module, "rope_type"):
            length = min(length, 64)  # These build a table of every position.
        line = np.array([[0, 1, 2, 7, length // 5, length // 2, length - 1]])
        if not self.axes:
            return line
        return np.stack([np.roll(line, 2 * axis) for axis in range(self.axes)])

    def tables(self, positions, layer_type):
        """Return cos and sin with one column for each pair, and their frequencies."""
        kind, ids = self.config.model_type, torch.from_numpy(positions)
        if kind == "roformer":
            sin, cos = self.module.create_weight()[ids].chunk(2, dim=-1)
        elif hasattr(self.module, "cached_sequence_length"):  # the speech conformers
            cos, sin = self.module(torch.ones(1, 64, 1))[:, :, 0, 0][:, ids]
        else:
            result = self.module(torch.ones(1), ids, *filter(None, [layer_type]))
            cos, sin = (result.real, result.imag) if torch.is_tensor(result) else result
            if kind in ("gptj", "codegen"):
                cos, sin = sin, cos
        buffer = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        rates = getattr(self.module, buffer, torch.ones(cos.shape[-1])).numpy()
        both = np.stack([cos.detach().numpy(), sin.detach().numpy()])
        if both.shape[-1] != len(rates):
            halves = np.split(both, 2, axis=-1)
            both = halves[0] if np.array_equal(*halves) else both[..., ::2]
        return both, -np.sort(-rates)

    def _compute_cases(self):
        """Run the module at a short length, and past the longest."""
        longest = getattr(self.config, "max_position_embeddings", 64)
        for positions in map(self.positions, (50, 3 * longest)):
            for layer_type in self.layer_types:
                yield positions, layer_type, *self.tables(positions, layer_type)

    def check(self, *sources):
        assert self.cases
        for positions, layer_type, wanted, rates in self.cases:
            # transformers works in float32, where YaRN's ramp loses five bits.
            far = positions.max(axis=0) if self.axes else positions
            limit = 2e-6 + far[..., None] * np.minimum(1e-5 * rates, 3e-7)
            for i, source in enumerate(sources):
                tables = pk.rope_tables_from_config(
                    source, positions, layer_type=layer_type
                )
                case = f"source {i}, {layer_type}, up to {positions.max()}"
                assert np.shape(tables) == wanted.shape, case
                assert (abs(tables - wanted) <= limit).all(), case
