"""Each document of a packed row gets what it would get alone."""

from itertools import accumulate

import pytest
import torch
from transformers import (
    AutoConfig,
    DataCollatorWithFlattening,
    DynamicCache,
    StaticCache,
)
from transformers.models.mllama import modeling_mllama as mllama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

from portakern.integrations._range_mask import build_mask
from portakern.integrations.transformers import register
from tests.integrations.models import (
    MODELS,
    SIZES,
    assert_close,
    attend,
    batch,
    twins,
)
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

LENGTHS = 9, 1, 13  # Two are longer than the window.
TOKENS = batch("none")["input_ids"]


def offsets(q_lengths, k_lengths=None):
    q, k = ([0, *accumulate(x)] for x in (q_lengths, k_lengths or q_lengths))
    return {
        "cu_seq_lens_q": torch.tensor(q, dtype=torch.int32),
        "cu_seq_lens_k": torch.tensor(k, dtype=torch.int32),
    }


def positions(lengths):
    return torch.cat([torch.arange(n) for n in lengths])[None]


def packed(lengths=LENGTHS, rows=1):
    return offsets(lengths) | {
        "input_ids": TOKENS[:rows, : sum(lengths) // rows],
        "position_ids": positions(lengths).view(rows, -1),
    }


def collated(**options):
    documents = [{"input_ids": x} for x in TOKENS[0].split(LENGTHS)]
    return DataCollatorWithFlattening(**options)(documents)


def alone(model, lengths=LENGTHS, tokens=TOKENS):
    documents = tokens.flatten()[: sum(lengths)].split(lengths)
    return torch.cat([model(x[None])[0][0] for x in documents])


def test_two_documents_with_the_cache_left_on():
    ours, eager = twins("qwen3")
    out = ours(**packed((3, 3)), max_length_q=3, max_length_k=3)
    assert out.cache.get_seq_length() == 6
    assert_close(out.logits[:, 3:], eager(TOKENS[:1, 3:6]).logits)


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients(name):
    ours, eager = twins(name)
    with spy_on("numba") as calls:
        results = ours(**packed())[0][0], alone(eager)
    assert [call.scoring.mask for call in calls] == [None] * 2
    assert_close(*results)
    gradients = (
        torch.autograd.grad(out.sin().mean(), [*model.parameters()])
        for out, model in zip(results, (ours, eager), strict=True)
    )
    assert_close(*gradients)


@pytest.mark.parametrize("name", ["qwen3", "modernbert"])
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("hidden", [[0, 1], [21, 22], [4, 22]])
def test_several_rows_with_padding(name, hidden, counted):
    # A window would count the hole.
    wide = {"sliding_window": 64} if name == "qwen3" else {"local_attention": 64}
    ours, eager = twins(name, **wide if 4 in hidden else {})
    real = torch.ones(2, 23, dtype=torch.bool)
    real[0, hidden] = False
    slots = 9, 14, 20, 0, 3
    lengths = [int(x.sum()) for x in real.flatten().split(slots)]
    where = torch.zeros(2, 23, dtype=int).masked_scatter(real, positions(lengths))
    packing = offsets(slots if counted else lengths)
    out = ours(TOKENS[:2], attention_mask=real, position_ids=where, **packing)[0]
    assert_close(out[real], alone(eager, [*filter(None, lengths)], TOKENS[:2][real]))


def test_padding_that_no_mask_hides():
    ours, eager = twins("modernbert")
    out = ours(**packed() | offsets(LENGTHS[:2]))[0][0]
    assert_close(out, alone(eager))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_row_that_arrives_in_pieces(cache):
    ours, eager = twins("qwen3")
    cache = (
        StaticCache(ours.config, 30)
        if cache == "static"
        else DynamicCache(config=ours.config)
    )
    pieces = {
        (0, 12): offsets((9, 1, 2)),
        (12, 13): offsets((0, 0, 1), (9, 1, 3)),
        (13, 23): offsets((0, 0, 10), LENGTHS),
    }
    results = []
    for (start, stop), packing in pieces.items():
        where = positions(LENGTHS)[:, start:stop]
        inputs = {"position_ids": where, "cache": cache} | packing
        with torch.no_grad():
            results.append(ours(TOKENS[:1, start:stop], **inputs).logits[0])
    assert_close(torch.cat(results), alone(eager))


@pytest.mark.parametrize("new", [1, 6])
@pytest.mark.parametrize("kind", ["full_attention", "sliding_attention"])
def test_offsets_that_leave_out_the_cache_are_refused(kind, new):
    ours, _ = twins("qwen3", layer_types=[kind] * 2)
    cache = ours(**packed((3, 3))).cache
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k"):
        ours(TOKENS[:1, :new], cache=cache, **offsets((3, 3)))


@pytest.mark.parametrize(("rows", "beams"), [(1, 1), (2, 1), (1, 2)])
def test_generate_takes_offsets_that_pack_nothing(rows, beams):
    inputs = packed((5,) * rows, rows) | {"max_new_tokens": 2, "num_beams": beams}
    assert_close(*(x.generate(**inputs) for x in twins("qwen3")))


def test_a_last_layer_that_keeps_only_the_newest_queries():
    q, k, v = torch.randn(3, 1, 4, 7, 8, generator=torch.Generator().manual_seed(0))
    mask = build_mask(1, 7, 7)
    whole = attend(q, k, v, mask, **offsets((5, 2)))
    assert_close(
        attend(q[:, :, 4:], k, v, mask[:, :, 4:], **offsets((5, 2))), whole[:, 4:]
    )


def test_seq_idx():
    ours, eager = twins("qwen3")
    labels = torch.tensor([4, 2, 4]).repeat_interleave(torch.tensor(LENGTHS))[None]
    out = ours(TOKENS[:1], position_ids=positions(LENGTHS), seq_idx=labels).logits
    assert_close(out[0], alone(eager))
    with pytest.raises(ValueError, match=r"seq_idx must have shape \(1, 23\)"):
        ours(TOKENS[:1], seq_idx=labels[:, 1:])


def test_positions_alone_are_left_to_transformers():
    ours, eager = twins("qwen3", layer_types=["full_attention"] * 2)
    inputs = collated()
    with pytest.warns(UserWarning, match="documents there see each other") as caught:
        assert_close(ours(**inputs).logits, eager(**inputs).logits)
    assert len(caught) == 1
    assert_close(ours(**inputs, use_cache=False).logits[0], alone(eager))


@pytest.mark.parametrize("name", ["falcon", "nemotron", "stablelm"])
def test_a_model_that_drops_the_offsets_gets_a_warning(name):
    ours, eager = twins(name, num_key_value_heads=4)
    with pytest.warns(UserWarning, match="see each other; pass use_cache=False"):
        ours(**packed())
    assert_close(ours(**packed(), use_cache=False)[0][0], alone(eager))


@pytest.mark.filterwarnings("error:position_ids")
@pytest.mark.parametrize(
    ("where", "real"),
    [
        ([1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([0, 1, 2, 0, 1, 2], [1, 1, 1, 0, 0, 0]),
        ([0, 1, 2, 0, 0, 0], [1] * 6),
        ([0, 0, 0, 1, 2, 3], [1] * 6),
        ([0, 1, 2, 1, 2, 3], [1] * 6),
    ],
)
def test_positions_that_pack_nothing_get_no_warning(where, real):
    where, real = torch.tensor([where]), torch.tensor([real], dtype=torch.bool)
    inputs = {"position_ids": where, "attention_mask": real}
    assert_close(*(x(TOKENS[:1, :6], **inputs).logits[real] for x in twins("qwen3")))


def test_the_flattening_collator():
    ours, eager = twins("qwen3")
    assert_close(
        ours(**collated(return_flash_attn_kwargs=True)).logits[0], alone(eager)
    )


def test_offsets_with_a_batch_axis():
    ours, eager = twins("qwen3")
    packing = {name: x[None] for name, x in offsets(LENGTHS).items()}
    assert_close(ours(**packed() | packing).logits[0], alone(eager))


@pytest.mark.parametrize("patches", [5, 23, 40])
def test_cross_attention_does_not_cut_images_where_the_text_is_cut(patches):
    register()
    sizes = SIZES | {"num_key_value_heads": 2, "cross_attention_layers": [1]}
    model, results = mllama.MllamaTextModel(mllama.MllamaTextConfig(**sizes)), []
    model.layers[1].cross_attn_attn_gate.data.fill_(1)
    image = torch.randn(1, patches, 32, generator=torch.Generator().manual_seed(0))
    for model.config._attn_implementation in ("portakern", "eager"):
        cached = model.config._attn_implementation == "portakern"
        out = model(**packed(), cross_attention_states=image, use_cache=cached)
        results.append(out[0])
    assert_close(*results)


def test_a_ready_made_mask():
    ours, eager = twins("qwen3", layer_types=["full_attention"] * 2)
    mask = torch.ones(1, 1, 23, 23, dtype=torch.bool).tril()
    assert_close(ours(**packed(), attention_mask=mask).logits[0], alone(eager))


def test_compile_keeps_one_graph_for_all_offsets():
    ours, eager = twins("qwen3")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert_close(compiled(**packed()).logits[0], alone(eager))
        with torch.compiler.set_stance("fail_on_recompile"):
            out = compiled(**packed((2, 14, 7))).logits[0]
            with pytest.raises(RuntimeError, match="do not fit"):
                compiled(**packed() | offsets((9, 1, 14)))
        assert_close(out, alone(eager, (2, 14, 7)))


@pytest.mark.filterwarnings("ignore::portakern.FallbackWarning")
def test_vmap_over_offsets():
    ours, eager = twins("qwen3")
    packings = LENGTHS, (2, 14, 7)
    first, second = map(packed, packings)
    inputs = {name: torch.stack([first[name], second[name]]) for name in first}
    out = torch.vmap(lambda x: ours(**x).logits[0])(inputs)
    assert_close(out, torch.stack([alone(eager, x) for x in packings]))


@pytest.mark.parametrize("window", [None, 2, (1, 2)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("q_lengths", [(4, 0, 5), (2, 0, 1), (9,)])
def test_a_layer_that_passes_no_mask(q_lengths, causal, window):
    """Image encoders give their own offsets like this, as do calls made for flash."""
    k_lengths = (4, 0, 5) if len(q_lengths) > 1 else q_lengths
    q, k, v = torch.randn(3, 1, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    q = q[:, :, : sum(q_lengths)]
    behind, ahead = {None: (9, 9), 2: (1, 1), (1, 2): (1, 2)}[window]
    blocks = [
        torch.ones(m, n).tril(n - m + (0 if causal else ahead)).triu(n - m - behind)
        for m, n in zip(q_lengths, k_lengths, strict=True)
    ]
    options = {"is_causal": causal, "sliding_window": window}
    out = attend(q, k, v, None, **options, **offsets(q_lengths, k_lengths))
    assert_close(out, attend(q, k, v, torch.block_diag(*blocks).bool()))


def test_an_image_encoder_ignores_the_packing_of_the_text():
    pixels = torch.linspace(-1, 1, 3 * 16 * 16).reshape(1, 3, 16, 16).mul(99).sin()
    ours, eager = twins("vit", image_size=16, patch_size=4)
    del ours.config.vocab_size
    for packing in (offsets((3, 3)), offsets((9, 30)), {"seq_idx": TOKENS[:1, :17]}):
        assert_close(ours(pixels, **packing)[0], eager(pixels)[0])


def test_an_image_encoder_that_packs_its_images():
    register()
    sizes = {"depth": 1, "embed_dim": 32, "num_heads": 2, "patch_size": 2}
    config = AutoConfig.for_model("qwen2_vl", vision_config=sizes).vision_config
    model = qwen.Qwen2VisionTransformerPretrainedModel._from_config(config)
    patches = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))
    grids, results = torch.tensor([[1, 2, 4], [1, 4, 4]]), []
    with spy_on("numba") as calls:
        for implementation in ("portakern", "eager"):
            model.set_attn_implementation(implementation)
            results.append(model(patches, grids)[0])
    assert calls
    assert_close(*results)


def test_chunks_can_only_be_parted_by_the_mask():
    sizes = {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32}
    ours, eager = twins("llama4_text", **sizes, num_key_value_heads=2, head_dim=16)
    with pytest.raises(ValueError, match=r"cu_seq_lens_q .* chunked attention"):
        ours(**packed(), use_cache=True)
    assert_close(ours(**packed(), use_cache=False)[0][0], alone(eager))


def test_a_sparse_model_must_choose_its_keys_within_each_document():
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
    ours, eager = twins("deepseek_v32", **sizes, index_n_heads=8, index_topk=16)
    assert_close(ours(**packed())[0][0], alone(eager))
    across = {"indices": torch.zeros(1, 6, 1, dtype=int)} | offsets((3, 3))
    with pytest.raises(ValueError, match=r"cu_seq_lens_q .* sparse choice"):
        attend(*torch.zeros(3, 1, 4, 6, 8), torch.zeros(1, 1, 6, 6), **across)


def test_keys_that_a_model_appends():
    q, k, v = torch.randn(3, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    q, extra = q[:, :, :6], torch.ones(6, 2)
    parted = torch.cat([torch.block_diag(*torch.ones(2, 3, 3)), extra], 1).bool()
    assert_close(attend(q, k, v, parted, **offsets((3, 3))), attend(q, k, v, parted))
    with pytest.raises(ValueError, match="must describe every key"):
        attend(q, k, v, torch.ones_like(parted), **offsets((3, 3)))


@pytest.mark.parametrize(
    ("q", "k", "message"),
    [
        ([0.0, 6.0, 12.0], [0, 6, 12], "must be integers"),
        ([[0, 6], [0, 6]], [[0, 6], [0, 6]], "of one shape"),
        ([0, 6, 12], [0, 3, 6, 12], "of one shape"),
        ([3, 6, 12], [3, 6, 12], "start at 0"),
        ([0, 6, 3, 12], [0, 6, 3, 12], "never fall"),
        ([0, 3, 6], [0, 3, 6], "do not fit"),
        ([0, 4, 12], [0, 4, 12], "no document in two rows"),
        ([0, 7, 14], [0, 7, 14], "do not fit"),
        ([0, 6, 12], [0, 7, 14], "do not fit"),
        ([0, 6, 12], [0, 5, 10], "do not fit"),
    ],
)
def test_bad_offsets(q, k, message):
    packing = {"cu_seq_lens_q": torch.tensor(q), "cu_seq_lens_k": torch.tensor(k)}
    with pytest.raises(ValueError, match=message):
        attend(*torch.zeros(3, 2, 4, 6, 8), build_mask(2, 6, 6), **packing)
