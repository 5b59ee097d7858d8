"""`rope_tables_from_config` against transformers, and on files as people save them."""

import copy
import importlib
import json

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

import portakern as pk

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 512}
SHORTER = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0} | SHORTER
LLAMA3 = {"rope_type": "llama3", "factor": 8.0} | SHORTER
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"type": "linear", "factor": 2.5}
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 24).tolist(),
    "long_factor": np.linspace(1, 30, 24).tolist(),
}
PHI3 = {"partial_rotary_factor": 0.75} | SHORTER
ROTARY_CLASSES = {
    "llama": "llama.LlamaRotaryEmbedding",
    "phi3": "phi3.Phi3RotaryEmbedding",
    "gpt_neox": "gpt_neox.GPTNeoXRotaryEmbedding",
    "deepseek_v3": "deepseek_v3.DeepseekV3RotaryEmbedding",
    "mistral4": "mistral4.Mistral4RotaryEmbedding",
    "minimax_m2": "minimax_m2.MiniMaxM2RotaryEmbedding",
    "gemma3_text": "gemma3.Gemma3RotaryEmbedding",
    "gemma4_text": "gemma4.Gemma4TextRotaryEmbedding",
    "modernbert": "modernbert.ModernBertRotaryEmbedding",
    "qwen2_vl_text": "qwen2_vl.Qwen2VLRotaryEmbedding",
    "qwen3_vl_text": "qwen3_vl.Qwen3VLTextRotaryEmbedding",
}


def assert_matches_transformers(model_type, values, positions, layer_type=None):
    """Compare on the values as written, and on the config that they load into."""
    values = SIZES | values
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(values))
    family, name = ROTARY_CLASSES[model_type].split(".")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    extra = [layer_type] if layer_type else []
    rotary = getattr(module, name)(config)
    doubled = rotary(torch.ones(1), torch.from_numpy(positions), *extra)
    for source in (
        values,
        config,
        {"text_config": json.loads(config.to_json_string())},
    ):
        tables = pk.rope_tables_from_config(source, positions, layer_type=layer_type)
        for table, wanted in zip(tables, doubled, strict=True):
            # transformers computes angles in float32, so its error grows with them.
            limit = 1e-6 + 3e-7 * positions.max()
            np.testing.assert_allclose(np.tile(table, 2), wanted.numpy(), 0, limit)


@pytest.mark.parametrize("length", [16, 128, 129, 513, 5000])
@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("llama", {}),
        ("llama", {"rope_theta": 5e5, "head_dim": 96, "rope_scaling": None}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("llama", {"rope_scaling": LINEAR}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5}),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN | {"factor": None}}),
        ("llama", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0}}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 256}),
        ("llama", {"rope_scaling": YARN, "rope_theta": 2.0}),
        ("phi3", PHI3 | {"rope_scaling": LONGROPE}),
        ("phi3", PHI3 | {"rope_scaling": LONGROPE | {"factor": 16.0}}),
        ("phi3", PHI3 | {"rope_scaling": LONGROPE | {"type": "yarn"}}),
        (
            "mistral4",
            {
                "qk_rope_head_dim": 32,
                "qk_nope_head_dim": 32,
                "rope_parameters": YARN | {"rope_theta": 1e4},
            },
        ),
        ("minimax_m2", {"head_dim": 64, "rotary_dim": 32, "rope_theta": 1e4}),
        ("gpt_neox", {"rotary_emb_base": 2000, "rotary_pct": 0.25}),
        (
            "deepseek_v3",
            {
                "qk_rope_head_dim": 32,
                "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
            },
        ),
    ],
)
def test_every_type_matches_transformers(model_type, values, length):
    positions = np.linspace(0, length - 1, 16).astype(int)[None]
    assert_matches_transformers(model_type, values, positions)


def test_a_config_object_may_have_its_own_name_for_the_head_size():
    config = AutoConfig.for_model("jetmoe", kv_channels=48)
    assert pk.rope_tables_from_config(config, 1)[0].shape == (1, config.head_dim // 2)


PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
LAYERED = {
    "gemma3_text": {"head_dim": 32, "rope_theta": 1e6, "rope_local_base_freq": 1e3}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "modernbert": {"global_rope_theta": 16e4, "local_rope_theta": 1e3}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": {
        "head_dim": 32,
        "global_head_dim": 64,
        "rope_parameters": {
            "full_attention": PROPORTIONAL | {"rope_theta": 1e6, "factor": 2.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    },
}


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
@pytest.mark.parametrize("model_type", LAYERED)
def test_layer_types_match_transformers(model_type, layer_type):
    positions = np.arange(0, 900, 50)[None]
    assert_matches_transformers(model_type, LAYERED[model_type], positions, layer_type)


@pytest.mark.parametrize("layer_type", [None, "global"])
@pytest.mark.parametrize("model_type", LAYERED)
def test_layer_types_are_never_guessed(model_type, layer_type):
    with pytest.raises(ValueError, match="'full_attention', 'sliding_attention'"):
        pk.rope_tables_from_config(LAYERED[model_type], 4, layer_type=layer_type)


BLOCKS = {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}}
TURNS = {
    "rope_type": "default",
    "mrope_section": [14, 10, 8],
    "mrope_interleaved": True,
}


@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("qwen2_vl_text", BLOCKS),
        ("qwen3_vl_text", {"rope_scaling": TURNS, "model_type": "unknown"}),
        ("qwen3_vl_text", {"rope_scaling": TURNS | {"mrope_interleaved": None}}),
    ],
)
def test_mrope_matches_transformers(model_type, values):
    positions = np.random.default_rng(0).integers(400, size=(3, 2, 7))
    values = {"rope_theta": 1e4, "head_dim": 64, "model_type": model_type} | values
    assert_matches_transformers(model_type, values, positions)


def test_mrope_takes_an_int_but_no_other_shape():
    np.testing.assert_array_equal(
        pk.rope_tables_from_config(SIZES | BLOCKS, 5), pk.rope_tables(5, 64)
    )
    for shape in [(3,), (5,), (2, 5)]:
        with pytest.raises(ValueError, match="time, height and width"):
            pk.rope_tables_from_config(SIZES | BLOCKS, np.zeros(shape))


SAVED = SIZES | {"rope_theta": 1000000, "rope_scaling": YARN, "name": "modèle"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]
)
def test_files_in_any_unicode_encoding(tmp_path, encoding, newline):
    path = tmp_path / "config.json"
    text = json.dumps(SAVED, indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline=newline)
    for source in (path, str(path), tmp_path):
        np.testing.assert_array_equal(
            pk.rope_tables_from_config(source, 9), pk.rope_tables_from_config(SAVED, 9)
        )


def test_nulls_and_whole_floats_change_nothing():
    loose = json.loads(json.dumps(SAVED), parse_int=float)
    loose |= dict.fromkeys(["head_dim", "text_config", "rope_parameters", "rotary_pct"])
    loose["rope_scaling"] |= dict.fromkeys(["beta_fast", "attention_factor", "type"])
    before = copy.deepcopy(loose)
    np.testing.assert_array_equal(
        pk.rope_tables_from_config(loose, 9), pk.rope_tables_from_config(SAVED, 9)
    )
    assert loose == before


def test_scaling_added_to_a_new_config_keeps_its_theta():
    new = SIZES | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    np.testing.assert_allclose(
        pk.rope_tables_from_config(new | {"rope_scaling": LINEAR}, 9),
        pk.rope_tables(np.arange(9) / 2.5, 64, base=1e6),
        atol=1e-7,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"head_dim": 64,}', "not valid JSON.*line 1"),
        (b"[64]", "JSON object"),
        ('{"name": "modèle"}'.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        pk.rope_tables_from_config(tmp_path / "config.json", 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rope_scaling": {"type": "ntk"}}, "'yarn', 'longrope'.*got 'ntk'"),
        ({"rope_scaling": {"type": "ntk_alpha"}}, "got 'ntk_alpha'"),
        ({"rope_scaling": {"type": "linear"}}, "must give factor"),
        ({"rope_scaling": {"factor": 2.0}}, "must give rope_type"),
        ({"rope_scaling": {"type": "mrope"}}, "must give mrope_section"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be a mapping"),
        ({"rope_scaling": LINEAR | {"factor": 0}}, "factor must be positive"),
        ({"rope_scaling": LONGROPE}, "short_factor must be a list of 32"),
        ({"rope_scaling": YARN | {"truncate": "false"}}, "true or false"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "at least low_freq"),
        ({"rope_scaling": {"type": "dynamic", "alpha": 1e3}}, "alpha.*not supported"),
        ({"rope_scaling": {"mrope_section": [8, 8, 8]}}, "add up to"),
        (BLOCKS | {"model_type": "ernie4_5_vl_moe_text"}, "equal sizes"),
        ({"rope_theta": "1e6"}, "rope_theta must be a number"),
        ({"rope_theta": float("nan")}, "rope_theta must be finite"),
        ({"head_dim": 64.5}, "whole number"),
        ({"hidden_size": None}, "head size"),
        ({"hidden_size": None, "model_type": "Llama"}, "no default.*'Llama'"),
        ({"partial_rotary_factor": 25}, "at most 1"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        pk.rope_tables_from_config(SIZES | values, 4)


def test_a_config_of_another_kind_is_refused():
    with pytest.raises(TypeError, match="config must be a mapping"):
        pk.rope_tables_from_config(64, 4)
