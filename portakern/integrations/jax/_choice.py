"""Which calls portakern takes, and how the others get its rule for empty rows."""

from math import prod

import jax
import jax.numpy as jnp

from portakern._arguments.frame import broadcasts
from portakern._contract.dtypes import FLOATS, Array
from portakern._libraries.jax.adapter import LIBRARY
from portakern._libraries.jax.sharding import is_spread
from portakern.integrations._work import count_scores

# In scores. With fewer, a callback from XLA costs more than the kernel saves.
LEAST_WORK = 2**17
_NARROW = (
    64  # With wider heads, more of the time is in products, which XLA does as well.
)


def is_ours(q: Array, k: Array, v: Array, *addends: Array | None) -> bool:
    """Say whether to take a call in ``"bshd"``. Its original raises any errors."""
    if not (q.ndim == k.ndim == v.ndim >= 3 and q.shape[:-3] == k.shape[:-3]):
        return False
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        return False
    if not (q.dtype == k.dtype == v.dtype and q.dtype.name in FLOATS):
        return False
    *batch, q_len, heads, dim = q.shape
    kv_len, kv_heads, value_dim = v.shape[-3:]
    # Exported programs cannot hold a callback, and only they have symbolic sizes.
    if any(map(jax.export.is_symbolic_dim, (*q.shape, *v.shape))):
        return False
    if 0 in (q.size, v.size) or heads % kv_heads:
        return False
    scores = *batch, heads, q_len, kv_len
    given = [x for x in addends if x is not None]
    if not all(broadcasts(padded(x.shape, q.ndim), scores) for x in given):
        return False
    arrays = q, k, v, *given
    if LIBRARY.native_backend(q) != "numba" or any(map(is_spread, arrays)):
        return False
    # Outside a trace, the original runs one operation at a time, and is always slower.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    least = LEAST_WORK * (max(dim, value_dim, _NARROW) / _NARROW) ** 2
    return not is_traced or count_scores(prod(scores[:-2]), q_len, kv_len) >= least


def padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def of_rank(x: Array | None, rank: int) -> Array:
    """Convert what may be a list or a NumPy array, and give it leading axes."""
    if x is None:
        return None
    x = jnp.asarray(x)
    return x if x.ndim >= rank else x.reshape(padded(x.shape, rank))


def without_empty_rows(out: Array, *masks: Array) -> Array:
    """Give zeros to a query that sees no key, so that a call's size changes no result.

    The originals give it the mean of all values. Each mask broadcasts to the scores.
    """
    seen = masks[0]
    for mask in masks[1:]:
        seen = seen & mask
    sees = of_rank(seen, max(3, seen.ndim)).any(-1, keepdims=True).swapaxes(-3, -2)
    return jnp.where(sees, out, 0)
