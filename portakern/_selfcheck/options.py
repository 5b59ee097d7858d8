"""Calls that pass the options which the other cases leave out.

They have no formulas. The portable back end, in float64, says what they should give.
"""

from typing import Any

import portakern as pk
from portakern._contract.calls import Results
from portakern._contract.dtypes import Array, acc_dtype
from portakern._selfcheck.inputs import DIM, DROPOUT, TOP_K, Inputs, newest_keys

_SCALE, _FACTOR = 0.1, 0.02


def _by_token(*arrays: Array) -> list[Array]:
    return [x.swapaxes(0, 1) for x in arrays]


def _rope_options(x: Inputs, backend: str) -> dict[str, Any]:
    tables = {"cos": x.cos[:, : DIM // 4], "sin": x.sin[:, : DIM // 4]}
    options = {"rotary_dim": DIM // 2, "interleaved": True, "layout": "bshd"}
    return tables | options | {"backend": backend}


def rope(x: Inputs, backend: str) -> Results:
    (q,), options = _by_token(x.q), _rope_options(x, backend)
    later = len(q) // 2
    return (
        pk.rope(q, positions=x.positions, inverse=True, out=q.copy(), **options),
        pk.rope(q[later:], offset=later, **options),
    )


def qk_norm_rope(x: Inputs, backend: str) -> Results:
    (q, k), options = _by_token(x.q, newest_keys(x)), _rope_options(x, backend)
    weights, places = (x.token_weight, x.norm_weight), (q.copy(), k.copy())
    return (
        *pk.qk_norm_rope(q, k, *weights, positions=x.positions, out=places, **options),
        *pk.qk_norm_rope(q[:1], k[:1], *weights, offset=x.positions[0, ...], **options),
    )


def _train(x: Inputs, *indices: Array, **options: Any) -> Results:
    """With sinks, a gradient of ``lse``, and tokens before heads."""
    forward: Any = pk.sparse_attention if indices else pk.attention
    backward: Any = pk.sparse_attention_backward if indices else pk.attention_backward
    dout, *inputs = _by_token(x.dout, x.q, x.k, x.v)
    inputs += indices
    options |= {"scale": _SCALE, "layout": "bshd"}
    out, lse = forward(*inputs, sinks=x.slopes, return_lse=True, **options)
    return out, lse, *backward(dout, *inputs, out, lse, dlse=x.head_weights, **options)


def window(x: Inputs, backend: str) -> Results:
    keys = {"window": (40, 3), "q_offset": 30, "key_range": (5, 140)}
    return _train(x, **keys, softcap=2.0, backend=backend)


def _ranges(x: Inputs, backend: str) -> dict[str, Any]:
    keys = {"causal": True, "q_offset": x.offsets, "key_range": tuple(x.bounds)}
    return keys | {"backend": backend}


def mask(x: Inputs, backend: str) -> Results:
    return _train(x, mask=x.visible, **_ranges(x, backend))


def weights(x: Inputs, _: str) -> Results:
    keys: dict[str, Any] = {"window": (40, 3), "key_range": (5, None), "layout": "bshd"}
    scores: dict[str, Any] = {"scale": _SCALE, "softcap": 2.0, "sinks": x.slopes}
    q, k = _by_token(x.q, x.k)
    return (pk.attention_weights(q, k, **keys, **scores),)


def unrounded(x: Inputs, backend: str) -> Results:
    """Keep a wider result, and then take wider queries, with key heads as a batch."""
    wide = x.q.astype(acc_dtype(x.q))
    rows = wide.reshape(len(x.k), -1, *wide.shape[1:]), x.k[:, None], x.v[:, None]
    return (
        pk.attention(x.q, x.k, x.v, causal=True, out=wide.copy(), backend=backend),
        pk.attention(*rows, causal=True, backend=backend),
    )


def seed_array(x: Inputs, backend: str) -> Results:
    return _train(x, dropout=DROPOUT, seed=x.seeds, backend=backend)


def _scores(q: Array, k: Array, weights: Array, **options: Any) -> Results:
    """Near-ties may swap indices, so only the scores are compared."""
    return (
        pk.lightning_indexer(q, k, weights, TOP_K, return_scores=True, **options)[1],
    )


def indexer(x: Inputs, backend: str) -> Results:
    inputs = _by_token(x.q, x.k, x.head_weights)
    return _scores(*inputs, layout="bshd", **_ranges(x, backend))


def sparse(x: Inputs, backend: str) -> Results:
    out = x.q.copy()
    pk.sparse_attention(x.q, x.k, x.v, x.indices, out=out, backend=backend)
    return out, *_train(x, x.indices, **_ranges(x, backend))


def one_scale(x: Inputs, backend: str) -> Results:
    q, (k, v) = x.q, x.int8_pools
    keys = {"block_table": x.block_table, "k_scale": _FACTOR, "backend": backend}
    return (
        pk.attention(q, k, v, v_scale=_FACTOR, **keys),
        pk.sparse_attention(q, k, v, x.indices, v_scale=_FACTOR, **keys),
        *_scores(q, k, x.head_weights, **keys),
    )
