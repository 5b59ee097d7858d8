"""What ``python -m portakern check`` runs: each public call beside its formula."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import portakern as pk
from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._libraries.numpy import numpy_dtype
from portakern._selfcheck import formulas
from portakern._selfcheck import options as with_options
from portakern._selfcheck.inputs import (
    BLOCK_SIZE,
    DROPOUT,
    EPS,
    SEED,
    TOP_K,
    Inputs,
    newest_keys,
)


def _rope(x: Inputs, backend: str) -> Results:
    return (pk.rope(x.q, x.cos, x.sin, backend=backend),)


def _qk_norm_rope(x: Inputs, backend: str) -> Results:
    weights = x.norm_weight, x.norm_weight
    return pk.qk_norm_rope(
        x.q, newest_keys(x), *weights, x.cos, x.sin, eps=EPS, backend=backend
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


def _train(x: Inputs, *indices: Array, **options: Any) -> Results:
    """Give ``out`` and then the gradients. With `indices`, attention is sparse."""
    forward: Any = pk.sparse_attention if indices else pk.attention
    backward: Any = pk.sparse_attention_backward if indices else pk.attention_backward
    inputs, options["causal"] = (x.q, x.k, x.v, *indices), True
    out, lse = forward(*inputs, return_lse=True, **options)
    options["return_dbias"] = "bias" in options
    return out, *backward(x.dout, *inputs, out, lse, **options)


def _backward(x: Inputs, backend: str) -> Results:
    return _train(x, backend=backend)[1:]


def _added(x: Inputs) -> dict[str, Any]:
    return {
        "q_offset": x.offsets,
        "alibi_slopes": x.slopes,
        "bias": x.bias,
        "mask": x.fill,
    }


def _biases(x: Inputs, backend: str) -> Results:
    return _train(x, **_added(x), backend=backend)


def _dropout(x: Inputs, backend: str) -> Results:
    return _train(x, dropout=DROPOUT, seed=SEED, backend=backend)


def _weights(x: Inputs, _: str) -> Results:
    """It is always array code, but runs on the back end's kind of array."""
    options: dict[str, Any] = {**_added(x), "dropout": DROPOUT, "seed": SEED}
    return (pk.attention_weights(x.q, x.k, causal=True, **options),)


def _indexer(x: Inputs, backend: str) -> Results:
    return tuple(
        pk.lightning_indexer(
            x.q, x.k, x.head_weights, TOP_K, return_scores=True, backend=backend
        )
    )


def _sparse(x: Inputs, backend: str) -> Results:
    return (pk.sparse_attention(x.q, x.k, x.v, x.indices, backend=backend),)


def _grid(x: Inputs, backend: str) -> Results:
    return _train(x, x.neighbors, bias=x.slot_bias, backend=backend)


def _blocks(x: Inputs, backend: str) -> Results:
    return _train(x, x.blocks, block_size=BLOCK_SIZE, backend=backend)


def _paged(x: Inputs, scales: Array | None, backend: str) -> dict[str, Any]:
    options = {"block_table": x.block_table, "backend": backend}
    if scales is not None:
        options |= {"k_scale": scales[0], "v_scale": scales[1]}
    return options


def _attend_to_pools(
    x: Inputs, pools: Array, scales: Array | None, backend: str
) -> Results:
    options, offset = _paged(x, scales, backend), x.k.shape[1] - x.q.shape[1]
    return (
        pk.attention(x.q, pools[0], pools[1], causal=True, q_offset=offset, **options),
    )


def _pages(x: Inputs, backend: str) -> Results:
    return _attend_to_pools(x, x.pools, None, backend)


def _int8_pages(x: Inputs, backend: str) -> Results:
    return _attend_to_pools(x, x.int8_pools, x.int8_scales, backend)


def _float8_pages(x: Inputs, backend: str) -> Results:
    pools = x.float8_bits.view(numpy_dtype("float8_e4m3fn"))
    return _attend_to_pools(x, pools, x.float8_scales, backend)


def _int8_indexer(x: Inputs, backend: str) -> Results:
    options = _paged(x, None, backend) | {"k_scale": x.int8_scales[0]}
    arguments = x.q, x.int8_pools[0], x.head_weights, TOP_K
    return tuple(pk.lightning_indexer(*arguments, return_scores=True, **options))


def _int8_sparse(x: Inputs, backend: str) -> Results:
    (k, v), options = x.int8_pools, _paged(x, x.int8_scales, backend)
    return (pk.sparse_attention(x.q, k, v, x.indices, **options),)


class Case(NamedTuple):
    call: Callable[[Inputs, str], Results]
    formula: Callable[[Any, Inputs], Results] | None = None
    leniency: int = 1  # a multiple of the dtype's tolerance
    comparable: Callable[[Inputs, Sequence[Array]], Sequence[Array]] = lambda _, x: x


CASES = {
    "rope": Case(_rope, formulas.rope),
    "qk_norm_rope": Case(_qk_norm_rope, formulas.qk_norm_rope),
    "attention": Case(_attention, formulas.attention),
    "attention, merged": Case(_merged_attention, formulas.attention),
    "attention + backward": Case(_backward, formulas.backward, leniency=3),
    "biases + backward": Case(_biases, formulas.biases, leniency=3),
    "attention_weights": Case(_weights, formulas.weights),
    "lightning_indexer": Case(
        _indexer, formulas.indexer, 1, formulas.scores_of_winners
    ),
    "rope, options": Case(with_options.rope),
    "qk_norm_rope, options": Case(with_options.qk_norm_rope),
    "attention, unrounded": Case(with_options.unrounded),
    "weights, options": Case(with_options.weights),
    "window + backward": Case(with_options.window, leniency=3),
    "mask + backward": Case(with_options.mask, leniency=3),
    "indexer, options": Case(with_options.indexer),
}
DROPOUTS = {
    "dropout + backward": Case(_dropout, formulas.dropout, leniency=3),
    "seed array + backward": Case(with_options.seed_array, leniency=3),
}
SPARSE = {
    "sparse_attention": Case(_sparse, formulas.sparse),
    "grid + backward": Case(_grid, formulas.grid, leniency=3),
    "blocks + backward": Case(_blocks, formulas.blocks, leniency=3),
    "sparse + backward": Case(with_options.sparse, leniency=3),
}
EIGHT_BIT_CASES = {
    "int8 pages": Case(_int8_pages, formulas.int8_pages),
    "float8 pages": Case(_float8_pages, formulas.float8_pages),
    "int8 pages, indexer": Case(
        _int8_indexer, formulas.int8_indexer, 1, formulas.int8_scores_of_winners
    ),
    "int8 pages, sparse": Case(_int8_sparse, formulas.int8_sparse),
    "int8 pages, one scale": Case(with_options.one_scale),
}
CACHES = {"pages": Case(_pages, formulas.pages), **EIGHT_BIT_CASES}
CASES |= DROPOUTS | SPARSE | CACHES
