"""Every operation as its plain formula in float64, with the public call's arguments.

It shares no code with the library, and `test_oracle` checks it against PyTorch.
"""

import ml_dtypes
import numpy as np


def wide(array):
    return np.asarray(array).astype(np.float64)


def heads_first(array, layout):
    """Give an array the axes ``(*batch, heads, seq, dim)``."""
    array = wide(array)
    if array.ndim == 2:
        return array[None]
    return array.swapaxes(-3, -2) if layout == "bshd" else array


def as_given(array, like, layout):
    if like.ndim == 2:
        return array[0]
    return array.swapaxes(-3, -2) if layout == "bshd" else array


def per_query_head(array, q):
    return np.repeat(array, q.shape[-3] // max(array.shape[-3], 1), axis=-3)


def per_key_head(array, k):
    *batch, heads, rows, columns = array.shape
    kv_heads = k.shape[-3]
    group = heads // max(kv_heads, 1)
    return array.reshape(*batch, kv_heads, group, rows, columns).sum(-3)


def rope(
    x,
    cos,
    sin,
    *,
    positions=None,
    offset=0,
    rotary_dim=None,
    interleaved=False,
    inverse=False,
    layout="bhsd",
):
    out = heads_first(x, layout)
    seq, dim = out.shape[-2:]
    cos, sin = wide(cos), -wide(sin) if inverse else wide(sin)
    if cos.ndim == 2:
        if positions is None:
            positions = np.asarray(offset, np.int64)[..., None] + np.arange(seq)
        positions = np.asarray(positions, np.int64)
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[..., None, :, :], sin[..., None, :, :]
    half = (dim if rotary_dim is None else rotary_dim) // 2
    first = np.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return as_given(out, x, layout)


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin, *, eps=1e-6, **options):
    layout = options.get("layout", "bhsd")

    def normalise(given, weight):
        x, weight = heads_first(given, layout), wide(weight)
        heads, _, dim = x.shape[-3:]
        axes = -1
        if weight.size != dim:
            axes, weight = (-3, -1), weight.reshape(heads, 1, dim)
        x = x / np.sqrt(np.mean(x * x, axes, keepdims=True) + eps) * weight
        return as_given(x, given, layout)

    pairs = (q, q_weight), (k, k_weight)
    return tuple(rope(normalise(x, w), cos, sin, **options) for x, w in pairs)


def exact(integers):
    """Python's integers cannot overflow."""
    return np.asarray(integers).astype(object)


def positions(q, k, q_offset):
    q_len = q.shape[-2]
    offset = exact(k.shape[-2] - q_len if q_offset is None else q_offset)
    by_query = offset.ndim == q.ndim - 2
    return (offset if by_query else offset[..., None]) + exact(np.arange(q_len))


def visible(
    q, k, *, causal=False, window=None, q_offset=None, key_range=None, block_table=None
):
    """Say which keys each query sees."""
    kv_len = k.shape[-2]
    key = np.arange(kv_len)

    def edge(bound):
        bound = np.clip(np.atleast_1d(exact(bound)), -1, kv_len).astype(np.int64)
        return bound[..., None, :, None]

    position = positions(q, k, q_offset)
    left, right = window or (None, None)
    start, stop = key_range or (None, None)
    seen = np.ones((*q.shape[:-1], kv_len), bool) & has_page(block_table, kv_len)
    if causal:
        seen &= key <= edge(position)
    if left is not None:
        seen &= key >= edge(position - int(left))
    if right is not None:
        seen &= key <= edge(position + int(right))
    if start is not None:
        seen &= key >= edge(start)
    if stop is not None:
        seen &= key < edge(stop)
    return seen


def logits(
    q, k, *, mask=None, bias=None, alibi_slopes=None, scale=None, softcap=None, **ranges
):
    """Return the logits, and their derivative with respect to ``q . k``."""
    slope = 1 / np.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    scores = slope * (q @ per_query_head(k, q).mT)
    if softcap is not None:
        slope = slope * (1 - np.tanh(scores / softcap) ** 2)
        scores = softcap * np.tanh(scores / softcap)
    seen = visible(q, k, **ranges)
    if mask is not None:
        mask = np.asarray(mask)
        if mask.dtype != bool:
            added = wide(mask)
            mask = added > float(ml_dtypes.finfo(mask.dtype).min)
            scores = scores + np.where(mask, added, 0)
        seen &= mask
    if bias is not None:
        seen &= wide(bias) != -np.inf
        scores = scores + np.where(wide(bias) == -np.inf, 0, wide(bias))
    if alibi_slopes is not None:
        position = positions(q, k, ranges.get("q_offset"))[..., None, :, None]
        distances = abs(wide(position) - np.arange(k.shape[-2]))
        scores = scores - wide(alibi_slopes)[:, None, None] * distances
    return np.where(seen, scores, -np.inf), slope


def softmax(scores, sinks):
    """Return the weights and lse. The weights are right even where lse is coarse."""
    sinks = -np.inf if sinks is None else wide(sinks)[:, None, None]
    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
    top = np.where(top == -np.inf, 0, top)
    odds = np.exp(scores - top)
    total = odds.sum(-1, keepdims=True) + np.exp(sinks - top)
    with np.errstate(divide="ignore"):
        return odds / np.where(total == 0, 1, total), (top + np.log(total))[..., 0]


def philox(counter, key):
    """Philox4x32-10, on four and two words in uint64 arrays."""
    (a, b, c, d), (low, high), word = counter, key, 2**32 - 1
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ low, second & word
        c, d = (first >> 32) ^ d ^ high, first & word
        low, high = (low + 0x9E3779B9) & word, (high + 0xBB67AE85) & word
    return a, b, c, d


def dropout_factors(shape, dropout, seed):
    """Give what dropout multiplies weights of ``(*batch, heads, queries, keys)`` by."""
    if not dropout:
        return 1.0
    sizes, seed = (int(np.prod(shape[:-3])), *shape[-3:]), int(np.ravel(seed)[0])
    row, head, query, key = np.indices(sizes, np.uint64)
    words = philox((key // 8, query, head, row), (seed % 2**32, seed >> 32))
    draws = np.choose((key % 8 // 2).astype(int), words) >> (key % 2 * 16) & 0xFFFF
    kept = draws >= min(round(float(dropout) * 65536), 65535)
    return kept.reshape(shape) / (1 - float(dropout))


def _weigh(q, k, *, sinks=None, dropout=0.0, seed=None, **options):
    weights, lse = softmax(logits(q, k, **options)[0], sinks)
    return weights * dropout_factors(weights.shape, dropout, seed), lse


def attention_weights(q, k, *, layout="bhsd", **options):
    weights, _ = _weigh(heads_first(q, layout), heads_first(k, layout), **options)
    return weights[0] if q.ndim == 2 else weights


def uncached(array, scale, block_table, q, layout):
    """Give a cache's keys or values as ``(*batch, heads, seq, dim)`` floats."""
    with np.errstate(invalid="ignore"):
        array = wide(array) * wide(1 if scale is None else scale)[..., None]
    array = heads_first(array, layout)
    if block_table is None:
        return array
    table = np.asarray(block_table).astype(np.int64)
    table = np.broadcast_to(table, (*q.shape[:-3], table.shape[-1]))
    with_zeros = np.concatenate([array, np.zeros((1, *array.shape[1:]))])
    pages = with_zeros[np.maximum(table, -1)].swapaxes(-4, -3)
    *outer, entries, page_size, dim = pages.shape
    return pages.reshape(*outer, entries * page_size, dim)


def has_page(block_table, kv_len):
    """Say which keys a table holds, as ``(*batch, 1, 1, keys)``."""
    if block_table is None:
        return True
    held = np.asarray(block_table) >= 0
    return np.repeat(held, kv_len // max(held.shape[-1], 1), -1)[..., None, None, :]


def attention(q, k, v, *, layout="bhsd", k_scale=None, v_scale=None, **options):
    """Return ``(out, lse)``."""
    given, q, table = q, heads_first(q, layout), options.get("block_table")
    k, v = (uncached(*x, table, q, layout) for x in ((k, k_scale), (v, v_scale)))
    weights, lse = _weigh(q, k, **options)
    out = as_given(weights @ per_query_head(v, q), given, layout)
    return out, lse[0] if given.ndim == 2 else lse


def attention_backward(
    dout,
    q,
    k,
    v,
    *,
    dlse=None,
    sinks=None,
    dropout=0.0,
    seed=None,
    return_dbias=False,
    layout="bhsd",
    **options,
):
    """Return ``(dq, dk, dv)``, and ``dbias`` if it is asked for."""
    given = q
    dout, q, k, v = (heads_first(x, layout) for x in (dout, q, k, v))
    scores, slope = logits(q, k, **options)
    weights, _ = softmax(scores, sinks)
    factors = dropout_factors(weights.shape, dropout, seed)
    dweights = dout @ per_query_head(v, q).mT * factors
    dscores = weights * (dweights - np.sum(weights * dweights, -1, keepdims=True))
    if dlse is not None:
        dscores = dscores + weights * wide(dlse)[..., None]
    dproducts = dscores * slope
    gradients = (
        dproducts @ per_query_head(k, q),
        per_key_head(dproducts.mT @ q, k),
        per_key_head((weights * factors).mT @ dout, k),
    )
    gradients = tuple(as_given(x, given, layout) for x in gradients)
    if not return_dbias:
        return gradients
    return *gradients, summed_to(dscores, np.shape(options["bias"]))


def summed_to(array, shape):
    """Undo broadcasting."""
    sizes = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return array.sum(axes).reshape(shape)


def indexer_scores(q, k, weights, *, layout="bhsd", k_scale=None, **ranges):
    """Return every key's score, and whether it is visible."""
    q, weights = (heads_first(x, layout) for x in (q, wide(weights)[..., None]))
    k = uncached(k, k_scale, ranges.get("block_table"), q, layout)
    with np.errstate(invalid="ignore"):
        terms = weights * np.maximum(q @ per_query_head(k, q).mT, 0)
        scores = per_key_head(terms, k)
    return scores, visible(scores, k, **ranges)


def lightning_indexer(q, k, weights, top_k, **options):
    """Return ``(indices, scores)``."""
    scores, seen = indexer_scores(q, k, weights, **options)
    indices = np.full((*scores.shape[:-1], top_k), -1, np.int32)
    best = np.full(indices.shape, -np.inf)
    for row in np.ndindex(scores.shape[:-1]):
        keys = np.flatnonzero(seen[row])
        # NumPy sorts NaN last.
        keys = keys[np.argsort(-scores[row][keys], kind="stable")][:top_k]
        indices[row][: len(keys)], best[row][: len(keys)] = keys, scores[row][keys]
    return indices, best


def _slots(q, k, indices, block_size=(1, 1), bias=None, layout="bhsd", **options):
    """Give the key and the bias of each slot, as ``(*batch, q_heads, q_len, n)``.

    Blocks are spelt out. A slot that is unused has the key ``kv_len``.
    """
    kv_len = uncached(k, None, options.get("block_table"), q, layout).shape[-2]
    q, indices = heads_first(q, layout), np.asarray(indices).astype(np.int64)
    bq, bk = block_size[0], max(1, min(block_size[1], kv_len))
    lists = np.maximum(indices[..., np.arange(q.shape[-2]) // bq, :], -1)
    keys = lists[..., None] * bk + np.arange(bk)
    keys = keys.reshape(*lists.shape[:-1], lists.shape[-1] * bk)
    keys = np.where((keys < 0) | (keys >= kv_len), kv_len, keys)
    keys = keys if keys.ndim == 2 else per_query_head(keys, q)
    shape = (*q.shape[:-1], keys.shape[-1])
    added = wide(0 if bias is None else bias)
    return np.broadcast_to(keys, shape), np.broadcast_to(added, shape), kv_len


def _as_dense(q, k, indices, options):
    """Turn lists into a bias. A key's is the log-sum-exp of its slots' biases."""
    keys, added, kv_len = _slots(q, k, indices, **options)
    rows = np.indices(keys.shape, sparse=True)[:-1]
    dense = np.full((*keys.shape[:-1], kv_len + 1), -np.inf)
    np.logaddexp.at(dense, (*rows, keys), added)
    options = {n: x for n, x in options.items() if n != "block_size"}
    with np.errstate(invalid="ignore"):
        shares = np.exp(added - dense[*rows, keys])
    return options | {"bias": dense[..., :-1]}, keys, np.nan_to_num(shares)


def sparse_attention(q, k, v, indices, **options):
    """Return ``(out, lse)``."""
    return attention(q, k, v, **_as_dense(q, k, indices, options)[0])


def sparse_attention_backward(dout, q, k, v, indices, **options):
    """Return ``(dq, dk, dv)``, and ``dbias`` if it is asked for."""
    dense, keys, shares = _as_dense(q, k, indices, options)
    gradients = attention_backward(dout, q, k, v, **dense)
    if not options.get("return_dbias"):
        return gradients
    by_key = np.concatenate([gradients[3], np.zeros((*keys.shape[:-1], 1))], -1)
    by_slot = np.take_along_axis(by_key, keys, -1) * shares
    return *gradients[:3], summed_to(by_slot, np.shape(options["bias"]))
