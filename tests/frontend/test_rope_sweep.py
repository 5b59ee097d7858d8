"""Every config class of transformers that has RoPE, against its own rotary module.

A class that is not in the table of model types fails here, unless it is listed below.
"""

import copy
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

import portakern as pk
from portakern._tables.model_types import MODELS
from tests.frontend.rope_reference import Reference, has_rope, text_part

# Classes whose RoPE no table for a sequence can express, beside the "axial" ones.
REFUSED = {
    "places on a grid": (
        "dinov3_vit efficientloftr eomt_dinov3 llama4_vision_model sapiens2 vjepa2"
    ),
    "no RoPE": "glm5_next_text kimi_linear",
    "among its weights": "mistral_large4_text",
    "width of its own": "clvp_encoder",
    "for each part": "blt",
}
# Classes that cannot be swept.
UNSWEPT = {
    "Gemma4AssistantConfig": "has no valid defaults; its text model is swept",
    "EsmFold2AtomEncoderConfig": "rotates by places in space; has no model_type",
}

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
# What a class needs beside its defaults, to use RoPE or for its module to run.
NEEDS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": PLAIN}},
    "esm": {"position_embedding_type": "rotary"},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm4v_moe_text": {"head_dim": 128},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "mistral4": {"partial_rotary_factor": 0.5},
    "seamless_m4t": {"position_embeddings_type": "rotary"},
    "step3p5": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "wav2vec2-bert": {"position_embeddings_type": "rotary"},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary"},
    "zamba2": {"use_mem_rope": True},
}
# Compared apart, on plain text: its axes are in an order that is refused.
TEXT_ONLY = "hunyuan_vl_text"

# transformers itself cannot run these with a rope_scaling that names no layers.
UNSCALABLE = """
    beam cohere_compass_text diffusion_gemma_text dory embedding_gemma2_text
    gemma4_text gemma4_unified_text laguna lfm3 liquid_codec_decoder
    liquid_codec_encoder mellum mimo_v2_flash neomme ultrabert zaya
"""
# And it allows these no scaling, or only LongRoPE, which test_rope_config.py covers.
UNSCALABLE += "cosmos3_edge_text ernie4_5_vl_moe_text recurrent_gemma "
UNSCALABLE += "phi3 phi4_multimodal phimoe"
# These check their sizes against others, such as their M-RoPE sections.
TIED_TO_SIZES = """
    dots3_note_audio_encoder ernie4_5_vl_moe_text glm4v_text glm_image_text glm_ocr_text
    gradium_phonon_tts pocket_tts qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text
"""
# These take a rope_scaling, and their code never looks at it.
DEAF = """
    codegen cohere2_moe esm gptj roformer seamless_m4t wav2vec2-bert wav2vec2-conformer
"""


def descendants(kind):
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


@pytest.fixture(scope="module")
def defaults():
    """Map each type with RoPE, or class without a type, to its default config."""
    CONFIG_MAPPING.values()  # This imports them all.
    found, broken = {}, set()
    for kind in descendants(PreTrainedConfig):
        if not kind.__module__.startswith("transformers."):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                config = kind()
        except Exception:
            broken.add(kind.__name__)
            continue
        if has_rope(text_part(config)) or kind.model_type == "vjepa2":
            found.setdefault(kind.model_type or kind.__name__, config)
    assert broken | found.keys() >= set(UNSWEPT) >= broken
    return found


def refusal(config):
    text = text_part(config)
    if text.default_rope_type == "axial":
        return "places on a grid"
    return next((x for x in REFUSED if text.model_type in REFUSED[x].split()), None)


@pytest.fixture(scope="module")
def swept(defaults):
    return {
        name: config
        for name, config in defaults.items()
        if config.model_type
        and not refusal(config)
        and text_part(config).model_type != TEXT_ONLY
    }


@pytest.fixture(scope="module")
def plain(swept):
    return {
        name: config for name, config in swept.items() if text_part(config) is config
    }


def sweep(configs, edit, *, reload=False, unloadable="", warned="", different=""):
    """Compare on the file that `edit` writes; with `reload`, also loaded and saved.

    The other options name exactly the types for which transformers cannot run that
    file, for which a warning is due, and for which other tables are meant.
    """
    found = {"unloadable": {}, "warned": {}, "different": {}}
    for name, default in configs.items():
        file = {"model_type": name} | NEEDS.get(name, {}) | edit(default)
        try:
            with warnings.catch_warnings(action="ignore"):
                config = type(default).from_dict(copy.deepcopy(file))
                reloaded = (
                    [config, json.loads(config.to_json_string())] if reload else []
                )
                reference = Reference(config)
        except Exception as error:
            found["unloadable"][name] = repr(error)[:200]
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                reference.check(file, *reloaded)
            except (AssertionError, ValueError) as error:
                found["different"][name] = str(error)[:200]
        if caught:
            found["warned"][name] = str(caught[0].message)
    listed = {"unloadable": unloadable, "warned": warned, "different": different}
    surprises = [
        f"{name} is {kind}: {found[kind].get(name, 'not any more')}"
        for kind in found
        for name in sorted(found[kind].keys() ^ set(listed[kind].split()))
    ]
    assert configs
    assert not surprises, "\n".join(surprises)


def test_every_folder_with_a_rotary_class_is_swept(defaults):
    root = Path(transformers.__file__).parent / "models"
    rotary = re.compile(rb"\nclass \w*(?:Rotary|Rope|RoPE)")
    folders = {
        path.parent.name
        for path in root.glob("*/modeling_*.py")
        if rotary.search(path.read_bytes())
    }
    seen = {type(config).__module__.split(".")[2] for config in defaults.values()}
    assert len(folders) > 200
    assert folders - seen == set()


def test_the_table_names_only_real_types(defaults):
    outside = {"baichuan", "chatglm", "internlm", "phi3small", "qwen"}
    assert MODELS.keys() - defaults.keys() - set(CONFIG_MAPPING.keys()) == outside


def test_what_tables_cannot_express_is_refused(defaults):
    refused = {name: config for name, config in defaults.items() if refusal(config)}
    assert refused.keys() >= set(" ".join(REFUSED.values()).split())
    for name, config in refused.items():
        for source in (config, config.to_diff_dict(), {"model_type": name}):
            with pytest.raises(ValueError, match=refusal(config)):
                pk.rope_tables_from_config(source, 4)


def text_needs(config):
    text = text_part(config)
    needs = text is not config and NEEDS.get(text.model_type)
    return {"text_config": needs} if needs else {}


def test_defaults(swept):
    sweep(swept, text_needs, reload=True)


@pytest.mark.parametrize("named", [False, True])
def test_a_text_config_that_leaves_out_its_defaults(swept, named):
    def edit(config):
        name = config.text_config.model_type
        return {
            "text_config": NEEDS.get(name, {}) | ({"model_type": name} if named else {})
        }

    wrappers = {k: v for k, v in swept.items() if vars(v).get("text_config")}
    # These have default text models that are valid only with their wrapper's values.
    sweep(wrappers, edit, unloadable="fun_asr_nano" + ("" if named else " exaone4_5"))


def test_parts_that_have_no_model_type(defaults):
    parts = [v for k, v in defaults.items() if not v.model_type and k not in UNSWEPT]
    assert len(parts) == 3
    for config in parts:
        Reference(config).check(config, config.to_diff_dict())


def test_hunyuan_vl_on_plain_text(defaults):
    scaling = {
        "type": "xdrope",
        "alpha": 1e3,
        "factor": 1.0,
        "xdrope_section": [16, 16, 16, 16],
    }
    file = {"model_type": "hunyuan_vl", "head_dim": 128, "rope_scaling": scaling}
    config = type(defaults["hunyuan_vl"]).from_dict(copy.deepcopy(file))
    wanted, _ = Reference(config, plain_text=True).tables(np.arange(9)[None], None)
    for source in (file, config):
        tables = pk.rope_tables_from_config(source, 9)
        np.testing.assert_allclose(tables, wanted[:, 0], 0, 2e-6)
        with pytest.raises(ValueError, match="its own way"):
            pk.rope_tables_from_config(source, np.zeros((4, 9)))


def own_names(config, values):
    return {config.attribute_map.get(key, key): x for key, x in values.items()}


def test_another_hidden_size(plain):
    """It changes the head size, unless the class has a default for that."""

    def edit(config):
        return own_names(config, {"hidden_size": 2 * config.hidden_size})

    sweep(plain, edit, unloadable=TIED_TO_SIZES)


def test_a_stated_head_size(plain):
    def edit(config):
        if "qk_rope_head_dim" not in vars(config):
            return own_names(config, {"head_dim": 128})
        both = {"head_dim": 128} if config.model_type == "longcat_flash" else {}
        return {"qk_rope_head_dim": 128} | both

    # Falcon has no such key, and the others' M-RoPE sections need another size.
    sweep(plain, edit, unloadable="falcon glm_ocr_text hy_v4_vl_text")


@pytest.mark.parametrize(
    ("key", "value", "unloadable", "different"),
    [
        # UltraBERT wants a list. transformers forgets OLMo 3's for its sliding layers,
        # and MiMo's for all.
        ("rope_theta", 5e4, "ultrabert", "mimo_v2_flash olmo3"),
        # These have M-RoPE sections that need another share.
        (
            "partial_rotary_factor",
            0.75,
            "glm4v_text glm4v_moe_text glm_image_text glm_ocr_text",
            "",
        ),
    ],
    ids=["theta", "share"],
)
def test_a_top_level_setting_counts_or_warns(plain, key, value, unloadable, different):
    # This one runs only with a theta for each layer, which hides any other.
    plain = {k: v for k, v in plain.items() if k != "cohere_compass_text"}
    if key == "partial_rotary_factor":  # A latent head's rotated part has its own key.
        plain = {k: v for k, v in plain.items() if "qk_rope_head_dim" not in vars(v)}

    def tables(name, edit):
        file = {"model_type": name} | NEEDS.get(name, {}) | edit
        kinds = vars(plain[name]).get("rope_parameters") or {}
        kinds = [kind for kind in kinds if isinstance(kinds[kind], dict)] or [None]
        with warnings.catch_warnings(action="ignore"):
            both = [pk.rope_tables_from_config(file, 2, layer_type=x) for x in kinds]
        return np.concatenate(both, axis=-1)

    unmoved = [
        name
        for name in plain.keys() - set(unloadable.split())
        if np.array_equal(tables(name, {}), tables(name, {key: value}))
    ]
    sweep(
        plain,
        lambda config: {key: value},
        unloadable=unloadable,
        warned=" ".join(unmoved),
        different=different,
    )


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        {"rope_type": "dynamic", "factor": 4.0},  # This one needs the default length.
    ],
    ids=["yarn", "dynamic"],
)
def test_old_files_with_scaling(plain, scaling):
    def edit(config):
        # transformers cannot scale a head_dim of None, or an odd number of channels.
        unfit = vars(config).get("head_dim", 0) is None
        unfit |= config.model_type in ("glm4_moe", "qwen3_omni_moe_text")
        more = {"head_dim": 128} if unfit else {}
        if config.model_type.startswith("wav2vec2"):
            more = {"max_position_embeddings": 1024}  # Its check of YaRN wants one.
        return {"rope_scaling": scaling} | more

    # With a scaling, transformers loses the theta of this one's sliding layers.
    sweep(
        plain,
        edit,
        reload=scaling["rope_type"] == "yarn",
        unloadable=UNSCALABLE,
        warned=DEAF,
        different="dots3_note_text",
    )


def test_new_files_with_scaling_for_each_layer(plain):
    def layers(config):
        kinds = vars(config).get("rope_parameters") or {}
        return {k: v for k, v in kinds.items() if isinstance(v, dict)}

    def edit(config):
        scaled = {
            kind: own | {"rope_type": "linear", "factor": 2.0 + i, "rope_theta": 3e4}
            for i, (kind, own) in enumerate(layers(config).items())
        }
        kept = vars(config).keys() & NEEDS.get(config.model_type, {})
        file = {key: vars(config)[key] for key in kept}
        return file | {"rope_parameters": config.rope_parameters | scaled}

    sweep({k: v for k, v in plain.items() if layers(v)}, edit, reload=True)
