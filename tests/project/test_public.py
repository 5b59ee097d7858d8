"""The public names and signatures are a promise to users."""

import inspect

import pytest

import portakern as pk
from portakern.integrations import transformers

ROWS = "positions=None, offset=0, rotary_dim=None, interleaved=False"
MASKS = (
    "causal=False, window=None, q_offset=None, key_range=None, mask=None, bias=None, "
    "alibi_slopes=None, scale=None, softcap=None"
)
LISTS = (
    "block_size=(1, 1), causal=False, q_offset=None, key_range=None, bias=None, "
    "scale=None"
)
DROPOUT = "dropout=0.0, seed=None"
CACHE = "block_table=None, k_scale=None, v_scale=None"
TABLES = "dtype=None, like=None"
PLACE = "layout='bhsd', out=None, backend=None"
SIGNATURES = {
    "rope": f"(x, cos, sin, *, {ROWS}, inverse=False, {PLACE})",
    "qk_norm_rope": (
        f"(q, k, q_weight, k_weight, cos, sin, *, {ROWS}, eps=1e-06, {PLACE})"
    ),
    "rope_tables": f"(positions, dim, *, base=10000.0, {TABLES})",
    "axial_rope_tables": f"(coords, dims, *, base=10000.0, {TABLES})",
    "rope_tables_from_config": f"(config, positions, *, layer_type=None, {TABLES})",
    "attention": (
        f"(q, k, v, *, {MASKS}, sinks=None, {DROPOUT}, {CACHE}, return_lse=False, "
        f"{PLACE})"
    ),
    "attention_backward": (
        f"(dout, q, k, v, out, lse, *, dlse=None, {MASKS}, {DROPOUT}, "
        "return_dbias=False, layout='bhsd', backend=None)"
    ),
    "attention_weights": f"(q, k, *, {MASKS}, sinks=None, {DROPOUT}, layout='bhsd')",
    "merge_attention": "(outs, lses, *, sinks=None, layout='bhsd')",
    "packed_key_range": (
        "(cu_seqlens_q, cu_seqlens_k=None, *, causal=False, window=None, "
        "k_lengths=None)"
    ),
    "lightning_indexer": (
        "(q, k, weights, top_k, *, causal=False, q_offset=None, key_range=None, "
        "block_table=None, k_scale=None, return_scores=False, layout='bhsd', "
        "backend=None)"
    ),
    "sparse_attention": (
        f"(q, k, v, indices, *, {LISTS}, sinks=None, {CACHE}, return_lse=False, "
        f"{PLACE})"
    ),
    "sparse_attention_backward": (
        f"(dout, q, k, v, indices, out, lse, *, dlse=None, {LISTS}, "
        "return_dbias=False, layout='bhsd', backend=None)"
    ),
    "neighborhood_indices": (
        "(grid, kernel_size, *, dilation=1, periodic=False, like=None)"
    ),
    "quantize": "(x, dtype='int8')",
    "available_backends": "()",
    "get_num_threads": "()",
    "set_num_threads": "(n)",
}


def untyped_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert untyped_signature(getattr(pk, name)) == SIGNATURES[name]


def test_nothing_else_is_public():
    names = {*SIGNATURES, "BackendError", "FallbackWarning"}
    assert set(pk.__all__) == names | {"__version__"}
    assert {x for x in vars(pk) if not x.startswith("_")} == names | {"integrations"}
    assert transformers.__all__ == ["register"]
    assert untyped_signature(transformers.register) == "()"


def test_the_drop_ins():
    from portakern.integrations import jax, torch

    assert torch.__all__ == ["patch", "scaled_dot_product_attention"]
    assert jax.__all__ == ["dot_product_attention", "flax_attention"]
    assert untyped_signature(torch.patch) == "()"
    assert untyped_signature(torch.scaled_dot_product_attention) == (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, "
        "scale=None, enable_gqa=False)"
    )


def test_importing_loads_no_compiler_and_no_framework(python):
    loaded = python("""
        import sys, numpy as np, portakern as pk
        import portakern.integrations.transformers

        x = np.ones((2, 4))
        pk.attention(x, x, x, backend="portable")
        print(*sys.modules)
    """)
    heavy = {"numba", "llvmlite", "cupy", "nki", "torch", "jax", "dask", "transformers"}
    assert not {*heavy, *(f"portakern_{x}" for x in heavy)} & set(loaded.split())
