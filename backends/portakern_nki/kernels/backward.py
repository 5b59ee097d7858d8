"""Attention's gradients: a tile of keys stays on the chip while the queries pass.

One core does all the work of a key head and its group, so it can sum ``dq`` in HBM
in a fixed order, and each tile of probabilities is computed only once.
"""

from collections.abc import Sequence
from itertools import product as each
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.pair_sums import PairSums, Team, form_teams
from portakern_nki.kernels.scoring import (
    KEY_TILE,
    Queries,
    Rules,
    Settings,
    key_blocks,
    logits,
    require_trn2,
    visits,
)
from portakern_nki.kernels.selection import keep, keep_rows, load_rows, where_above
from portakern_nki.kernels.tiles import (
    PARTITIONS,
    DType,
    Tensor,
    Tile,
    add_product,
    blocks,
    combine,
    copy,
    empty,
    full,
    heads_first,
    load,
    operand_dtype,
    own_share,
    plane,
    product,
    reduce_last,
    result_tensor,
    transpose,
    update,
)


class _QueryTile(NamedTuple):
    """Views of HBM, since only one such tile is on the chip at a time."""

    member: int  # which of the group's heads
    queries: Queries
    q: Tensor
    dout: Tensor
    lse: Tensor
    seeing: Tensor
    delta: Tensor  # sum(dout * out) - dlse
    dq_sum: Tensor  # float32, and not yet scaled


class _KeyTile:
    """Keys and values in the layouts that the products need, and their gradients."""

    def __init__(
        self, k: Tensor, v: Tensor, seen: Tensor, keys: slice, dtype: DType
    ) -> None:
        self.keys, self.dtype = keys, dtype
        self.seen = [load(seen[part]) for part in key_blocks(keys)]
        self.k = self._load(k)
        self.k_t, self.v_t = transpose(self.k), transpose(self._load(v))
        self.dk = [full((flags.shape[0], k.shape[1]), 0.0) for flags in self.seen]
        self.dv = [full((flags.shape[0], v.shape[1]), 0.0) for flags in self.seen]

    def _load(self, src: Tensor) -> list[Tile]:
        parts = zip(key_blocks(self.keys), self.seen, strict=True)
        return [load_rows(src[part], flags, self.dtype) for part, flags in parts]

    def store(self, dst: Tensor, sums: Sequence[Tile], scale: float) -> None:
        for part, flags, tile in zip(
            key_blocks(self.keys), self.seen, sums, strict=True
        ):
            _store(dst[part], tile, scale, flags)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,  # (batch, q_heads, q_len, 1), or 2 with its rest; never -inf
    dlse: Tensor | None,
    addend_shape: tuple[int, ...] | None,
    bounds: Tensor,  # these seven as in the forward kernel
    mask: Tensor | None,
    bias: Tensor | None,
    alibi: Tensor | None,
    constants: tuple[Any, ...],
    seeing: Tensor,
    seen: Tensor,
) -> tuple[Tensor, ...]:
    """Return ``(dq, dk, dv)``, laid out like `q`, `k` and `v`.

    With `addend_shape`, a fourth result is the logits' gradient: see `form_teams`.
    """
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    dtype = operand_dtype(q, k, dout)
    results = tuple(
        result_tensor(x.shape, nl.float32 if settings.unrounded else x.dtype)
        for x in (q, k, v)
    )
    q, k, v, out, dout, dq, dk, dv = (
        heads_first(x, settings.seq_major) for x in (q, k, v, out, dout, *results)
    )
    batches, q_heads, q_len, head_dim = q.shape
    kv_heads, group = k.shape[1], q_heads // k.shape[1]
    deltas = nl.ndarray((group, q_len, 1), nl.float32, buffer=nl.private_hbm)
    dq_sums = nl.ndarray((group, q_len, head_dim), nl.float32, buffer=nl.private_hbm)

    def differentiate(batch: int, kv_head: int, sums: PairSums | None) -> None:
        tiles, places = [], []
        for member, rows in each(range(group), blocks(q_len, PARTITIONS)):
            head = kv_head * group + member
            at = batch, head, rows
            tile = _QueryTile(
                member,
                rules.locate(*at),
                q=q[at],
                dout=dout[at],
                lse=lse[at],
                seeing=plane(seeing, batch, head)[rows],
                delta=deltas[member, rows],
                dq_sum=dq_sums[member, rows],
            )
            _prepare(tile, out[at], None if dlse is None else dlse[at])
            tiles.append(tile)
            places.append(dq[at])
        cache = batch, kv_head
        for keys in blocks(k.shape[2], KEY_TILE):
            resident = _KeyTile(k[cache], v[cache], plane(seen, *cache), keys, dtype)
            for tile in tiles:
                if visits(settings.spans, tile.queries.rows, keys):
                    _accumulate(tile, resident, sums, settings)
            resident.store(dk[cache], resident.dk, settings.scale)
            resident.store(dv[cache], resident.dv, 1.0)
        for tile, place in zip(tiles, places, strict=True):
            _store(place, load(tile.dq_sum), settings.scale, load(tile.seeing))

    tasks = list(each(range(batches), range(kv_heads)))
    if addend_shape is None:
        teams = [Team([task]) for task in tasks]
    else:
        daddend, teams = form_teams(tasks, group, addend_shape)
        results += (daddend,)
    for team in own_share(teams):
        for task in team.tasks:
            differentiate(*task, team.sums)
        if team.sums is not None:
            team.sums.finish()
    return results


def _prepare(tile: _QueryTile, out: Tensor, dlse: Tensor | None) -> None:
    delta = reduce_last(combine(load(tile.dout), nl.multiply, load(out)), nl.add)
    if dlse is not None:
        update(delta, nl.subtract, load(dlse))
    nisa.dma_copy(dst=tile.delta, src=keep_rows(delta, load(tile.seeing)))
    nisa.dma_copy(dst=tile.dq_sum, src=full(tile.dq_sum.shape, 0.0))


def _accumulate(
    tile: _QueryTile, resident: _KeyTile, sums: PairSums | None, settings: Settings
) -> None:
    dtype, seeing = resident.dtype, load(tile.seeing)
    q, dout = load_rows(tile.q, seeing, dtype), load_rows(tile.dout, seeing, dtype)
    p, _, tanh = logits(
        transpose([q]), resident.k_t, tile.queries, resident.keys, settings
    )
    visible = None if sums is None else where_above(p, tile.queries.hidden_logit)
    _exponentiate(p, load_rows(tile.lse, seeing))

    ds = empty(p.shape)
    nisa.scalar_tensor_tensor(
        dst=ds,
        data=product(transpose([dout]), resident.v_t),
        op0=nl.subtract,
        operand0=load(tile.delta),
        op1=nl.multiply,
        operand1=p,
    )
    if sums is not None:
        keep(ds, visible)  # A weight of 0 does not cancel a NaN.
        sums.add(tile.member, tile.queries.rows, resident.keys, ds)
    if tanh is not None:
        update(tanh, nl.multiply, tanh)
        update(tanh, nl.multiply, ds)
        ds = combine(ds, nl.subtract, tanh)  # times softcap's derivative, 1 - tanh^2

    rounded_p = p if dtype == nl.float32 else copy(p, dtype)
    terms = [ds] if dtype == nl.float32 else _split(ds)
    for index, part in enumerate(blocks(p.shape[1], PARTITIONS)):
        add_product(resident.dv[index], [rounded_p[:, part]], [dout])
        add_product(resident.dk[index], [t[:, part] for t in terms], [q] * len(terms))
    dq = load(tile.dq_sum)
    ds_t = [strip for term in terms for strip in transpose([term])]
    add_product(dq, ds_t, resident.k * len(terms))
    nisa.dma_copy(dst=tile.dq_sum, src=dq)


def _exponentiate(values: Tile, lse: Tile) -> None:
    """Turn logits into weights. A rest goes last, since lse would absorb it."""
    update(lse, nl.multiply, -1.0)
    if lse.shape[1] == 2:
        update(values, nl.add, lse[:, 0:1])
        lse = lse[:, 1:2]
    nisa.activation(dst=values, op=nl.exp, data=values, bias=lse)


def _split(ds: Tile) -> list[Tile]:
    """Write float32 as a sum of two bfloat16 tiles, for half-precision products.

    A single bfloat16 tile would lose bits that dq needs, because its terms cancel.
    float16 has more bits, but could overflow.
    """
    high, low = copy(ds, nl.bfloat16), empty(ds.shape, nl.bfloat16)
    nisa.tensor_tensor(dst=low, data1=ds, data2=high, op=nl.subtract)
    return [high, low]


def _store(dst: Tensor, acc: Tile, scale: float, flags: Tile) -> None:
    update(acc, nl.multiply, scale)
    nisa.dma_copy(dst=dst, src=keep_rows(acc, flags))
