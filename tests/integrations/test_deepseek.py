"""The indexer and sparse attention against transformers' DeepSeek-V3.2."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

import portakern as pk
from portakern.integrations.transformers import register
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

TOP_K, LENGTH, ROTARY_DIM = 12, 60, 8


def small_model(implementation):
    config = AutoConfig.for_model(
        "deepseek_v32",
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_rope_head_dim=ROTARY_DIM,
        qk_nope_head_dim=8,
        v_head_dim=8,
        index_n_heads=8,
        index_head_dim=32,
        index_topk=TOP_K,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation=implementation)
    return model.eval().requires_grad_(False), torch.randint(0, 64, (2, LENGTH))


@pytest.fixture(scope="module")
def recorded():
    """Run the model. Return its indexer's q, k and weights before RoPE, and picks."""
    model, tokens = small_model("eager")
    indexer, seen = model.layers[0].self_attn.indexer, {}
    for name in ("wq_b", "k_norm", "weights_proj", ""):
        indexer.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen.update({name: out.numpy()})
        )
    model(tokens)
    q, k = (seen[name].reshape(2, LENGTH, -1, 32) for name in ("wq_b", "k_norm"))
    tables = model.rotary_emb(torch.zeros(1), torch.arange(LENGTH)[None])
    cos, sin = (table[0, :, : ROTARY_DIM // 2].numpy() for table in tables)
    return q, k, cos, sin, seen["weights_proj"], seen[""]


def test_the_indexer_selects_the_same_keys(target, recorded):
    q, k, cos, sin, weights, theirs = recorded
    turns = {"rotary_dim": ROTARY_DIM, "layout": "bshd"}
    q, k = (target.run(pk.rope, x, cos, sin, **turns) for x in (q, k))
    options = {"causal": True, "layout": "bshd"}
    ours = target.run(pk.lightning_indexer, q, k, weights, TOP_K, **options)[:, 0]
    scores = oracle.indexer_scores(q, k, weights, **options)[0][:, 0]

    same = (np.sort(ours) == np.sort(theirs)).all(-1)
    assert same.mean() > 0.95
    for row in map(tuple, np.argwhere(~same)):
        disputed = scores[row][np.setxor1d(ours[row], theirs[row])]
        assert np.ptp(disputed) <= target.float32_tolerance * scores.std()


def test_the_model_runs_on_our_attention():
    register()
    ours, eager = (
        model(tokens)[0] for model, tokens in map(small_model, ("portakern", "eager"))
    )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
