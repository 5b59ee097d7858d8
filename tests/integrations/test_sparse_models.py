"""Models that choose keys or blocks run on sparse attention, and equal "eager"."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, StaticCache, masking_utils

from portakern.integrations._choice import Choice
from portakern.integrations._range_mask import build_mask
from portakern.integrations.transformers import register
from tests.integrations.models import LENGTH, assert_close, attend, batch, twins
from tests.integrations.sources import sources
from tests.integrations.test_packing import alone, packed
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

INDEXED = {"layer_types": ["indexed_attention"] * 2}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "mlp_layer_types": ["dense"] * 2,
    "index_n_heads": 16,  # With few, scores tie at zero.
    "index_head_dim": 16,
    "index_topk": 6,
}
SHARED = {"indexer_types": ["full", "shared"]}
GROUPED = INDEXED | {"num_key_value_heads": 2, "head_dim": 16}
QWEN = GROUPED | {
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 6,
    "indexer_compress_ratio": 2,
}
QWEN_MOE = QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}
DEEPSEEK, MINIMAX, KOLIBRI = "deepseek_v32", "minimax_m3_vl_text", "kolibri1_1"
SPARSE = {
    "axk2": LATENT,
    DEEPSEEK: LATENT,
    "dots3_note_text": LATENT | INDEXED | {"head_dim": 16},
    "glm5_next_text": LATENT | INDEXED | {"qk_rope_head_dim": 0, "index_kpool": 2},
    "glm_moe_dsa": LATENT | SHARED,
    "hy_v4": LATENT | SHARED,
    "hy_v4_vl_text": LATENT | {"rope_parameters": {"mrope_section": [2, 1, 1]}},
    KOLIBRI: GROUPED
    | {
        "index_topk": 4,
        "index_pool_size": 12,
        "index_compression": 2,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "mlp_only_intermediate_size": 16,
    },
    MINIMAX: GROUPED
    | {
        "dense_intermediate_size": 16,
        "mlp_layer_types": ["dense"] * 2,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "mistral_large4_text": LATENT,
    "qwen4_text": QWEN,
    "qwen4_exp_text": QWEN_MOE,
    "qwen4_moe_text": QWEN_MOE,
}
# Single keys, blocks, sinks, and groups of keys for grouped heads.
KINDS = [DEEPSEEK, MINIMAX, "hy_v4", "qwen4_text"]


@cache
def pair(name):
    return twins(name, **SPARSE[name])


@contextmanager
def only_sparse_kernels():
    """Fail if a dense mask is built, or if anything but lists reaches the back end."""
    dense = AssertionError("a mask of all pairs was built")
    with spy_on("numba") as calls, mock.patch.object(Choice, "mask", side_effect=dense):
        yield calls
    assert calls
    for call in calls:
        call = getattr(call, "forward", call)
        assert call.indices.shape[-1] * (call.k_block or 1) < call.kv.kv_len


def test_every_model_that_hands_over_a_choice_is_tested():
    marks = "build_attention_mask_from_topk(", " block_indices=", " indices=topk"
    found = {
        path.parts[1]
        for path, text in sources().items()
        if path.parts[0] == "models" and any(mark in text for mark in marks)
    }
    assert found == {name.removesuffix("_text") for name in SPARSE}


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", KINDS)
def test_forward(name, padding):
    (ours, eager), inputs = pair(name), batch(padding)
    real = inputs["attention_mask"].bool()
    with torch.no_grad(), only_sparse_kernels() as calls:
        assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real])
    in_blocks = name == MINIMAX and padding != "holes"
    assert [call.k_block for call in calls] == [4 if in_blocks else None] * 2


@pytest.mark.parametrize(
    ("name", "static", "padding"),
    [(name, True, "left") for name in SPARSE]
    + [(name, False, "right") for name in KINDS]
    + [(MINIMAX, True, "right"), (MINIMAX, False, "left")],
)
def test_cached_steps(name, static, padding):
    tokens, mask = batch(padding).values()
    mask[:, -1] = 1  # After right padding, a new token leaves a hole.

    def steps(model):
        config = model.config
        cache = StaticCache(config, 30) if static else DynamicCache(config=config)
        outs = [
            model(tokens[:, a:b], attention_mask=mask[:, :b], cache=cache)[0]
            for a, b in [(0, 14), (14, LENGTH - 1), (LENGTH - 1, LENGTH)]
        ]
        return torch.cat(outs, 1)[mask.bool()]

    with torch.no_grad(), only_sparse_kernels() as calls:
        assert_close(*map(steps, pair(name)))
    assert len(calls) == 6


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [DEEPSEEK, MINIMAX])
def test_generate(name, cache):
    inputs = batch("left") | {"max_new_tokens": 4, "cache_implementation": cache}
    options = {"output_logits": True, "return_dict_in_generate": True}
    models = twins(name, generates=True, **SPARSE[name])
    with only_sparse_kernels():
        ours, eager = (x.generate(**inputs, **options) for x in models)
    assert_close(ours.logits, eager.logits)


def gradients(model, inputs):
    out = model(**inputs, use_cache=False)[0][inputs["attention_mask"].bool()]
    weights = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(out.sin().mean(), weights, materialize_grads=True)


@pytest.mark.parametrize("name", SPARSE)
def test_gradients(name):
    with only_sparse_kernels() as calls:
        assert_close(*(gradients(x, batch("left")) for x in pair(name)))
    assert sum(hasattr(call, "dout") for call in calls) == 2


def test_training_with_checkpoints():
    ours, eager = (x.train() for x in twins(MINIMAX, **SPARSE[MINIMAX]))
    ours.activation_checkpointing_enable()
    with only_sparse_kernels():
        assert_close(gradients(ours, batch("left")), gradients(eager, batch("left")))


@pytest.mark.parametrize("name", KINDS)
def test_weights(name):
    inputs = batch("left") | {"output_attentions": True}
    real = inputs["attention_mask"].bool()
    with torch.no_grad(), spy_on("numba") as calls:
        ours, eager = (
            torch.cat(x(**inputs).attentions, 1).transpose(1, 2)[real]
            for x in pair(name)
        )
    assert_close(ours, eager)
    assert [call.indices is not None for call in calls] == [True] * 2


@pytest.mark.parametrize("name", [DEEPSEEK, MINIMAX])
def test_dropout_takes_the_dense_kernel(name):
    ours, eager = twins(name, **SPARSE[name], attention_dropout=0.5)
    inputs = batch("none") | {"output_attentions": True}
    with spy_on("numba") as calls:
        dropped = ours.train()(**inputs).attentions[0]
    whole, kept = eager(**inputs).attentions[0], dropped != 0
    assert 0.4 < kept.sum() / whole.count_nonzero() < 0.6
    assert_close(dropped, 2 * whole * kept)
    assert [call.indices for call in calls] == [None] * 2


@pytest.mark.parametrize("name", sorted(SPARSE.keys() - {MINIMAX, KOLIBRI}))
def test_packed_documents(name):
    ours, eager = pair(name)
    with torch.no_grad(), only_sparse_kernels():
        assert_close(ours(**packed(), use_cache=False)[0][0], alone(eager))


@pytest.mark.parametrize("name", [MINIMAX, KOLIBRI])
def test_a_choice_across_documents_is_refused(name):
    with pytest.raises(ValueError, match="sparse choice of keys, which crosses"):
        pair(name)[0](**packed(), use_cache=False)


def test_short_rows_take_the_dense_kernel():
    ours, eager = pair(KOLIBRI)
    with torch.no_grad(), spy_on("numba") as calls:
        assert_close(ours(**packed((3, 4)))[0][0], alone(eager, (3, 4)))
    assert [call.indices for call in calls] == [None] * 2


@pytest.mark.parametrize(
    ("kv_heads", "slots", "is_sparse"), [(4, 9, True), (4, 10, False), (1, 39, True)]
)
def test_a_prompt_gathers_only_where_that_is_faster(kv_heads, slots, is_sparse):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 4, 40, 8, generator=generator)
    states = q, k[:, :kv_heads], v[:, :kv_heads]
    indices = torch.randint(40, (1, 40, slots), generator=generator)
    expected = attend(*states, masking_utils.build_selection_mask(indices, 40)[:, None])
    with spy_on("numba") as calls:
        assert_close(attend(*states, None, indices=indices), expected)
    assert [call.indices is not None for call in calls] == [is_sparse]


@pytest.mark.parametrize("name", [DEEPSEEK, MINIMAX])
def test_compile(name):
    one = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]}
    ours, eager = twins(name, **SPARSE[name] | one, num_hidden_layers=1)
    inputs = batch("right")
    real = inputs["attention_mask"].bool()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.no_grad(), spy_on("numba") as calls:
        assert_close(compiled(**inputs)[0][real], eager(**inputs)[0][real])
    assert [call.indices is not None for call in calls] == [True]


GENERATOR = torch.Generator().manual_seed(0)
STATES = torch.randn(3, 2, 4, 9, 8, generator=GENERATOR)
# There are repeats, unused slots, future keys, keys past the end and an empty row.
INDICES = torch.randint(-2, 11, (2, 9, 7), generator=GENERATOR)
INDICES[0, 4] = -1
CHOSEN = masking_utils.build_selection_mask(INDICES, 9)[:, None]


@pytest.mark.parametrize("hidden", [None, [], [0, 1], [3, 5]])
def test_indices_count_once_and_only_where_the_mask_allows(hidden):
    mask, visible = None, CHOSEN
    if hidden is not None:
        real = torch.ones(2, 9, dtype=bool)
        real[1, hidden] = False
        mask = build_mask(2, 9, 9, attention_mask=real)
        visible = CHOSEN & mask.visible()
    expected = attend(*STATES, visible)
    with only_sparse_kernels():
        out = attend(*STATES, mask, indices=INDICES)
    assert_close(out, expected)
    assert not out[0, 4].any()
    if mask is not None:
        for dense in (mask.visible(), mask.dense()):
            assert_close(attend(*STATES, dense, indices=INDICES), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"softcap": 0.5},
        {"position_bias": STATES[0] @ STATES[1].mT},
        {"s_aux": STATES[0, 0, :, 0, 0]},
        {"sinks": STATES[0, ..., :1]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_indices_with_other_options(option):
    out = attend(*STATES, None, indices=INDICES, **option)
    assert_close(out, attend(*STATES, CHOSEN, **option))


def test_a_model_may_compute_with_its_mask_of_chosen_keys():
    ours, eager = (
        masking_utils.build_attention_mask_from_topk(x.config, INDICES, STATES[0], 9)
        for x in pair(DEEPSEEK)
    )
    assert type(eager) is torch.Tensor
    assert ours.shape == eager.shape
    assert ours.additive is None
    assert ours.equal(eager)
    ours[..., 3] = eager[..., 3] = 0
    assert_close(attend(*STATES, ours, indices=INDICES), attend(*STATES, eager))


def test_export():
    config, function = pair(DEEPSEEK)[0].config, AttentionInterface()["portakern"]

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, indices):
            mask = masking_utils.build_attention_mask_from_topk(config, indices, q, 9)
            return function(self, q, k, v, mask, scaling=0.3, indices=indices)[0]

    inputs = *(x.clone() for x in STATES), INDICES
    program = torch.export.export(Layer(), inputs).module()
    assert_close(program(*inputs), attend(*STATES, CHOSEN))


def test_registering_again_wraps_nothing_twice():
    layer = type(pair(MINIMAX)[0].layers[0].self_attn)
    before = layer.forward, masking_utils.build_attention_mask_from_topk
    register()
    assert (layer.forward, masking_utils.build_attention_mask_from_topk) == before


@pytest.mark.parametrize("indices", [INDICES.float(), INDICES[0], INDICES[:, :3], [1]])
def test_bad_indices(indices):
    with pytest.raises(ValueError, match=r"indices must be .* \(2, 9, n\)"):
        attend(*STATES, None, indices=indices)
    assert attend(*STATES, CHOSEN, indices=indices).equal(attend(*STATES, CHOSEN))


@pytest.mark.parametrize("mask", [None, build_mask(2, 9, 9)], ids=["none", "causal"])
def test_blocks_of_an_unknown_model_are_refused(mask):
    with pytest.raises(ValueError, match="this model's block_indices"):
        attend(*STATES, mask, block_indices=INDICES[:, None])
