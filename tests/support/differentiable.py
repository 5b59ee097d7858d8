"""Small functions that send a gradient to every float argument of every operation."""

import numpy as np

import portakern as pk
from tests.support import cases
from tests.support.cases import Shape, normal

NAMES = [
    "rope",
    "rope-tables",
    "qk_norm_rope",
    "attention",
    "sinks",
    "mask",
    "merge_attention",
    "sparse_attention",
    "lightning_indexer",
]


def example(name, rng, put, dtype="float64"):
    """Return a function that gives a tuple of arrays, and NumPy inputs for it."""
    shape = Shape((2,), 4, 2, 5, 7, 8)
    q, k, v = cases.qkv(rng, shape, dtype, layout="bshd")
    sinks, bias, weights = (normal(rng, x, dtype) for x in (4, (5, 7), q.shape[:-1]))
    rows = cases.tables(rng, (9, 3), dtype)
    cos, sin, positions = map(put, (*rows, rng.integers(0, 9, (2, 5))))
    padding, indices = put(np.array([[0], [2]])), put(cases.key_lists(rng, shape, 6))
    layout = {"layout": "bshd"}
    turns = {"positions": positions, "rotary_dim": 6, **layout}
    ranges = {
        "causal": True,
        "key_range": (padding, None),
        "return_lse": True,
        **layout,
    }

    def rope(x, cos=cos, sin=sin):
        return (pk.rope(x, cos, sin, interleaved=True, **turns),)

    def qk_norm_rope(q, k, q_weight, k_weight):
        return pk.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, **turns)

    def attention(q, k, v, sinks=None):
        return pk.attention(q, k, v, window=(3, 0), softcap=2, sinks=sinks, **ranges)

    def with_mask(q, k, v, bias, sinks):
        return pk.attention(q, k, v, mask=bias, sinks=sinks, **ranges)

    def merge_attention(q, k, v, sinks):
        options = {"causal": True, "q_offset": 1, "return_lse": True, **layout}
        head = pk.attention(q, k, v, key_range=(0, 3), **options)
        tail = pk.attention(q, k, v, key_range=(3, 7), **options)
        outs, lses = zip(head, tail, strict=True)
        return pk.merge_attention(outs, lses, sinks=sinks, **layout)

    def sparse_attention(q, k, v, sinks):
        inputs = q, k, v, indices
        return pk.sparse_attention(*inputs, sinks=sinks, return_lse=True, **layout)

    def lightning_indexer(q, k, weights):
        return pk.lightning_indexer(q, k, weights, 3, return_scores=True, **layout)[1:]

    norm_weights = normal(rng, 8, dtype), normal(rng, 16, dtype)
    return {
        "rope": (rope, [q]),
        "rope-tables": (rope, [q, *rows]),
        "qk_norm_rope": (qk_norm_rope, [q, k[:, :5].copy(), *norm_weights]),
        "attention": (attention, [q, k, v]),
        "sinks": (attention, [q, k, v, sinks]),
        "mask": (with_mask, [q, k, v, bias, sinks]),
        "merge_attention": (merge_attention, [q, k, v, sinks]),
        "sparse_attention": (sparse_attention, [q, k, v, sinks]),
        "lightning_indexer": (lightning_indexer, [q, k, weights]),
    }[name]
