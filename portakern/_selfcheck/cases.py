"""What ``python -m portakern check`` runs: each public call beside its formula.

The formulas share no code with any back end. In float64 they are the reference.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import portakern as pk
from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.numpy import numpy_dtype

# Back ends have one kernel for many queries, and another for few.
SHAPES = {"prefill": (150, 150), "decode": (1, 1100)}
_Q_HEADS, _KV_HEADS, _DIM, _TOP_K = 4, 2, 64, 32
_GROUP = _Q_HEADS // _KV_HEADS
_EPS = 1e-6


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    dout: Array
    cos: Array
    sin: Array
    norm_weight: Array
    head_weights: Array
    indices: Array


@cache
def make_inputs(shape: str, dtype: str) -> Inputs:
    q_len, kv_len = SHAPES[shape]
    rng = np.random.default_rng(0)

    def draw(*sizes: int) -> Array:
        return rng.standard_normal(sizes).astype(numpy_dtype(dtype))

    q, dout = draw(2, _Q_HEADS, q_len, _DIM)
    k, v = draw(2, _KV_HEADS, kv_len, _DIM)
    cos, sin = pk.rope_tables(np.arange(kv_len - q_len, kv_len), _DIM)
    indices = rng.integers(kv_len, size=(_KV_HEADS, q_len, _TOP_K), dtype=np.int32)
    return Inputs(q, k, v, dout, cos, sin, draw(_DIM), draw(_Q_HEADS, q_len), indices)


def _newest_keys(x: Inputs) -> Array:
    return x.k[:, -x.q.shape[1] :]


def _rope(x: Inputs, backend: str) -> Results:
    return (pk.rope(x.q, x.cos, x.sin, backend=backend),)


def _qk_norm_rope(x: Inputs, backend: str) -> Results:
    weights = x.norm_weight, x.norm_weight
    return pk.qk_norm_rope(
        x.q, _newest_keys(x), *weights, x.cos, x.sin, eps=_EPS, backend=backend
    )


def _attention(x: Inputs, backend: str) -> Results:
    return (pk.attention(x.q, x.k, x.v, causal=True, backend=backend),)


def _merged_attention(x: Inputs, backend: str) -> Results:
    middle = x.k.shape[1] // 2
    options: dict[str, Any] = {"causal": True, "return_lse": True, "backend": backend}
    options["q_offset"] = x.k.shape[1] - x.q.shape[1]
    parts = [
        pk.attention(x.q, x.k, x.v, key_range=keys, **options)
        for keys in ((None, middle), (middle, None))
    ]
    return pk.merge_attention(*zip(*parts, strict=True))[:1]


def _backward(x: Inputs, backend: str) -> Results:
    qkv = x.q, x.k, x.v
    out, lse = pk.attention(*qkv, causal=True, return_lse=True, backend=backend)
    return pk.attention_backward(x.dout, *qkv, out, lse, causal=True, backend=backend)


def _indexer(x: Inputs, backend: str) -> Results:
    return tuple(
        pk.lightning_indexer(
            x.q, x.k, x.head_weights, _TOP_K, return_scores=True, backend=backend
        )
    )


def _sparse(x: Inputs, backend: str) -> Results:
    return (pk.sparse_attention(x.q, x.k, x.v, x.indices, backend=backend),)


def _rotated(xp: Any, x: Inputs, heads: Array) -> Array:
    a, b = xp.split(heads, 2, axis=-1)
    return xp.concatenate([a * x.cos - b * x.sin, a * x.sin + b * x.cos], axis=-1)


def _rope_formula(xp: Any, x: Inputs) -> Results:
    return (_rotated(xp, x, x.q),)


def _qk_norm_rope_formula(xp: Any, x: Inputs) -> Results:
    normalised = (
        h / xp.sqrt((h * h).mean(-1, keepdims=True) + _EPS) * x.norm_weight
        for h in (x.q, _newest_keys(x))
    )
    return tuple(_rotated(xp, x, heads) for heads in normalised)


def _spread(heads: Array) -> Array:
    """Give every query head its key head."""
    return heads.repeat(_GROUP, axis=0)


def _sum_groups(heads: Array) -> Array:
    return heads.reshape(_KV_HEADS, _GROUP, *heads.shape[1:]).sum(1)


def _softmax(xp: Any, scores: Array) -> Array:
    odds = xp.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _products(x: Inputs) -> Array:
    return x.q @ _spread(x.k).swapaxes(1, 2)


def _causal_weights(xp: Any, x: Inputs) -> Array:
    q_len, kv_len = x.q.shape[1], x.k.shape[1]
    visible = xp.tri(q_len, kv_len, kv_len - q_len, dtype=bool)
    return _softmax(xp, xp.where(visible, _products(x) * _DIM**-0.5, -np.inf))


def _attention_formula(xp: Any, x: Inputs) -> Results:
    return (_causal_weights(xp, x) @ _spread(x.v),)


def _backward_formula(xp: Any, x: Inputs) -> Results:
    p = _causal_weights(xp, x)
    dp = x.dout @ _spread(x.v).swapaxes(1, 2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * _DIM**-0.5
    dk, dv = ds.swapaxes(1, 2) @ x.q, p.swapaxes(1, 2) @ x.dout
    return ds @ _spread(x.k), _sum_groups(dk), _sum_groups(dv)


def _index_scores(xp: Any, x: Inputs) -> Array:
    return _sum_groups(x.head_weights[..., None] * xp.maximum(_products(x), 0))


def _indexer_formula(xp: Any, x: Inputs) -> Results:
    best = -xp.sort(-_index_scores(xp, x))[..., :_TOP_K]
    return best, best


def _scores_of_winners(x: Inputs, results: Sequence[Array]) -> Sequence[Array]:
    """Judge indices by their keys' true scores, so that near-ties may swap."""
    indices, scores = results
    exact = _index_scores(np, x)
    known = (indices >= 0) & (indices < exact.shape[-1])
    chosen = np.take_along_axis(exact, np.where(known, indices, 0), axis=-1)
    return np.where(known, chosen, np.nan), scores


def _sparse_formula(xp: Any, x: Inputs) -> Results:
    heads = xp.arange(_KV_HEADS)[:, None, None]
    k, v = _spread(x.k[heads, x.indices]), _spread(x.v[heads, x.indices])
    p = _softmax(xp, x.q[:, :, None] @ k.swapaxes(2, 3) * _DIM**-0.5)
    return ((p @ v)[:, :, 0],)


class Case(NamedTuple):
    call: Callable[[Inputs, str], Results]
    formula: Callable[[Any, Inputs], Results]
    leniency: int = 1  # a multiple of the dtype's tolerance
    comparable: Callable[[Inputs, Sequence[Array]], Sequence[Array]] = lambda _, x: x


CASES = {
    "rope": Case(_rope, _rope_formula),
    "qk_norm_rope": Case(_qk_norm_rope, _qk_norm_rope_formula),
    "attention": Case(_attention, _attention_formula),
    "attention, merged": Case(_merged_attention, _attention_formula),
    "attention + backward": Case(_backward, _backward_formula, leniency=3),
    "lightning_indexer": Case(_indexer, _indexer_formula, 1, _scores_of_winners),
    "sparse_attention": Case(_sparse, _sparse_formula),
}
