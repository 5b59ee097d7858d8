"""Small functions that send a gradient to every float argument of every operation."""

from unittest import mock

import numpy as np
import pytest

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
    "bias",
    "merge_attention",
    "sparse_attention",
    "blocks",
    "lightning_indexer",
    "attention_weights",
]
# The calls that a backward pass makes to the kernels, where it replays nothing.
NATIVE = {
    "rope": 1,
    "qk_norm_rope": 2,
    "attention": 1,
    "sinks": 1,
    "mask": 1,
    "bias": 2,
    "merge_attention": 2,
    "sparse_attention": 1,
    "blocks": 1,
}
# What the others' warnings say.
REPLAYED = {
    "rope-tables": "of rope with respect to cos, sin[.]",
    "lightning_indexer": "of lightning_indexer with respect to .*weights",
}
may_replay = pytest.mark.filterwarnings("ignore:no kernel gives the gradient")


def nothing_reported():
    """Have each reason for a fallback be told anew."""
    return mock.patch("portakern._dispatch._reported", set())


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

    def with_bias(q, k, v, bias, mask):
        scores = {"alibi_slopes": slopes, "dropout": 0.25, "seed": 7, "q_offset": 2}
        return pk.attention(q, k, v, bias=bias, mask=mask, **scores, **ranges)

    def merge_attention(q, k, v, sinks):
        options = {"causal": True, "q_offset": 1, "return_lse": True, **layout}
        head = pk.attention(q, k, v, key_range=(0, 3), **options)
        tail = pk.attention(q, k, v, key_range=(3, 7), **options)
        outs, lses = zip(head, tail, strict=True)
        return pk.merge_attention(outs, lses, sinks=sinks, **layout)

    def sparse_attention(q, k, v, bias, sinks):
        return pk.sparse_attention(q, k, v, indices, bias=bias, sinks=sinks, **ranges)

    def blocks(q, k, v):
        return pk.sparse_attention(q, k, v, lists, block_size=(2, 3), **ranges)

    def lightning_indexer(q, k, weights):
        return pk.lightning_indexer(q, k, weights, 3, return_scores=True, **layout)[1:]

    def attention_weights(q, k, bias, sinks):
        options = {"dropout": 0.25, "seed": 7, "causal": True, **layout}
        return (pk.attention_weights(q, k, bias=bias, sinks=sinks, **options),)

    norm_weights = normal(rng, 8, dtype), normal(rng, 16, dtype)
    slopes, pair_bias = put(normal(rng, 4, dtype)), normal(rng, (1, 4, 5, 7), dtype)
    lists = put(np.array([[0, 2], [1, -1], [2, 2]]))
    slot_bias = normal(rng, (4, 1, 6), dtype)
    return {
        "rope": (rope, [q]),
        "rope-tables": (rope, [q, *rows]),
        "qk_norm_rope": (qk_norm_rope, [q, k[:, :5].copy(), *norm_weights]),
        "attention": (attention, [q, k, v]),
        "sinks": (attention, [q, k, v, sinks]),
        "mask": (with_mask, [q, k, v, bias, sinks]),
        "bias": (with_bias, [q, k, v, pair_bias, bias]),
        "merge_attention": (merge_attention, [q, k, v, sinks]),
        "sparse_attention": (sparse_attention, [q, k, v, slot_bias, sinks]),
        "blocks": (blocks, [q, k, v]),
        "lightning_indexer": (lightning_indexer, [q, k, weights]),
        "attention_weights": (attention_weights, [q, k, bias, sinks]),
    }[name]
