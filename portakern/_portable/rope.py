"""RoPE, with an optional RMSNorm before it."""

from math import nan

from portakern._contract.calls import Results, RopeCall
from portakern._contract.dtypes import Array
from portakern._contract.key_range import count_from
from portakern._portable.blocks import Workspace, fitting, runs, take


def run(call: RopeCall) -> Results:
    if call.offsets is not None:
        xp, seq, rows = Workspace(call.q).xp, call.q.shape[2], call.cos.shape[1]
        positions = count_from(xp, call.offsets[:, None], call.offset, seq, rows)
        call = call._replace(positions=positions)
    return tuple(_rope(call, x, weight) for x, weight, _ in call.parts)


def _rope(call: RopeCall, x: Array, weight: Array | None) -> Array:
    space = Workspace(x)
    batch, heads, seq, dim = x.shape

    def rotate_block(rows: slice, tokens: slice) -> Results:
        block = space.widen(take(x, rows, slice(None), tokens))
        if weight is not None:
            block = _normalise(space, block, space.widen(weight), call.eps or 0.0)
        cos, sin = (_rows(space, call, t, rows, tokens) for t in (call.cos, call.sin))
        sin = -sin if call.inverse else sin
        return (space.narrow(_rotate(space, block, cos, sin, call.interleaved), x),)

    token_runs = runs(seq, fitting(heads * dim))
    parts = (
        space.join((rotate_block(rows, tokens) for tokens in token_runs), axis=2)
        for rows in runs(batch, fitting(heads * seq * dim))
    )
    return space.join(parts, axis=0)[0]


def _normalise(space: Workspace, x: Array, weight: Array, eps: float) -> Array:
    xp = space.xp
    _, heads, _, dim = x.shape
    across_heads = weight.shape[0] != dim
    if across_heads:
        weight = xp.reshape(weight, (heads, 1, dim))
    squares = xp.sum(x * x, axis=(1, 3) if across_heads else 3, keepdims=True)
    return x / xp.sqrt(squares / (heads * dim if across_heads else dim) + eps) * weight


def _rows(
    space: Workspace, call: RopeCall, table: Array, rows: slice, tokens: slice
) -> Array:
    """Look up each token's table row, shaped to broadcast over heads."""
    xp = space.xp
    table = take(table, rows)
    if call.positions is None:
        picked = table[:, call.offset + tokens.start : call.offset + tokens.stop, :]
        return space.widen(picked)[:, None, ...]
    positions = take(call.positions, rows, tokens)
    shape = (*positions.shape, table.shape[2])
    if 0 in table.shape or 0 in shape:
        return space.full(shape, nan)[:, None, ...]
    outside = (positions < 0) | (positions >= table.shape[1])
    safe = xp.reshape(xp.where(outside, 0, positions), (-1,))
    picked = xp.reshape(xp.take(table[0, ...], safe, axis=0), shape)
    return xp.where(outside[..., None], nan, space.widen(picked))[:, None, ...]


def _rotate(
    space: Workspace, x: Array, cos: Array, sin: Array, interleaved: bool
) -> Array:
    xp = space.xp
    half = cos.shape[-1]
    if half == 0:
        return x * 1
    if interleaved:
        a, b = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
    pairs = xp.stack(
        [a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2
    )
    rotated = xp.reshape(pairs, (*x.shape[:-1], 2 * half))
    if 2 * half == x.shape[-1]:
        return rotated
    return xp.concat([rotated, x[..., 2 * half :]], axis=-1)
