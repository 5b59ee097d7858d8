"""RoPE, alone or after an RMS norm.

A tile is ``(tokens, heads, dim)`` in float32, so either pairing is two plain slices
and all heads share one gather of table rows.
"""

from collections.abc import Sequence
from itertools import product as each
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import Work
from portakern_nki.kernels.selection import full_of_nan
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    combine,
    load,
    reduce_last,
    stretch,
    update,
)

# Channels of a token taken at once. It leaves room to load the next tile meanwhile.
TILE_WIDTH = 4096


class _Rotation(NamedTuple):
    cos: Tensor  # (rows, rotary_dim / 2)
    sin: Tensor
    rows: Tensor  # (batch|1, seq, 1), int32; past the table for a bad position
    interleaved: bool
    inverse: bool


def rope(
    x: Tensor,
    weight: Tensor | None,  # (1, 1, dim), or (1, heads, dim) to norm across heads
    cos: Tensor,
    sin: Tensor,
    rows: Tensor,
    interleaved: bool,
    inverse: bool,
    seq_major: bool,
    eps: float,
) -> tuple[Tensor, ...]:
    rotation = _Rotation(cos, sin, rows, interleaved, inverse)
    return _transform_all([("x", x, weight)], rotation, seq_major, eps)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    rows: Tensor,
    interleaved: bool,
    inverse: bool,
    seq_major: bool,
    eps: float,
) -> tuple[Tensor, ...]:
    rotation = _Rotation(cos, sin, rows, interleaved, inverse)
    parts = ("q", q, q_weight), ("k", k, k_weight)
    return _transform_all(parts, rotation, seq_major, eps)


def heads_at_once(dim: int, heads_in_a_norm: int) -> int:
    return max(TILE_WIDTH // dim, heads_in_a_norm)


def _transform_all(
    parts: Sequence[tuple[str, Tensor, Tensor | None]],  # names, arrays and weights
    rotation: _Rotation,
    seq_major: bool,
    eps: float,
) -> tuple[Tensor, ...]:
    shape = parts[0][1].shape
    tiles = blocks(shape[1 if seq_major else 2], PARTITIONS)
    work = Work(each(range(shape[0]), tiles))
    outs = [work.result(f"{name}_out", x.shape, x.dtype) for name, x, _ in parts]
    for (_, x, weight), out in zip(parts, outs, strict=True):
        x, out = (a if seq_major else a.permute((0, 2, 1, 3)) for a in (x, out))
        _transform(x, out, work.own, rotation, weight, eps)
    return work.finish()


def _transform(
    x: Tensor,  # (batch, seq, heads, dim)
    out: Tensor,
    tasks: Sequence[tuple[int, slice]],
    rotation: _Rotation,
    weight: Tensor | None,
    eps: float,
) -> None:
    _, seq, heads, dim = x.shape
    at_once = heads_at_once(dim, 1 if weight is None else weight.shape[1])
    if weight is not None:
        weight = load(stretch(weight, (min(seq, PARTITIONS), *weight.shape[1:])))

    for batch, tokens in tasks:
        batch_rows = rotation.rows[min(batch, rotation.rows.shape[0] - 1)]
        rows = load(batch_rows[tokens], nl.int32)
        cos, sin = _gather(rotation.cos, rows), _gather(rotation.sin, rows)
        if rotation.inverse:
            update(sin, nl.multiply, -1.0)
        for some in blocks(heads, at_once):
            tile = load(x[batch, tokens, some])
            if weight is not None:
                _normalise(tile, weight[: tile.shape[0]], eps)
            _rotate(tile, cos, sin, rotation.interleaved)
            nisa.dma_copy(dst=out[batch, tokens, some], src=tile)


def _gather(table: Tensor, rows: Tile) -> Tile:
    """Read table rows as ``(tokens, 1, pairs)``. An index past it gives NaN."""
    tile = full_of_nan((rows.shape[0], table.shape[1]))
    nisa.dma_copy(
        dst=tile, src=table.vector_select(0, rows), oob_mode=nisa.oob_mode.skip
    )
    return tile.expand_dim(1)


def _normalise(tile: Tile, weight: Tile, eps: float) -> None:
    _, heads, dim = weight.shape
    squares = reduce_last(combine(tile, nl.multiply, tile), nl.add)
    if heads > 1:
        squares = reduce_last(squares, nl.add)
    nisa.tensor_scalar(
        dst=squares,
        data=squares,
        op0=nl.multiply,
        operand0=1 / (heads * dim),
        op1=nl.add,
        operand1=eps,
    )
    # The Scalar engine's rsqrt is only good to 5e-3.
    nisa.tensor_scalar(
        dst=squares, data=squares, op0=nl.rsqrt, operand0=0.0, engine=nisa.engine.gpsimd
    )
    update(tile, nl.multiply, stretch(squares.expand_dim(2), tile.shape))
    update(tile, nl.multiply, stretch(weight, tile.shape))


def _rotate(tile: Tile, cos: Tile, sin: Tile, interleaved: bool) -> None:
    pairs = cos.shape[2]
    if interleaved:
        a, b = tile[:, :, 0 : 2 * pairs : 2], tile[:, :, 1 : 2 * pairs : 2]
    else:
        a, b = tile[:, :, :pairs], tile[:, :, pairs : 2 * pairs]
    cos, sin = stretch(cos, a.shape), stretch(sin, a.shape)
    a_sin, b_sin = combine(a, nl.multiply, sin), combine(b, nl.multiply, sin)
    update(a, nl.multiply, cos)
    update(a, nl.subtract, b_sin)
    update(b, nl.multiply, cos)
    update(b, nl.add, a_sin)
