"""No keyword that transformers passes to attention, or to a mask, goes unnoticed."""

import inspect
import re

import pytest
import torch
from transformers import AttentionInterface
from transformers.masking_utils import sdpa_mask

from portakern.integrations._keywords import HONOURED, IRRELEVANT, REFUSED
from portakern.integrations.transformers import register
from tests.integrations.models import assert_close, attend, batch, twins
from tests.integrations.sources import calls_of, definitions, sources

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

STATES = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))


def layers():
    return {p: x for p, x in sources().items() if "ALL_ATTENTION_FUNCTIONS" in x}


def explicit_keywords():
    for path, text in layers().items():
        fetched = re.findall(r"\n +([\w.]+)(?:: \w+)? = ALL_ATTENTION_FUNCTIONS", text)
        calls = [call for name in set(fetched) for call in calls_of(name, text)]
        assert calls or path.parts[0] != "models", f"{path} calls in a new way"
        for keyword in (keyword for call in calls for keyword in call.keywords):
            if keyword.arg:
                yield keyword.arg
            elif keyword.value.id != "kwargs":
                literal = re.search(rf"{keyword.value.id} = {{(.*?)}}", text, re.DOTALL)
                yield from re.findall(r'"(\w+)":', literal[1])
        for before in text.split("attention_interface(")[:-1]:
            method = before.rpartition("    def ")[2]
            yield from re.findall(r'kwargs\["(\w+)"\] = ', method)


def typed_keywords():
    # Continuous batching unpacks its own into the model.
    wanted = {"PagedAttentionArgs"}
    wanted |= {x for s in layers().values() for x in re.findall(r"Unpack\[(\w+)", s)}
    found = set()
    for text in (text for text in sources().values() if "TypedDict" in text):
        for kind in definitions(rf"class (?:{'|'.join(wanted)})\(TypedDict", text):
            found.add(kind.name)
            yield from (x.target.id for x in kind.body if hasattr(x, "target"))
    assert found == wanted


def keywords_that_others_read():
    for function in map(AttentionInterface().get, ("sdpa", "flash_attention_2")):
        yield from [*inspect.signature(function).parameters][4:-1]
    for text in layers().values():
        for function in definitions(r"def \w*eager_attention", text):
            yield from (argument.arg for argument in function.args.args[4:])


@pytest.mark.parametrize(
    ("scan", "example"),
    [
        (explicit_keywords, "s_aux"),
        (typed_keywords, "seq_idx"),
        (keywords_that_others_read, "softcap"),
    ],
)
def test_every_keyword_is_accounted_for(scan, example):
    found = set(scan())
    assert example in found
    assert found - HONOURED - REFUSED - IRRELEVANT == set()


def test_every_argument_of_a_mask_is_accounted_for():
    texts = (x for x in sources().values() if "ALL_MASK_ATTENTION_FUNCTIONS[" in x)
    calls = [call for text in texts for call in calls_of("mask_interface", text)]
    found = {keyword.arg for call in calls for keyword in call.keywords}
    assert "mask_function" in found
    assert found - set(inspect.signature(sdpa_mask).parameters) == {"dtype", "config"}
    skips = {name for name in found if "skip" in name}
    assert skips == {"allow_is_causal_skip", "allow_is_bidirectional_skip"}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_refusals_name_their_keyword(name):
    with pytest.raises(ValueError, match=name):
        attend(*STATES, None, **{name: torch.ones(1)})
    assert_close(attend(*STATES, None, **{name: None}), attend(*STATES, None))


def test_a_keyword_of_the_users_own_is_harmless():
    ours, eager = twins("qwen3")
    extras = {"token_type_ids": torch.zeros(3, 23), "task": "sum", "head_dim": 3}
    expected = eager(**batch("none")).logits
    assert_close(ours(**batch("none"), **extras).logits, expected)


def eager_attention_forward(module, query, key, value, mask, gate=None, **kwargs):
    return gate, kwargs.get("decay")


class LaterLayer(torch.nn.Module):
    """With the function above, this stands for a model of a later release."""

    def forward(self, interface):
        return interface(self, scaling=1.0, gate=1.0, kernel_hint=1)


@pytest.mark.parametrize("name", ["gate", "decay"])
def test_a_new_keyword_that_the_model_reads_is_refused(name):
    with pytest.raises(ValueError, match=f"does not know {name}"):
        attend(*STATES, None, layer=LaterLayer, **{name: 0.5})


def test_a_new_keyword_that_the_model_only_passes_is_reported():
    with pytest.warns(UserWarning, match="ignores kernel_hint, which LaterLayer"):
        out = attend(*STATES, None, layer=LaterLayer, kernel_hint=1)
    assert_close(out, attend(*STATES, None))


def test_unknown_keywords_in_a_compiled_graph():
    register()
    layer, function = LaterLayer(), AttentionInterface()["portakern"]
    layer.is_causal = False
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    out = compiled(layer, *STATES, None, scaling=0.3, task="sum")[0]
    assert_close(out, attend(*STATES, None))
    with pytest.raises(Exception, match="does not know gate"):
        compiled(layer, *STATES, None, gate=0.5)


def test_a_users_layer_that_does_not_say_is_causal_as_under_sdpa():
    register()
    functions, layer = AttentionInterface(), torch.nn.Module()
    ours, theirs = (functions[x](layer, *STATES, None) for x in ("portakern", "sdpa"))
    assert_close(ours[0], theirs[0])


def test_a_layer_of_transformers_that_does_not_say_sees_every_key():
    from transformers.models.mllama import modeling_mllama as mllama

    register()
    config = mllama.MllamaTextConfig(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=2
    )
    layer, results = mllama.MllamaTextCrossAttention(config, 0), []
    text, image = STATES[0].reshape(2, 5, 32), STATES[1:].reshape(2, 10, 32)
    for config._attn_implementation in ("portakern", "eager"):
        results.append(layer(text, image)[0])
    assert_close(*results)
