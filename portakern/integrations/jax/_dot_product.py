"""``jax.nn.dot_product_attention``, with JAX's meaning."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import dot_product_attention as original
from jax.typing import ArrayLike

from portakern._arguments.scalars import is_int
from portakern._contract.dtypes import FLOATS, Array
from portakern._ops.attention import attention
from portakern.integrations.jax._choice import is_ours, of_rank, without_empty_rows

_HIDDEN_SHARE = 0.7  # The original scores a hidden key this much of the lowest float32.


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """Stand in for ``jax.nn.dot_product_attention``.

    The arguments mean what they do there. So arrays are ``(batch, seq, heads, dim)``,
    and `is_causal` and `local_window_size` align at the top left. But a query that sees
    no key gets zeros. Calls that JAX runs better go to JAX: see :doc:`dropins`.

    Examples
    --------
    >>> from portakern.integrations.jax import dot_product_attention
    >>> q = k = v = np.ones((1, 512, 4, 32), np.float32)
    >>> dot_product_attention(q, k, v, is_causal=True).shape
    (1, 512, 4, 32)
    """
    shape = jnp.shape(query := jnp.asarray(query))
    q, k, v, bias, mask = (of_rank(x, 4) for x in (query, key, value, bias, mask))
    q_stops, stops = of_rank(query_seq_lengths, 0), of_rank(key_value_seq_lengths, 0)
    window: Any = local_window_size
    window = (window, window) if isinstance(window, int) else window
    if (
        implementation in (None, "xla")
        and _are_usual(q, k, v, bias, mask, window, q_stops, stops)
        and _is_one_number(scale)
        and is_ours(q, k, v, bias, mask)
    ):
        if bias is not None and bias.dtype.name not in FLOATS:
            bias = bias.astype(float)
        if isinstance(scale, jax.core.Tracer):
            q, scale = q.astype(jnp.promote_types(q.dtype, jnp.float32)) * scale, 1.0
        results = attention(
            *(q, k, v),
            causal=bool(is_causal),
            window=window,
            q_offset=0,
            key_range=(None, _key_stops(q, k, q_stops, stops)),
            mask=mask,
            bias=bias,
            scale=scale,
            return_lse=bool(return_residual),
            layout="bshd",
        )
        out, lse = results if return_residual else (results, None)
        out = out.astype(k.dtype).reshape(shape)
        return out if lse is None else (out, _residual(lse, k).reshape(shape[:-1]))

    # Older releases lack this parameter.
    asked: dict[str, Any] = {"return_residual": True} if return_residual else {}
    results = original(
        *(query, k, v, bias, mask),
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=q_stops,
        key_value_seq_lengths=stops,
        local_window_size=window,
        implementation=implementation,
        **asked,
    )
    if mask is None and stops is None and window is None:
        return results
    out, *residual = results if return_residual else (results,)
    masks = _masks(q.shape[1], k.shape[1], mask, is_causal, window, stops)
    out = without_empty_rows(out, *masks).reshape(shape)
    return (out, *residual) if residual else out


def _are_usual(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, window: Any, *lengths: Array
) -> bool:
    if q.ndim != 4 or k.shape != v.shape or (mask is not None and mask.dtype != bool):
        return False
    if any(
        x is not None and (x.shape, x.dtype) != (q.shape[:1], "int32") for x in lengths
    ):
        return False
    if bias is not None and jnp.iscomplexobj(bias):
        return False
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    return window is None or (is_pair and all(is_int(x) and x >= 0 for x in window))


def _is_one_number(scale: Any) -> bool:
    """The original also takes an array that broadcasts to the scores."""
    if scale is None or isinstance(scale, jax.core.Tracer):
        return scale is None or scale.ndim == 0
    x = np.asarray(scale)
    is_real = x.dtype.kind in "iu" or x.dtype.name in FLOATS
    return x.ndim == 0 and is_real and abs(float(x)) <= -FLOATS["float32"].lowest


def _key_stops(q: Array, k: Array, q_stops: Array, stops: Array) -> Array:
    """A query past its own length sees nothing."""
    stops = None if stops is None else stops[:, None]
    if q_stops is None:
        return stops
    is_real = jnp.arange(q.shape[1])[None] < q_stops[:, None]
    return jnp.where(is_real, k.shape[1] if stops is None else stops, 0)


def _residual(lse: Array, k: Array) -> Array:
    lse = jnp.where(lse == -jnp.inf, _HIDDEN_SHARE * FLOATS["float32"].lowest, lse)
    return jax.lax.stop_gradient(lse.swapaxes(1, 2).astype(k.dtype))


def _masks(
    q_len: int, kv_len: int, mask: Array, causal: bool, window: Any, stops: Array
) -> list[Array]:
    # They have one rank, since a program may forbid rank promotion.
    queries, keys = (
        of_rank(jnp.arange(q_len)[:, None], 4),
        of_rank(jnp.arange(kv_len), 4),
    )
    masks = [] if mask is None else [mask]
    if causal:
        masks.append(keys <= queries)
    if window is not None:
        masks += keys >= queries - window[0], keys <= queries + window[1]
    if stops is not None:
        masks.append(keys < stops[:, None, None, None])
    return masks
