"""Models give the same answers with our attention as with transformers' eager one."""

import os

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from portakern.integrations._range_mask import RangeMask, build_mask
from portakern.integrations.transformers import register
from tests.integrations.models import (
    DECODERS,
    LENGTH,
    MODELS,
    WINDOW,
    assert_close,
    attend,
    batch,
    twins,
)
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", MODELS)
def test_forward(name, padding):
    ours, eager = twins(name)
    inputs = batch(padding)
    with torch.no_grad(), spy_on("numba") as calls:
        out = ours(**inputs)[0]
    real = inputs["attention_mask"].bool()
    assert_close(out[real], eager(**inputs)[0][real])

    assert [call.scoring.mask is not None for call in calls] == [padding == "holes"] * 2
    ranges = [call.scoring.keys for call in calls]
    assert min((keys.stops - keys.starts).max() for keys in ranges) <= WINDOW + 1


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_cached_generation(name, cache):
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with spy_on("numba") as calls:
        ours, eager = (x.generate(**batch("left"), **options) for x in twins(name))
    assert [call.scoring.mask for call in calls] == [None] * 10
    assert_close(ours.logits, eager.logits)
    assert ours.sequences.equal(eager.sequences)


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    inputs, gradients = batch("left"), []
    for model in twins(name):
        out = model.train()(**inputs)[0][inputs["attention_mask"].bool()]
        gradients.append(torch.autograd.grad(out.sin().mean(), [*model.parameters()]))
    assert_close(*gradients)


def test_packed_sequences():
    positions = torch.cat([torch.arange(n) for n in (9, 1, 13)])[None]
    inputs = {"input_ids": batch("none")["input_ids"], "position_ids": positions}
    with spy_on("numba") as calls:
        assert_close(*(x(**inputs, use_cache=False).logits for x in twins("qwen3")))
    assert calls[1].scoring.mask is None
    assert set(calls[1].scoring.keys.starts.ravel()) == {0, 9, 10}


def test_a_ready_made_mask():
    generator = torch.Generator().manual_seed(0)
    mask = torch.randn(3, 1, LENGTH, LENGTH, generator=generator)
    inputs = batch("none") | {"attention_mask": mask}
    assert_close(*(x(**inputs).logits for x in twins("qwen3")))


def test_a_position_bias_and_cross_attention():
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 1}
    inputs = batch("right") | {"decoder_input_ids": batch("none")["input_ids"][:, :7]}
    with spy_on("numba") as calls:
        assert_close(*(x(**inputs)[0] for x in twins("t5", **sizes)))
    assert calls


def test_a_model_that_passes_no_mask():
    pixels = torch.linspace(-1, 1, 3 * 16 * 16).reshape(1, 3, 16, 16).mul(99).sin()
    assert_close(*(x(pixels)[0] for x in twins("vit", image_size=16, patch_size=4)))


def test_autocast():
    ours, eager = twins("qwen3", initializer_range=0.02)
    with torch.autocast("cpu"):
        out = ours(**batch("none")).logits
    torch.testing.assert_close(
        out.float(), eager(**batch("none"))[0], atol=0.02, rtol=0
    )


def test_compile():
    ours, eager = twins("qwen3")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert_close(compiled(**batch("right")).logits, eager(**batch("right")).logits)


@pytest.mark.filterwarnings("ignore::portakern.FallbackWarning")
@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
def test_vmap_over_padding_masks_with_gradients(name, padding):
    tokens, masks = batch(padding).values()

    ours, eager = twins(name)
    weights = dict(ours.named_parameters())

    def loss(weights, tokens, mask, model=ours):
        inputs = {"input_ids": tokens[None], "attention_mask": mask[None]}
        out = torch.func.functional_call(model, weights, (), inputs)[0][0]
        out = out * mask[:, None]
        return out.sin().mean(), out

    gradient = torch.func.grad(loss, has_aux=True)
    outs = torch.vmap(loss, (None, 0, 0))(weights, tokens, masks)[1]
    gradients, _ = torch.vmap(gradient, (None, 0, 0))(weights, tokens, masks)
    for i in (0, 1):
        actual = {name: x[i] for name, x in gradients.items()}, outs[i]
        assert_close(actual, gradient(weights, tokens[i], masks[i], eager))


def test_a_compiled_model_takes_a_mask_made_outside():
    """With a static cache, `generate` builds the masks before it calls the model."""
    ours, eager = twins("qwen3")
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    options = {"cache_implementation": "static", "return_dict_in_generate": True}
    options |= {"max_new_tokens": 1, "output_logits": True}
    with spy_on("numba") as calls:
        results = [x.generate(**batch("left"), **options).logits for x in (ours, eager)]
    assert_close(*results)
    assert [call.scoring.mask for call in calls] == [None] * 2


def assert_attends_as_eager(*arguments, **options):
    # This model's version has every option, but older releases lack it.
    from transformers.models.inkling2.modeling_inkling2 import eager_attention_forward

    out = attend(*arguments, **options)
    assert_close(out, attend(*arguments, function=eager_attention_forward, **options))
    assert out.is_contiguous()


@pytest.fixture
def states():
    return torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))


def test_a_sink_for_each_query(states):
    assert_attends_as_eager(*states, build_mask(2, 5, 5), sinks=states[0, ..., :1])


def test_weights_with_a_sink_for_each_query(states):
    register()
    q, k, v = states
    options = {"sinks": q[..., :1], "dropout": 0.5, "output_attentions": True}
    out, weights = AttentionInterface()["portakern"](
        torch.nn.Module().train(), q, k, v, None, **options, is_causal=False
    )
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(out, (weights @ v).transpose(1, 2))


def test_queries_shared_by_the_batch(states):
    q, k, v = states
    assert_attends_as_eager(q[:1], k, v, None)


def test_a_model_may_write_to_its_mask(states):
    mask = build_mask(2, 5, 5)
    mask[..., 3] = 0
    visible = torch.ones(5, 5, dtype=bool).tril() | (torch.arange(5) == 3)
    assert_close(attend(*states, mask), attend(*states, visible))


def test_results_are_contiguous_on_devices_without_kernels(states):
    mask = build_mask(2, 5, 5, device="meta")
    assert attend(*states.to("meta"), mask).is_contiguous()


def test_a_model_with_attention_code_of_its_own_still_gets_its_mask():
    real = batch("left")["attention_mask"].bool()
    assert_close(*(x(**batch("left"))[0][real] for x in twins("bloom")))


def test_the_dense_mask_is_built_only_for_whoever_computes_with_it():
    padding = torch.arange(1500) >= torch.tensor([[0], [700]])
    mask = build_mask(2, 1500, 1500, attention_mask=padding)
    visible = torch.ones(1500, 1500, dtype=torch.bool).tril() & padding[:, None, None]
    assert isinstance(mask.contiguous(), RangeMask)
    assert (mask.shape, mask.dtype) == (visible.shape, torch.float32)
    assert (mask.key_range[1] - mask.key_range[0]).equal(visible[:, 0].sum(-1))
    assert mask.additive is mask.holes is None
    assert type(mask[1:]) is torch.Tensor
    assert torch.cat([mask, mask]).eq(0).equal(torch.cat([visible, visible]))


def test_smollm2_with_its_real_weights():
    register()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
    prompts = ["The capital of France is", "One, two, three, four, five, six, seven,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"output_logits": True, "return_dict_in_generate": True}
    results = []
    with spy_on("numba") as calls:
        for implementation in ("portakern", "eager"):
            model.set_attn_implementation(implementation)
            results.append(model.generate(**inputs, max_new_tokens=4, **options))
    ours, eager = results
    assert len(calls) == 4 * model.config.num_hidden_layers
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-3, rtol=0)
    assert ours.sequences.equal(eager.sequences)
