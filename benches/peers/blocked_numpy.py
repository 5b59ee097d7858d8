"""Attention in NumPy at its best: blocks of queries against the keys in range."""

import numpy as np

from benches.harness.workload import Array

_ROWS = 256  # for one matrix product: a block of queries times their group of heads
_SCORES = 1 << 19  # for one step, so that the softmax stays in the cache


def blocked_attention(
    q: Array,
    k: Array,
    v: Array,
    starts: Array,
    stops: Array,
    bias: Array | None = None,
    softcap: float | None = None,
) -> Array:
    """Attend "bhsd" arrays; query ``i`` sees the keys ``starts[i]:stops[i]``.

    Both must be ascending. `bias` is ``(q_len, kv_len)``.
    """
    batch, q_heads, q_len, dim = q.shape
    group = q_heads // k.shape[1]
    k, v = (x.reshape(-1, *x.shape[2:]) for x in (k, v))
    q = (q * dim**-0.5).reshape(-1, group, q_len, dim)
    out: Array = np.empty_like(q)
    block = max(_ROWS // group, 16)
    for first in range(0, q_len, block):
        queries = slice(first, first + block)
        low, high = starts[queries, None], stops[queries, None]
        keys = slice(low[0, 0], high[-1, 0])
        columns = np.arange(keys.start, keys.stop)
        # Only the two edges of a block's keys can be hidden from some of its queries.
        left, right = low[-1, 0] - keys.start, high[0, 0] - keys.start
        step = max(_SCORES // (group * len(low) * len(columns)), 1)
        for head in range(0, len(q), step):
            heads = slice(head, head + step)
            part = q[heads, :, queries]
            folded = part.reshape(len(part), -1, dim) @ k[heads, keys].mT
            scores = folded.reshape(*part.shape[:-1], -1)
            if softcap:
                scores /= softcap
                np.tanh(scores, out=scores)
                scores *= softcap
            if bias is not None:
                scores += bias[queries, keys]
            if left:
                np.copyto(scores[..., :left], -np.inf, where=columns[:left] < low)
            if right < len(columns):
                np.copyto(scores[..., right:], -np.inf, where=columns[right:] >= high)
            folded -= folded.max(-1, keepdims=True)
            np.exp(folded, out=folded)
            result = folded @ v[heads, keys] / folded.sum(-1, keepdims=True)
            out[heads, :, queries] = result.reshape(part.shape)
    return out.reshape(batch, q_heads, q_len, dim)
