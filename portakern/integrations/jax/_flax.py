"""An ``attention_fn`` for Flax's Linen and NNX modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from portakern._contract.dtypes import FLOATS, Array
from portakern._ops.attention import attention
from portakern.integrations.jax._choice import is_ours, of_rank, without_empty_rows

Hook = Callable[..., Any] | None


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Hook = None,
    qk_attn_weights_einsum: Hook = None,
    attn_weights_value_einsum: Hook = None,
    *,
    promote_dtype: Hook = None,
    is_causal: bool | None = None,
) -> Array:
    """Stand in for the ``dot_product_attention`` of ``flax.linen`` or ``flax.nnx``.

    The arguments mean what they do there. So a `mask` of any dtype hides a key at zero,
    and by default all batch rows and heads drop the same weights. But a query that sees
    no key gets zeros. Calls that Flax runs better go to Flax: see :doc:`dropins`.

    Examples
    --------
    >>> from flax import nnx
    >>> from portakern.integrations.jax import flax_attention
    >>> layer = nnx.MultiHeadAttention(
    ...     4, 64, attention_fn=flax_attention, decode=False, rngs=nnx.Rngs(0)
    ... )
    >>> layer(np.ones((1, 512, 64), np.float32)).shape
    (1, 512, 64)
    """
    q, k, v = (promote_dtype or _promoted)((query, key, value), dtype=dtype)
    bias, mask = of_rank(bias, q.ndim), of_rank(mask, q.ndim)
    mask = None if mask is None else mask.astype(bool)
    rate = 0.0 if deterministic else max(dropout_rate, 0.0)
    hooks: dict[str, Any] = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    # A module is passed to be given the weights.
    is_plain = module is None and rate < 1 and not any(hooks.values())
    if is_plain and is_ours(q, k, v, bias, mask):
        if bias is not None and bias.dtype.name not in FLOATS:
            bias = bias.astype(float)
        attend = partial(_attend, causal=bool(is_causal))
        if rate:
            seed = jax.random.bits(dropout_rng, dtype="uint32")
            attend = partial(attend, dropout=rate, seed=seed)
        if rate and broadcast_dropout:
            attend = partial(_head_by_head, attend)
        out = attend(q, k, v, bias, mask)
    else:
        from flax import linen, nnx

        original: Callable[..., Array] = partial(linen.dot_product_attention, **hooks)
        if force_fp32_for_softmax:
            original = partial(original, force_fp32_for_softmax=True)
        # Only NNX's module passes `is_causal`. Its function keeps scores in float32.
        is_nnx = is_causal is not None and not any(hooks.values())
        if is_nnx or q.shape[-2] != k.shape[-2] or isinstance(module, nnx.Module):
            original = nnx.dot_product_attention
        if is_causal:  # NNX's own option needs a mask of the scores' full shape.
            seen = jnp.tri(q.shape[-3], k.shape[-3], dtype=bool)
            seen = of_rank(seen, q.ndim)
            mask = seen if mask is None else mask & seen
        out = original(
            *(q, k, v, bias, mask, broadcast_dropout, dropout_rng, dropout_rate),
            deterministic=deterministic,
            precision=precision,
            module=module,
        )
        out = out if mask is None else without_empty_rows(out, mask)
    wide = jnp.promote_types(out.dtype, jnp.float32)
    return out.astype(wide) if force_fp32_for_softmax else out


def _promoted(arrays: tuple[Array, ...], dtype: Any) -> list[Array]:
    arrays = tuple(map(jnp.asarray, arrays))
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        if not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.promote_types(dtype, jnp.float32)
    return [x.astype(dtype) for x in arrays]


def _attend(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, **options: Any
) -> Any:
    return attention(
        q, k, v, bias=bias, mask=mask, q_offset=0, layout="bshd", **options
    )


def _head_by_head(attend: Callable[..., Array], *arrays: Array) -> Array:
    """Share a pattern of dropout: under ``vmap``, each head is its call's first."""
    q, k, v, bias, mask = arrays
    group = q.shape[-2] // k.shape[-2]

    def by_group(x: Array) -> Array:
        sizes = (-1, group) if x.shape[-3] == q.shape[-2] else (-1, 1)
        return x.reshape(*x.shape[:-3], *sizes, *x.shape[-2:])

    def mapped(*arrays: Array) -> Array:
        if arrays[0].ndim == 2:
            return attend(*arrays)
        axes = [
            None if x is None or (i and len(x) == 1) else 0
            for i, x in enumerate(arrays)
        ]
        shared = [
            x[0] if x is not None and a is None else x
            for x, a in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(mapped, axes)(*shared)

    arrays = *(x.swapaxes(-3, -2) for x in (q, k, v)), bias, mask
    out = mapped(*(None if x is None else by_group(x) for x in arrays))
    return out.reshape(*q.shape[:-3], -1, *out.shape[-2:]).swapaxes(-3, -2)
