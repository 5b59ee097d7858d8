"""Dropout, learnt biases and ``output_attentions``, against "eager"."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModel

import portakern as pk
from portakern._contract.calls import AttentionCall, BackwardCall
from portakern.integrations import _attention
from tests.integrations.models import (
    DECODERS,
    MODELS,
    SIZES,
    assert_close,
    batch,
    randomised,
    twins,
)
from tests.integrations.test_packing import LENGTHS, TOKENS, packed
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

RATE = 0.25
PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IMAGES = {"image_size": 16, "patch_size": 4}
VISION = IMAGES | {"attention_probs_dropout_prob": RATE, "drop_path_rate": 0.0}
T5 = {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 1}
CONFIGS = {name: {"attention_dropout": RATE} for name in MODELS} | {
    "bert": {"attention_probs_dropout_prob": RATE},
    "gpt2": {"attn_pdrop": RATE},  # Its layers do not hand the keyword on.
    "t5": T5 | {"dropout_rate": RATE},
    "swin": VISION
    | {"embed_dim": 8, "depths": [2], "num_attention_heads": [2], "window_size": 2},
    "data2vec-vision": VISION
    | {"use_relative_position_bias": True, "use_shared_relative_position_bias": True},
}
BIASED = "t5", "swin", "data2vec-vision"


def pair(name, **changes):
    """Return twins in which only attention draws random numbers."""
    models = twins(name, **CONFIGS[name] | changes)
    for model in models:
        for path, layer in model.named_modules():
            in_attention = path.endswith(("attn_dropout", "self.dropout"))
            in_attention |= path.endswith("attention.attention.dropout")
            if isinstance(layer, torch.nn.Dropout) and not in_attention:
                layer.p = 0
    return randomised(models) if name in BIASED else models


def inputs_of(name, padding="right"):
    if "image_size" in CONFIGS[name]:
        return {"pixel_values": PIXELS}
    more = {"decoder_input_ids": TOKENS[:, :7]} if name == "t5" else {}
    return batch(padding) | more


def weights_in(output):
    return [x for key in output if key.endswith("attentions") for x in output[key]]


def gradients(model, output, weights=()):
    loss = output[0].sin().mean() + sum(x.square().mean() for x in weights)
    model.zero_grad()
    loss.backward()
    return {n: x.grad for n, x in model.named_parameters() if x.grad is not None}


@contextmanager
def dropping_as(calls):
    """Make "eager" drop what these calls of ours did."""
    seeds = iter([x.scoring.seeds.item() for x in calls if type(x) is AttentionCall])

    def dropout(x, p=0.5, training=True, inplace=False):
        if not (p and training):
            return x
        q, k = (torch.zeros(*x.shape[:2], n, 1) for n in x.shape[2:])
        kept = pk.attention_weights(q, k, dropout=RATE, seed=next(seeds)) > 0
        return x * kept / (1 - p)

    with mock.patch("torch.nn.functional.dropout", dropout):
        yield
    assert next(seeds, None) is None


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_with_dropout_has_eagers_values_weights_and_gradients(name):
    def step(model):
        output = model.train()(**inputs_of(name), output_attentions=True)
        weights = weights_in(output)
        assert weights
        return output[0], weights, gradients(model, output, weights)

    ours, eager = pair(name)
    with spy_on("numba") as calls:
        actual = step(ours)
    with dropping_as(calls):
        assert_close(actual, step(eager))
    layers = [type(x) for x in calls].count(AttentionCall)
    assert [type(x) for x in calls].count(BackwardCall) == layers >= 2
    assert {x.scoring.dropout for x in calls} == {RATE}
    assert len({x.scoring.seeds.item() for x in calls}) == layers


@pytest.mark.parametrize("name", BIASED)
def test_a_learnt_bias_needs_no_array_code(name):
    ours, eager = pair(name)
    with spy_on("numba") as calls, spy_on("portable") as others:
        actual = gradients(ours, ours(**inputs_of(name)))
    assert_close(actual, gradients(eager, eager(**inputs_of(name))))
    assert any("relative" in x and actual[x].any() for x in actual)
    assert BackwardCall in map(type, calls)
    assert others == []


def test_a_position_bias_is_not_summed_with_the_mask():
    ours, eager = pair("t5")
    with torch.no_grad(), spy_on("numba") as calls:
        assert_close(*(x(**inputs_of("t5", "holes"))[0] for x in (ours, eager)))
    scoring = calls[0].scoring
    assert (scoring.bias.shape, scoring.mask.shape) == ((1, 4, 23, 23), (3, 1, 23, 23))
    assert scoring.mask.dtype == bool


def test_pytorchs_generator_decides_what_is_dropped():
    ours = pair("qwen3")[0].train()

    def run(seed, **options):
        torch.manual_seed(seed)
        return ours(**batch("none"), **options).logits

    assert run(1).equal(run(1, output_attentions=True))
    assert not run(1).allclose(run(2))


def test_nothing_is_dropped_in_evaluation():
    assert_close(*(x(**batch("none"))[0] for x in pair("bert")))


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "t5", "data2vec-vision"])
def test_no_weights_are_made_unless_asked_for(name, monkeypatch):
    monkeypatch.delattr(_attention, "attention_weights")
    ours, inputs = pair(name)[0].train(), inputs_of(name)
    assert weights_in(ours(**inputs, output_hidden_states=True)) == []
    ours.config.output_attentions = name != "gpt2"
    assert weights_in(ours(**inputs, output_attentions=False)) == []


@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_padding_that_sees_no_key_has_no_weights(name, padding):
    inputs = batch(padding)
    sees = inputs["attention_mask"].cumsum(1)[:, None, :, None] > 0
    real = inputs["attention_mask"][:, None, :, None]
    ours, eager = (x(**inputs, output_attentions=True).attentions for x in twins(name))
    assert_close([x * real for x in ours], [x * real for x in eager])
    assert not any((x * ~sees).any() for x in ours)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_weights_in_generation(cache):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"output_attentions": True, "return_dict_in_generate": True}
    ours, eager = (x.generate(**batch("right"), **options) for x in twins("gemma2"))
    assert [len(step) for step in ours.attentions] == [2] * 3
    assert_close(ours.attentions, eager.attentions)


@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
def test_weights_of_packed_documents(name):
    ours, eager = twins(name)
    documents = TOKENS[:1].split(LENGTHS, 1)
    alone = [eager(x, output_attentions=True).attentions for x in documents]
    for layer, weights in enumerate(
        ours(**packed(), output_attentions=True).attentions
    ):
        heads = zip(*(x[layer][0] for x in alone), strict=True)
        assert_close(weights[0], torch.stack([torch.block_diag(*x) for x in heads]))
    assert layer == 1


@pytest.mark.parametrize("name", ["bert", "gpt2", "falcon"])
def test_the_config_may_ask_for_weights(name, tmp_path):
    ours, eager = twins(name)
    expected = eager(TOKENS, output_attentions=True).attentions
    ours.save_pretrained(tmp_path)
    ours.config.output_attentions = True
    options = {"attn_implementation": "portakern", "output_attentions": True}
    loaded = AutoModel.from_pretrained(tmp_path, **options)
    ours.save_pretrained(tmp_path)
    for model in (ours, loaded):
        with spy_on("numba") as calls:
            assert_close(model(TOKENS).attentions, expected)
        assert len(calls) == 2


def test_the_config_still_refuses_weights_to_others():
    config = twins("bert")[0].config
    config._attn_implementation = "sdpa"
    with pytest.raises(ValueError, match="output_attentions"):
        config.output_attentions = True
    options = SIZES | {"output_attentions": True}
    assert AutoConfig.for_model("bert", **options, attn_implementation="portakern")
    with pytest.raises(Exception, match="output_attentions"):
        AutoConfig.for_model("bert", **options, attn_implementation="sdpa")


def seeded_step(model, name, weights_count=True, **options):
    torch.manual_seed(1)
    output = model(**inputs_of(name), use_cache=False, **options)
    weights = weights_in(output)
    return output[0], weights, gradients(model, output, weights * weights_count)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "t5"])
def test_checkpointing_replays_the_same_dropout(name, reentrant):
    ours = pair(name)[0].train()
    # Weights that hooks take from a reentrant checkpoint have no gradient.
    options = {"output_attentions": True, "weights_count": not reentrant}
    expected = seeded_step(ours, name, **options)
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(seeded_step(ours, name, **options), expected)


@pytest.mark.parametrize(("name", "asks"), [("t5", False), ("gpt2", True)])
def test_a_compiled_step(name, asks):
    ours = pair(name, num_hidden_layers=1, num_layers=1)[0].train()
    expected = seeded_step(ours, name, output_attentions=asks)
    ours.compile(fullgraph=True, backend="aot_eager")
    with spy_on("numba") as calls:
        assert_close(seeded_step(ours, name, output_attentions=asks), expected)
    assert BackwardCall in map(type, calls)
    assert len(expected[1]) == asks
