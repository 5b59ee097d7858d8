"""Models that pick their attention class from a table, or need a mask of their own."""

import copy
import pickle
import re
from importlib import import_module

import pytest
import torch
from transformers import AutoConfig, AutoModel, BarkFineConfig, BarkFineModel

from portakern.integrations.transformers import register
from tests.integrations.models import SIZES, assert_close, batch, randomised, twins
from tests.integrations.sources import sources
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

PIXELS = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
IMAGES = {"image_size": 20, "patch_size": 4}
ENCODER = SIZES | IMAGES | {"mlp_dim": 32, "output_channels": 32, "num_pos_feats": 16}
ENCODER |= {"window_size": 2, "global_attn_indexes": [1]}


def test_every_table_of_attention_classes_has_an_entry():
    register()
    tables = {}
    for path, text in sources().items():
        if path.parts[0] != "models":
            continue
        names = re.findall(r'\n(\w+) = {\s*"(?:eager|sdpa|flash_attention_2)":', text)
        if "attn_implementation]" in text:
            names += re.findall(r"(\w+)\[[\w.]*attn_implementation\]", text)
        for name in set(names) - {"ALL_MASK_ATTENTION_FUNCTIONS"}:
            module = import_module(f"transformers.models.{path.parts[1]}.{path.stem}")
            tables[name] = getattr(module, name)
    assert "SAM_VISION_ATTENTION_CLASSES" in tables
    assert [name for name in tables if "portakern" not in tables[name]] == []


def sam(name, **changes):
    register()
    config = AutoConfig.for_model(
        name,
        vision_config=ENCODER | changes,
        prompt_encoder_config=IMAGES | {"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "vit_dim": 32},
    )
    models = [
        AutoModel.from_config(copy.deepcopy(config), attn_implementation=x).eval()
        for x in ("portakern", "eager")
    ]
    return randomised(models)


@pytest.mark.parametrize("name", ["sam", "sam_hq"])
def test_sam(name):
    ours, eager = sam(name)
    inputs = {"pixel_values": PIXELS, "input_points": torch.full((2, 1, 1, 2), 7.0)}
    with torch.no_grad(), spy_on("numba") as calls:
        out = ours(**inputs).pred_masks
    assert_close(out, eager(**inputs).pred_masks)
    assert [call.scoring.bias is not None for call in calls] == [True] * 2 + [False] * 7


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("name", ["sam", "sam_hq", "deepseek_ocr2", "unlimited_ocr"])
def test_each_copy_of_sams_image_attention_trains(name, relative):
    register()
    module = vars(import_module(f"transformers.models.{name}.modeling_{name}"))
    (table,) = (module[x] for x in module if x.endswith("ATTENTION_CLASSES"))
    config = AutoConfig.for_model("sam_vision_model", **ENCODER, use_rel_pos=relative)
    config._attn_implementation = "portakern"
    states = torch.randn(2, 3, 5, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for layer in randomised([table[x](config, 0) for x in ("portakern", "eager")]):
        with spy_on("numba") as calls:
            out, weights = layer(states, output_attentions=True)
            gradients = torch.autograd.grad(out.sin().mean(), [*layer.parameters()])
        results.append((out, weights, gradients))
        assert len(calls) == (2 if len(results) == 1 else 0)
    assert_close(*results)


def test_sams_weights_reach_its_hooks():
    inputs = {"pixel_values": PIXELS, "input_points": torch.full((2, 1, 1, 2), 7.0)}
    ours, eager = (x(**inputs, output_attentions=True) for x in sam("sam"))
    for name in ("vision_attentions", "mask_decoder_attentions"):
        assert len(ours[name]) == 2
        assert_close(ours[name], eager[name])


def test_sam_can_be_pickled_and_switched():
    ours, eager = (x.vision_encoder for x in sam("sam", attention_dropout=0.1))
    layer = pickle.loads(pickle.dumps(ours.layers[1].attn)).train()
    with spy_on("numba") as calls:
        layer(torch.zeros(1, 5, 5, 32))
    assert [call.scoring.dropout for call in calls] == [0.1]
    ours.set_attn_implementation("sdpa")
    assert_close(ours(PIXELS)[0], eager(PIXELS)[0])
    ours.set_attn_implementation("eager")
    results = (x(PIXELS, output_attentions=True).attentions for x in (ours, eager))
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "num_layers": 2}),
        ("git", {"vision_config": SIZES | IMAGES}),
    ],
)
def test_text_models_that_keep_their_own_attention(name, sizes):
    real = batch("left")["attention_mask"].bool()
    assert_close(*(x(**batch("left"))[0][real] for x in twins(name, **sizes)))


@pytest.mark.parametrize("implementation", ["portakern", "sdpa", "eager"])
def test_data2vec_vision(implementation):
    models = twins("data2vec-vision", **IMAGES, use_relative_position_bias=True)
    models[0].config._attn_implementation = implementation
    with spy_on("numba") as calls:
        assert_close(*(x(PIXELS)[0] for x in randomised(models)))
    assert len(calls) == (2 if implementation == "portakern" else 0)


def test_bark():
    register()
    sizes = {"hidden_size": 32, "num_layers": 1, "num_heads": 2}
    models = [
        BarkFineModel._from_config(BarkFineConfig(**sizes), attn_implementation=x)
        for x in ("portakern", "eager")
    ]
    tokens, mask = batch("right").values()
    codes = tokens[..., None].expand(-1, -1, 8)
    results = (x.eval()(1, codes, attention_mask=mask)[0] for x in randomised(models))
    assert_close(*results)


def test_a_model_that_negates_its_mask():
    """Its "eager" attention gives NaN, so "sdpa" is the reference."""
    model, _ = twins("nemotron_asr_streaming_encoder", num_key_value_heads=4)
    generator = torch.Generator().manual_seed(0)
    audio = torch.randn(1, 64, model.config.num_mel_bins, generator=generator)
    with torch.no_grad(), spy_on("numba") as calls:
        out = model(audio)[0]
    assert calls
    model.set_attn_implementation("sdpa")
    assert_close(out, model(audio)[0])
