"""Each case as plain array code, which shares none with any back end.

In float64 these are the reference.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._selfcheck.inputs import (
    BLOCK_SIZE,
    DIM,
    DROPOUT,
    EPS,
    GROUP,
    KV_HEADS,
    TOP_K,
    Inputs,
    newest_keys,
)


def _rotated(xp: Any, x: Inputs, heads: Array) -> Array:
    a, b = xp.split(heads, 2, axis=-1)
    return xp.concatenate([a * x.cos - b * x.sin, a * x.sin + b * x.cos], axis=-1)


def rope(xp: Any, x: Inputs) -> Results:
    return (_rotated(xp, x, x.q),)


def qk_norm_rope(xp: Any, x: Inputs) -> Results:
    normalised = (
        h / xp.sqrt((h * h).mean(-1, keepdims=True) + EPS) * x.norm_weight
        for h in (x.q, newest_keys(x))
    )
    return tuple(_rotated(xp, x, heads) for heads in normalised)


def _spread(heads: Array) -> Array:
    """Give every query head its key head."""
    return heads.repeat(GROUP, axis=0)


def _sum_groups(heads: Array) -> Array:
    return heads.reshape(KV_HEADS, GROUP, *heads.shape[1:]).sum(1)


def _softmax(xp: Any, scores: Array) -> Array:
    odds = xp.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _products(x: Inputs) -> Array:
    return x.q @ _spread(x.k).swapaxes(1, 2)


def _causal_weights(xp: Any, x: Inputs, bias: Any = 0) -> Array:
    q_len, kv_len = x.q.shape[1], x.k.shape[1]
    visible = xp.tri(q_len, kv_len, kv_len - q_len, dtype=bool)
    return _softmax(xp, xp.where(visible, _products(x) * DIM**-0.5 + bias, -np.inf))


def attention(xp: Any, x: Inputs) -> Results:
    return (_causal_weights(xp, x) @ _spread(x.v),)


def _gradients(x: Inputs, p: Array, factors: Any = 1) -> Results:
    """Give those of q, k, v and the logits. Dropout multiplies `p` by `factors`."""
    dp = x.dout @ _spread(x.v).swapaxes(1, 2) * factors
    dlogits = p * (dp - (p * dp).sum(-1, keepdims=True))
    ds = dlogits * DIM**-0.5
    dk, dv = ds.swapaxes(1, 2) @ x.q, (p * factors).swapaxes(1, 2) @ x.dout
    return ds @ _spread(x.k), _sum_groups(dk), _sum_groups(dv), dlogits


def backward(xp: Any, x: Inputs) -> Results:
    return _gradients(x, _causal_weights(xp, x))[:3]


def _biased_weights(xp: Any, x: Inputs) -> Array:
    places = x.offsets + xp.arange(x.q.shape[1])
    behind = (places[:, None] - xp.arange(x.k.shape[1])).astype(x.q.dtype)
    scores = _products(x) * DIM**-0.5 + x.bias - x.slopes[:, None, None] * behind
    # Beside the fill, every score is lost to rounding, and so they are equal.
    scores = xp.where(x.fill < 0, 0, scores)
    return _softmax(xp, xp.where(behind >= 0, scores, -np.inf))


def _dropout_factors(x: Inputs) -> Array:
    return x.kept.astype(x.q.dtype) / (1 - DROPOUT)


def biases(xp: Any, x: Inputs) -> Results:
    p = _biased_weights(xp, x)
    *gradients, dlogits = _gradients(x, p)
    return p @ _spread(x.v), *gradients, dlogits.sum(0)


def dropout(xp: Any, x: Inputs) -> Results:
    p, factors = _causal_weights(xp, x), _dropout_factors(x)
    return (p * factors) @ _spread(x.v), *_gradients(x, p, factors)[:3]


def weights(xp: Any, x: Inputs) -> Results:
    return (_biased_weights(xp, x) * _dropout_factors(x),)


def _index_scores(xp: Any, x: Inputs) -> Array:
    return _sum_groups(x.head_weights[..., None] * xp.maximum(_products(x), 0))


def indexer(xp: Any, x: Inputs) -> Results:
    best = -xp.sort(-_index_scores(xp, x))[..., :TOP_K]
    return best, best


def scores_of_winners(x: Inputs, results: Sequence[Array]) -> Sequence[Array]:
    """Judge indices by their keys' true scores, so that near-ties may swap."""
    indices, scores = results
    exact = _index_scores(np, x)
    known = (indices >= 0) & (indices < exact.shape[-1])
    chosen = np.take_along_axis(exact, np.where(known, indices, 0), axis=-1)
    return np.where(known, chosen, np.nan), scores


def sparse(xp: Any, x: Inputs) -> Results:
    heads = xp.arange(KV_HEADS)[:, None, None]
    k, v = _spread(x.k[heads, x.indices]), _spread(x.v[heads, x.indices])
    p = _softmax(xp, x.q[:, :, None] @ k.swapaxes(2, 3) * DIM**-0.5)
    return ((p @ v)[:, :, 0],)


def grid(xp: Any, x: Inputs) -> Results:
    """No list repeats a key, so a bias for each slot is one for some of the keys."""
    queries = xp.arange(x.q.shape[1])[:, None]
    bias = xp.full((*x.q.shape[:2], x.k.shape[1]), -np.inf, dtype=x.q.dtype)
    bias[:, queries, x.neighbors] = x.slot_bias
    p = _causal_weights(xp, x, bias)
    *gradients, dlogits = _gradients(x, p)
    dbias = dlogits[:, queries, x.neighbors].sum(1, keepdims=True)
    return p @ _spread(x.v), *gradients, dbias


def blocks(xp: Any, x: Inputs) -> Results:
    """A key weighs as often as its block is listed."""
    lists = x.blocks[:, xp.arange(x.q.shape[1]) // BLOCK_SIZE[0]]
    counts = (lists[..., None] == xp.arange(x.k.shape[1]) // BLOCK_SIZE[1]).sum(2)
    logs = xp.where(counts > 0, xp.log(xp.maximum(counts, 1)), -np.inf)
    p = _causal_weights(xp, x, _spread(logs).astype(x.q.dtype))
    return p @ _spread(x.v), *_gradients(x, p)[:3]


def _gathered(x: Inputs, pools: Array, scales: Array | None = None) -> Inputs:
    """Take k and v from their pools instead."""
    pools = pools if scales is None else pools * scales[..., None]
    k, v = pools[:, x.block_table].swapaxes(1, 2).reshape(2, KV_HEADS, -1, DIM)
    return x._replace(k=k, v=v)


def _from_int8(x: Inputs) -> Inputs:
    return _gathered(x, x.int8_pools, x.int8_scales)


def pages(xp: Any, x: Inputs) -> Results:
    return attention(xp, _gathered(x, x.pools))


def float8_pages(xp: Any, x: Inputs) -> Results:
    return attention(xp, _gathered(x, x.float8_values, x.float8_scales))


def int8_pages(xp: Any, x: Inputs) -> Results:
    return attention(xp, _from_int8(x))


def int8_indexer(xp: Any, x: Inputs) -> Results:
    return indexer(xp, _from_int8(x))


def int8_scores_of_winners(x: Inputs, results: Sequence[Array]) -> Sequence[Array]:
    return scores_of_winners(_from_int8(x), results)


def int8_sparse(xp: Any, x: Inputs) -> Results:
    return sparse(xp, _from_int8(x))
