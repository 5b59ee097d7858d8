"""Small random transformers models, and inputs for them."""

import copy

import torch
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM

from portakern.integrations.transformers import register

WINDOW, LENGTH = 6, 23
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # large enough for attention to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
MODELS = {
    "qwen3": DECODER | {"use_sliding_window": True},
    "gemma2": DECODER | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "modernbert": {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = ["qwen3", "gemma2", "gpt_oss"]


def twins(name, generates=False, **changes):
    """Return one random model twice: with our attention, and with the eager one."""
    register()
    kind = AutoModelForCausalLM if generates or name in DECODERS else AutoModel
    config = AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | changes)
    models = []
    for implementation in ("portakern", "eager"):
        torch.manual_seed(0)
        own = copy.deepcopy(config)
        models.append(kind.from_config(own, attn_implementation=implementation).eval())
    return models


def randomised(models):
    """Position tables start as zeros, which would hide a mistake."""
    for model in models:
        torch.manual_seed(0)
        for weights in model.parameters():
            torch.nn.init.normal_(weights, std=0.3)
    return models


def batch(padding):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 64, (3, LENGTH), generator=generator)
    mask = torch.ones_like(tokens)
    hidden = {"none": [], "left": [0, 1, 2], "right": [-2, -1], "holes": [0, 9, 15]}
    mask[1, hidden[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def attend(*arguments, function=None, layer=torch.nn.Module, **options):
    """Call an attention function as a layer does."""
    register()
    module = layer().eval()
    module.num_key_value_groups, module.is_causal = 1, False
    function = function or AttentionInterface()["portakern"]
    return function(module, *arguments, scaling=0.3, **options)[0]
