"""What a config leaves to its model type, and what gets a warning.

The formulas for models outside transformers are those of the code that they come with.
"""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import portakern as pk
from tests.frontend.rope_reference import Reference, modeling

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {"hidden_size": 4096, "num_attention_heads": 32}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
LONGROPE = {
    "type": "su",
    "short_factor": np.linspace(1, 2, 64).tolist(),
    "long_factor": np.linspace(1, 60, 64).tolist(),
    "original_max_position_embeddings": 4096,
    "short_mscale": 1.1,
    "long_mscale": 1.25,
}


def assert_tables(config, theta, dim, *, slowed=1, gain=1, length=100, layer_type=None):
    positions = np.array([0, 1, 17, length - 1])
    angles = positions[:, None] / theta ** (np.arange(0, dim, 2) / dim) / slowed
    tables = pk.rope_tables_from_config(
        config, positions, layer_type=layer_type, dtype=float
    )
    np.testing.assert_allclose(
        tables, [gain * np.cos(angles), gain * np.sin(angles)], 0, 1e-9
    )


def assert_matches_transformers(file):
    config = AutoConfig.for_model(**copy.deepcopy(file))
    Reference(config).check(file, config)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_gemma3_scales_only_its_full_layers(key):
    config = {"model_type": "gemma3_text", "head_dim": 128}
    config["rope_scaling"] = {key: "linear", "factor": 8}
    assert_tables(config, 1e6, 128, slowed=8, layer_type=FULL)
    assert_tables(config, 1e4, 128, layer_type=SLIDING)


def test_a_layer_type_is_needed_only_where_implied_layers_differ():
    config = {"model_type": "olmo3", "rope_theta": 1e5, "layer_types": [SLIDING, FULL]}
    assert_tables(config, 1e5, 128)
    scaled = config | {"rope_scaling": YARN | {"attention_factor": 1.2}}
    assert_tables(scaled, 1e5, 128, layer_type=SLIDING)
    assert_tables(scaled | {"layer_types": [SLIDING]}, 1e5, 128)
    with pytest.raises(ValueError, match=f"'{FULL}', '{SLIDING}'.*got None"):
        pk.rope_tables_from_config(scaled, 4)


def test_layers_without_rope_have_no_tables():
    with pytest.raises(ValueError, match=rf"one of \['{SLIDING}'\]"):
        pk.rope_tables_from_config({"model_type": "ergo"}, 4, layer_type=FULL)


TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}


@pytest.mark.parametrize(
    "file",
    [
        {
            "model_type": "deepseek_v4",
            "compress_rope_theta": 4e4,
            "rope_scaling": YARN,
            "qk_rope_head_dim": 32,
        },
        {"model_type": "llava", "text_config": {"model_type": "llama"}},
        {"model_type": "llava", "text_config": {"model_type": "gemma"}},
        {
            "model_type": "qwen2_vl",
            "rope_theta": 1e5,
            "rope_scaling": {"type": "mrope", "mrope_section": [32, 16, 16]},
        },
        {
            "model_type": "qwen2_5_omni",
            "thinker_config": {"text_config": {"rope_theta": 1e5}},
        },
        {
            "model_type": "seed_oss",
            "head_dim": None,
            "hidden_size": 640,
            "num_attention_heads": 8,
        },
        {"model_type": "gemma4_text", "global_head_dim": 256},
        {
            "model_type": "dots3_note_text",
            "swa_rope_theta": 2e4,
            "swa_qk_rope_head_dim": 32,
            "swa_qk_nope_head_dim": 224,
        },
        {
            "model_type": "gpt_neox",
            "rotary_emb_base": 500,
            "rope_theta": 500,
            "rotary_pct": 0.5,
        },
        {"model_type": "gptj", "rotary_dim": 32, "rotary": True},
        {"model_type": "minimax_m2", "rotary_dim": 64},
        {
            "model_type": "hunyuan_v1_dense",
            "head_dim": 128,
            "rope_scaling": {"type": "dynamic", "alpha": 1e3, "factor": 1.0},
        },
        {
            "model_type": "sarvam_mla",
            "rope_scaling": YARN | {"rope_type": "deepseek_yarn"},
        },
        {
            "model_type": "step3p5",
            "rope_theta": [1e4, 5e6],
            "partial_rotary_factors": [1.0, 0.5],
            "rope_scaling": LINEAR,
        }
        | TWO_LAYERS,
        {"model_type": "ultrabert", "rope_theta": [2e4, 3e5]} | TWO_LAYERS,
        {
            "model_type": "wav2vec2-bert",
            "position_embeddings_type": "rotary",
            "rotary_embedding_base": 500,
        },
    ],
    ids=lambda file: file["model_type"],
)
def test_a_model_s_own_keys_match_transformers(file):
    assert_matches_transformers(file)


def test_granite_has_a_theta_for_each_layer():
    config = {"model_type": "granite_swa", "layer_rope_theta": [2e4, 3e5]} | TWO_LAYERS
    assert_tables(config, 2e4, 128, layer_type=SLIDING)
    assert_tables(config, 3e5, 128, layer_type=FULL)
    assert_tables(config | {"layer_rope_theta": [2e4, 0]}, 2e4, 128)
    with pytest.raises(ValueError, match="same in all layers"):
        pk.rope_tables_from_config(config | {"layer_types": [FULL, FULL]}, 4)


def test_molmo2_scales_the_layers_that_it_lists():
    config = {
        "model_type": "molmo2_text",
        "rope_scaling": LINEAR,
        "num_hidden_layers": 2,
    }
    assert_tables(config | {"rope_scaling_layers": [0, 1]}, 1e4, 128, slowed=8)
    config["rope_scaling_layers"] = [1]
    assert_tables(config, 1e4, 128, slowed=8, layer_type="scaled")
    assert_tables(config, 1e4, 128, layer_type="unscaled")
    with pytest.raises(ValueError, match="'scaled', 'unscaled'"):
        pk.rope_tables_from_config(config, 4)


@pytest.mark.parametrize("length", [4096, 4097])
def test_phimoe_has_an_attention_factor_for_each_length(length):
    file = {"model_type": "phimoe", "rope_scaling": LONGROPE | {"type": "longrope"}}
    module = modeling("phimoe").PhimoeRotaryEmbedding(
        AutoConfig.for_model(**copy.deepcopy(file))
    )
    cos, _ = module(torch.ones(1), torch.tensor([[0, length - 1]]))
    # The module puts long_factor into its buffer, but then computes with short_factor.
    slowed = 1e6 ** (-np.arange(64) / 64) / module.inv_freq.numpy()
    side = "long" if length > 4096 else "short"
    factors, gain = LONGROPE[f"{side}_factor"], LONGROPE[f"{side}_mscale"]
    np.testing.assert_allclose([*slowed, cos[0, 0, 0]], [*factors, gain], 1e-6)
    assert_tables(file, 1e6, 128, slowed=factors, gain=gain, length=length)


def test_phi3_small():
    config = SIZES | {"model_type": "phi3small", "rope_position_scale": 1.0}
    assert_tables(config, 1e6, 128)
    config["rope_embedding_base"] = 5e5
    assert_tables(config | {"rope_position_scale": 0.25}, 5e5, 128, slowed=4)
    config |= {"rope_scaling": LONGROPE, "max_position_embeddings": 131072}
    short, long = LONGROPE["short_factor"], LONGROPE["long_factor"]
    assert_tables(config, 5e5, 128, slowed=short, gain=1.1, length=4096)
    assert_tables(config, 5e5, 128, slowed=long, gain=1.25, length=4097)
    config["rope_scaling"] = LONGROPE | {"short_mscale": None, "long_mscale": None}
    assert_tables(config, 5e5, 128, slowed=short)
    assert_tables(config, 5e5, 128, slowed=long, gain=(17 / 12) ** 0.5, length=4097)


def test_chatglm_turns_half_of_each_head():
    config = SIZES | {
        "model_type": "chatglm",
        "kv_channels": 128,
        "original_rope": True,
    }
    assert_tables(config, 1e4, 64)
    assert_tables(config | {"rope_ratio": 500}, 5e6, 64)
    assert_tables(config | {"kv_channels": 64}, 1e4, 32)
    for name in ("THUDM/chatglm2-6b-32k", "models/ChatGLM2-6B-32K"):
        second = {"rope_ratio": 16, "_name_or_path": name}
        assert_tables(config | second, 1e4, 64, slowed=16)


def test_mimo_has_a_theta_for_each_type_of_layer():
    config = {"model_type": "mimo_v2_flash", "rope_theta": 1e7, "swa_rope_theta": 2e4}
    assert_tables(config, 1e7, 64, layer_type=FULL)
    assert_tables(config, 2e4, 64, layer_type=SLIDING)


def test_a_rotary_dim_that_transformers_would_ignore_is_named():
    with pytest.warns(UserWarning, match="rotary_dim 64.*the tables follow it"):
        assert_tables({"model_type": "minimax", "rotary_dim": 64}, 1e6, 64)


@pytest.mark.parametrize(
    ("length", "growth"), [(2048, 1), (2049, 3), (4096, 3), (4097, 7)]
)
def test_qwen1_grows_theta_in_steps(length, growth):
    config = {"model_type": "qwen", "kv_channels": 64, "seq_length": 2048}
    config |= {"rotary_emb_base": 1e5, "rotary_pct": 1.0, "use_dynamic_ntk": True}
    assert_tables(config, 1e5 * growth ** (64 / 62), 64, length=length)
    assert_tables(config | {"use_dynamic_ntk": False}, 1e5, 64, length=length)


def test_settings_in_a_mapping_of_the_model_s_own():
    config = SIZES | {"model_type": "internlm", "max_position_embeddings": 2048}
    assert_tables(config, 1e4, 128, length=4096)
    rotary = {"base": 1e5, "type": "origin"}
    assert_tables(config | {"rotary": rotary}, 1e5, 128, length=4096)
    config["rotary"] = rotary | {"type": "dynamic"}
    assert_tables(config, 1e5 * 2 ** (128 / 126), 128, length=4096)
    dbrx = {"model_type": "dbrx", "d_model": 6144, "n_heads": 48}
    assert_tables(dbrx | {"attn_config": {"rope_theta": 5e5}}, 5e5, 128)


@pytest.mark.parametrize("place", ["text_config", "llm_config", "language_config"])
def test_a_text_model_inside_an_unknown_one(place):
    assert_tables({"model_type": "new_vl", place: {"model_type": "mixtral"}}, 1e6, 128)


def test_a_model_of_several_parts_names_them():
    with pytest.raises(ValueError, match=r"one of its parts.*'decoder'"):
        pk.rope_tables_from_config(AutoConfig.for_model("t5gemma"), 4)


def test_implied_mrope_still_takes_plain_text():
    config, plain = {"model_type": "qwen2_vl"}, pk.rope_tables(5, 128, base=1e6)
    for positions in (5, np.arange(5), np.tile(np.arange(5), (3, 1))):
        np.testing.assert_array_equal(
            pk.rope_tables_from_config(config, positions), plain
        )
    with pytest.warns(UserWarning, match=r"shape \(1, 5\) as a batch"):
        tables = pk.rope_tables_from_config(config, np.arange(5)[None])
    np.testing.assert_array_equal(np.squeeze(tables), plain)


KNOWN = SIZES | {"model_type": "llama"}
UNKNOWN = SIZES | {"model_type": "new", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SIZES | {"rope_embedding_base": 1e6}, "rope_embedding_base"),
        (
            KNOWN | {"rope_ratio": 50, "use_dynamic_ntk": True},
            "rope_ratio.*use_dynamic_ntk",
        ),
        (KNOWN | {"rope_parameters": {"base": 1e6}}, "'base'"),
        (KNOWN | {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        (UNKNOWN | {"rotary": {"base": 1e6}}, "rotary.base"),
        (UNKNOWN | {"attn_config": {"rope_theta": 1e6}}, "attn_config.rope_theta"),
        (UNKNOWN | {"use_rope": False}, "use_rope"),
        (KNOWN | {"use_mrope": True}, "use_mrope"),
        (UNKNOWN | {"kv_channels": 64}, "kv_channels"),
        (UNKNOWN | {"rope_theta": None}, "no rope_theta.*'new'"),
        (
            UNKNOWN | {"rope_scaling": {"mrope_section": [32, 16, 16]}},
            "mrope_interleaved",
        ),
        ({"model_type": "llama", "n_heads": 16}, "n_heads"),
        ({"model_type": "new", "text_config": SIZES}, "no rope_theta"),
        ({"text_config": KNOWN, "rope_scaling": YARN}, "rope_scaling.*outside"),
        (SIZES | {"model_type": "falcon", "alibi": True}, "alibi is True"),
        (
            {"model_type": "baichuan", "hidden_size": 5120, "num_attention_heads": 40},
            "hidden_size is 5120",
        ),
        (
            {"model_type": "chatglm", "kv_channels": 256, "position_encoding_2d": True},
            "position_encoding_2d",
        ),
    ],
)
def test_a_guess_is_named_in_a_warning(config, message):
    with pytest.warns(UserWarning, match=message) as caught:
        tables = pk.rope_tables_from_config(config, 4)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(tables, pk.rope_tables(4, 128))


def test_scaling_for_layers_that_nothing_names_gets_a_warning():
    config = {"model_type": "mellum", "rope_scaling": LINEAR}
    with pytest.warns(UserWarning, match=f"{FULL} alone"):
        assert_tables(config, 5e5, 128, slowed=8, layer_type=FULL)


@pytest.mark.parametrize(
    "config",
    [
        UNKNOWN | {"properties": 1, "europe": 1, "rotary_scale": None},
        KNOWN | {"rope_interleaved": False, "no_rope_layers": [1, 0]},
        KNOWN | {"use_mrope": False, "use_dynamic_ntk": False, "rotary_dim": 128},
        KNOWN | {"rope_theta": np.float32(1e4)},
        {"text_config": UNKNOWN, "rope_theta": 1e4},
        SIZES | {"model_type": "baichuan"},
    ],
)
def test_other_keys_get_no_warning(config):
    assert_tables(config, 1e4, 128)


def test_transformers_is_not_imported():
    code = (
        "import portakern as pk, sys;"
        "pk.rope_tables_from_config({'model_type': 'llama'}, 2);"
        "print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"
