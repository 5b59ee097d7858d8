"""Local attention on grids and among points, beside PyTorch's gathers and SDPA.

Indices and masks are made beforehand, as a model would make them once.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import portakern as pk
from benches.duels.base import Duel, Side, Sides
from benches.duels.steps import Attend, Step, formula
from benches.harness.workload import Array, Workload

_TILE_SIDES = {2: 8, 3: 4}  # by the grid's rank
_REACH = 500  # rows from a point to its furthest neighbour
_CHUNK_BYTES = 4 << 20  # of gathered keys. They stay in cache, and need no fresh pages.


def tiles(grid: Sequence[int], kernel_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """List each tile's queries and the keys of its halo, and mask their pairs."""
    side = _TILE_SIDES[len(grid)]
    queries = keys = torch.zeros(1, 1, dtype=torch.int64)
    seen = torch.ones(1, 1, 1, dtype=torch.bool)
    for length in grid:
        own, width = torch.arange(length).view(-1, side), side + kernel_size - 1
        starts = (own - kernel_size // 2).clamp(0, length - kernel_size)
        halo = starts[:, :1].clamp(max=length - width) + torch.arange(width)
        slots = halo[:, None] - starts[..., None]
        queries, keys = _nest(queries, own, length), _nest(keys, halo, length)
        seen = torch.kron(seen, (slots >= 0) & (slots < kernel_size))
    return queries, keys, torch.where(seen, 0.0, -torch.inf)[:, None]


def _nest(outer: Tensor, inner: Tensor, length: int) -> Tensor:
    tokens = outer[:, None, :, None] * length + inner[None, :, None, :]
    return tokens.flatten(2).flatten(0, 1)


def _gather(x: Tensor, lists: Tensor) -> Tensor:
    """Make each list a batch row. It is quickest where a token's heads lie together."""
    rows = x.squeeze(0).transpose(0, 1).flatten(1).index_select(0, lists.flatten())
    return rows.view(*lists.shape, x.shape[1], -1).transpose(1, 2)


def _gathered_sdpa(
    keys: Tensor, mask: Tensor | None, chunk: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Attend each batch row of `q` to its list. Return (tokens, heads, dim)."""
    outs = []
    # Splitting into one part would still cost a copy of dq.
    for number, part in enumerate(torch.split(q, chunk) if chunk < len(q) else [q]):
        rows = slice(number * chunk, (number + 1) * chunk)
        lists = keys[rows]
        added = None if mask is None else mask[rows]
        arrays = part, _gather(k, lists), _gather(v, lists), added
        outs.append(scaled_dot_product_attention(*arrays).transpose(1, 2).flatten(0, 1))
    return torch.cat(outs) if len(outs) > 1 else outs[0]


def _on_tiles(queries: Tensor, keys: Tensor, mask: Tensor, chunk: int) -> Attend:
    back = queries.flatten().argsort()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = _gathered_sdpa(keys, mask, chunk, _gather(q, queries), k, v)
        return out.flatten(1).index_select(0, back).view(1, *out.shape).transpose(1, 2)

    return attend


def _on_points(keys: Tensor, chunk: int) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = _gathered_sdpa(keys, None, chunk, q.transpose(0, 2), k, v)
        return out.unsqueeze(0).transpose(1, 2)

    return attend


def _chunks(work: Workload, name: str, keys: Tensor) -> dict[str, int]:
    """Say how many lists each yardstick gathers at a time."""
    # In training, each chunk would make gradients for all of k and v.
    if work.is_backward:
        return {name: len(keys)}
    list_bytes = keys.shape[1] * work.kv_heads * work.dim * 4
    return {name: len(keys), f"{name}, in chunks": -(-_CHUNK_BYTES // list_bytes)}


def _sides(
    work: Workload, backend: str, indices: Array, yardsticks: dict[str, Attend]
) -> Sides:
    step, lists = Step.of(work), torch.from_numpy(indices)
    theirs = step.with_tokens_first()

    def plain(rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        listed = lists[rows]
        return formula(q[..., None, :], k[:, :, listed], v[:, :, listed]).squeeze(-2)

    ours = partial(pk.sparse_attention, indices=lists, backend=backend)
    return Sides(
        Side.of(partial(step.run, ours)),
        {name: Side.of(partial(theirs.run, f)) for name, f in yardsticks.items()},
        partial(step.exact_in_chunks, plain),
    )


def _grid(work: Workload, backend: str) -> Sides:
    queries, keys, mask = tiles(work.grid, work.kernel_size)
    chunks = _chunks(work, "SDPA on tiles", keys)
    yardsticks = {name: _on_tiles(queries, keys, mask, n) for name, n in chunks.items()}
    indices = pk.neighborhood_indices(work.grid, work.kernel_size)
    return _sides(work, backend, indices, yardsticks)


def nearby(points: int, count: int) -> Array:
    """Give each point `count` different neighbours from the rows around its own."""
    rng = np.random.default_rng(0)
    spans = ((max(i - _REACH, 0), min(i + _REACH + 1, points)) for i in range(points))
    picks = [low + rng.choice(high - low, count, replace=False) for low, high in spans]
    return np.array(picks, np.int32)


def shuffled(indices: Array) -> Array:
    """Return the same graph with its points in a random order."""
    order = np.random.default_rng(1).permutation(len(indices))
    return np.argsort(order).astype(indices.dtype)[indices[order]]


def _points(work: Workload, backend: str, shuffle: bool = False) -> Sides:
    indices = nearby(work.q_len, work.top_k)
    indices = shuffled(indices) if shuffle else indices
    keys = torch.from_numpy(indices).long()
    chunks = _chunks(work, "index_select, then SDPA", keys)
    yardsticks = {name: _on_points(keys, n) for name, n in chunks.items()}
    return _sides(work, backend, indices, yardsticks)


def _on(grid: tuple[int, ...], size: int, heads: int, dim: int, call: str) -> Workload:
    shape = 1, heads, heads, math.prod(grid), math.prod(grid), dim
    return Workload(call, *shape, grid=grid, kernel_size=size)


_FORWARD, _TRAIN = "sparse_attention", "sparse_attention_backward"
_POINTS = Workload(_TRAIN, 1, 4, 4, 30_000, 30_000, 32, top_k=16)

DUELS = [
    Duel("13 x 13 neighbourhood", _on((64, 64), 13, 8, 64, _FORWARD), _grid, 3),
    Duel("7 x 7 neighbourhood, train", _on((128, 128), 7, 4, 32, _TRAIN), _grid, 2.5),
    Duel("5 x 5 x 5 neighbourhood, train", _on((16, 32, 32), 5, 4, 32, _TRAIN), _grid),
    Duel("16 neighbours, train", _POINTS, _points, 5),
    Duel("16 neighbours, shuffled, train", _POINTS, partial(_points, shuffle=True)),
]
