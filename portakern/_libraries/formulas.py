"""Gradients that are written out as array code, for any framework.

Each is summed in the accumulation dtype and rounded once, and can be differentiated
again. An augmented assignment spares PyTorch a new array, so none may overwrite what an
earlier step saves for a second derivative.
"""

from collections.abc import Sequence
from functools import reduce
from math import inf, prod
from typing import Any

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array
from portakern._portable.softmax import head_column


def of_norm(xp: Any, x: Array, weight: Array, eps: float, dout: Array) -> Results:
    """Return the gradients of RMSNorm's input and weight. `dout` is already wide."""
    heads, _, dim = x.shape[-3:]
    across_heads = weight.shape[0] != dim
    channels = (-3, -1) if across_heads else (-1,)
    tokens = (*range(x.ndim - 3), -2) if across_heads else (*range(x.ndim - 1),)
    count = prod([x.shape[axis] for axis in channels])
    gain = xp.astype(weight, dout.dtype, copy=False)
    gain = xp.reshape(gain, (heads, 1, dim)) if across_heads else gain

    normed = xp.astype(x, dout.dtype, copy=False)
    squares = xp.sum(normed * normed, axis=channels, keepdims=True)
    inverse_rms = 1 / xp.sqrt(squares / count + eps)
    normed = normed * inverse_rms
    products = dout * normed
    dweight = xp.reshape(xp.sum(products, axis=tokens), weight.shape)
    products *= gain
    along = xp.sum(products, axis=channels, keepdims=True) / count
    del products
    dx = dout * gain
    dx -= normed * along
    dx *= inverse_rms
    return _like(xp, dx, x), _like(xp, dweight, weight)


def of_sinks(
    xp: Any, sinks: Array, results: Results, rest: Array | None, douts: Results
) -> Array:
    (out, lse), (dout, dlse) = results, douts
    out, dout = _like(xp, out, lse), _like(xp, dout, lse)
    # The row of a query that sees no key may be padding, with any dout.
    dout = xp.where((out == 0) & ~xp.isfinite(dout), 0.0, dout)
    delta = xp.sum(dout * out, axis=-1) - dlse
    logs = sinks[:, None] - xp.where(lse == -inf, 0.0, lse)
    shares = xp.exp(logs if rest is None else logs - rest)
    return -xp.sum(shares * delta, axis=(*range(lse.ndim - 2), -1))


class Shares:
    """What each part of a merge, and then the sink, has of the softmax.

    They come from the parts' ``lse``: the merged one may be too large to hold their
    sum. All that is held here keeps a last axis.
    """

    def __init__(self, xp: Any, lses: Sequence[Array], sinks: Array | None) -> None:
        self.xp, logits = xp, [lse[..., None] for lse in lses]
        self.unseeing = reduce(xp.maximum, logits) == -inf
        logits += [] if sinks is None else [head_column(sinks)]
        self.empty = [logit == -inf for logit in logits]
        highest = reduce(xp.maximum, logits)
        origin = xp.where(highest == -inf, 0.0, highest)
        weights = [xp.exp(logit - origin) for logit in logits]
        total = xp.where(highest == -inf, 1.0, sum(weights))
        self.shares = [weight / total for weight in weights]

    def kept(self, part: int, array: Array) -> Array:
        """Widen a part's rows, and zero those that saw no key: they may hold NaN."""
        wide = _like(self.xp, array, self.shares[0])
        return self.xp.where(self.empty[part], 0.0, wide)


def of_merge(
    xp: Any, outs: Results, lses: Results, sinks: Array | None, douts: Results
) -> Results:
    """Return the gradients of a merge's outs, then of its lses, then of its sinks."""
    parts = Shares(xp, lses, sinks)
    shares, dlse = parts.shares, douts[1][..., None]
    dout = xp.where(parts.unseeing, 0.0, _like(xp, douts[0], dlse))
    products = [
        xp.sum(dout * parts.kept(i, out), axis=-1, keepdims=True)
        for i, out in enumerate(outs)
    ]
    common = dlse - sum([shares[i] * x for i, x in enumerate(products)])
    gradients = [_like(xp, dout * shares[i], out) for i, out in enumerate(outs)]
    for i, product in enumerate(products):
        gradients.append(parts.kept(i, shares[i] * (product + common))[..., 0])
    if sinks is not None:
        dsinks = parts.kept(-1, shares[-1] * common)
        gradients.append(xp.sum(dsinks, axis=(*range(dout.ndim - 3), -2, -1)))
    return tuple(gradients)


def merge_tangents(
    xp: Any, outs: Results, lses: Results, sinks: Array | None, tangents: Any
) -> Results:
    """Return the tangents of a merge's results. Its transpose is `of_merge`."""
    parts, (douts, dlses, dsinks) = Shares(xp, lses, sinks), tangents
    shares, dlogits = parts.shares, [dlse[..., None] for dlse in dlses]
    dlogits += [] if sinks is None else [head_column(dsinks)]
    dlogits = [parts.kept(i, x) for i, x in enumerate(dlogits)]
    dlse: Array = sum([share * x for share, x in zip(shares, dlogits, strict=True)])
    dout = sum(
        shares[i] * parts.kept(i, douts[i])
        + shares[i] * (dlogits[i] - dlse) * parts.kept(i, out)
        for i, out in enumerate(outs)
    )
    return _like(xp, xp.where(parts.unseeing, 0.0, dout), outs[0]), dlse[..., 0]


def _like(xp: Any, array: Array, other: Array) -> Array:
    return xp.astype(array, other.dtype, copy=False)
