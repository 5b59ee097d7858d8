"""Attention's gradients: a tile of keys stays on the chip while the queries pass.

One core does all the work of a key head and its group, so it can sum ``dq`` in HBM
in a fixed order, and each tile of probabilities is computed only once.
"""

from collections.abc import Sequence
from itertools import product as each
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.cores import Work
from portakern_nki.kernels.pair_sums import PairSums, Team, form_teams
from portakern_nki.kernels.scoring import (
    Queries,
    Rules,
    Settings,
    require_trn2,
    write_logits,
)
from portakern_nki.kernels.selection import fill, keep_rows, where
from portakern_nki.kernels.spans import KEY_TILE, span_of
from portakern_nki.kernels.stacks import load_stack, transpose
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
    length,
    load,
    operand_dtype,
    plane,
    product,
    reduce_last,
    update,
)


class _QueryTile(NamedTuple):
    """Views of HBM, since only one such tile is on the chip at a time."""

    member: int  # which of the group's heads
    at: tuple[int, int, slice]  # batch row, head and rows
    q: Tensor
    dout: Tensor
    lse: Tensor
    seeing: Tensor | None
    delta: Tensor  # sum(dout * out) - dlse
    dq_sum: Tensor  # float32, and not yet scaled


class _KeyTile:
    """Keys and values in the layouts that the products need, and their gradients."""

    def __init__(
        self, k: Tensor, v: Tensor, seen: Tensor | None, keys: slice, dtype: DType
    ) -> None:
        self.keys, self.dtype = keys, dtype
        self.seen = None if seen is None else seen[keys]
        self.k = load_stack(k[keys], dtype, self.seen)
        self.k_t = transpose(self.k)
        self.v_t = transpose(load_stack(v[keys], dtype, self.seen))
        self.dk = [full(tile.shape, 0.0) for tile in self.k]
        self.dv = [full((tile.shape[0], v.shape[1]), 0.0) for tile in self.k]

    def store(self, dst: Tensor, sums: Sequence[Tile], scale: float) -> None:
        for part, tile in zip(blocks(length(self.keys), PARTITIONS), sums, strict=True):
            flags = None if self.seen is None else self.seen[part]
            _store(dst[self.keys][part], tile, scale, flags)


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
    seeing: Tensor | None,
    seen: Tensor | None,
) -> tuple[Tensor, ...]:
    """Return ``(dq, dk, dv)``, laid out like `q`, `k` and `v`.

    With `addend_shape`, a fourth result is the logits' gradient: see `form_teams`.
    """
    require_trn2()
    rules, settings = Rules(bounds, mask, bias, alibi), Settings(*constants)
    dtype = operand_dtype(q, k, dout)
    stored = {"dq": q, "dk": k, "dv": v}
    q, k, v, out, dout = (
        heads_first(x, settings.seq_major) for x in (q, k, v, out, dout)
    )
    batches, q_heads, q_len, head_dim = q.shape
    kv_heads, group = k.shape[1], q_heads // k.shape[1]
    tasks = list(each(range(batches), range(kv_heads)))
    teams = [Team([task]) for task in tasks]
    if addend_shape is not None:
        addend_shape, teams = form_teams(tasks, group, addend_shape)
    work = Work(teams)
    dq, dk, dv = (
        heads_first(
            work.result(name, x.shape, nl.float32 if settings.unrounded else x.dtype),
            settings.seq_major,
        )
        for name, x in stored.items()
    )
    daddend = None if addend_shape is None else work.result("daddend", addend_shape)
    deltas = nl.ndarray((group, q_len, 1), nl.float32, buffer=nl.private_hbm)
    dq_sums = nl.ndarray((group, q_len, head_dim), nl.float32, buffer=nl.private_hbm)

    def differentiate(batch: int, kv_head: int, sums: PairSums | None) -> None:
        tiles = []
        for member, rows in each(range(group), blocks(q_len, PARTITIONS)):
            head = kv_head * group + member
            at = batch, head, rows
            tile = _QueryTile(
                member,
                at,
                q=q[at],
                dout=dout[at],
                lse=lse[at],
                seeing=None if seeing is None else plane(seeing, batch, head)[rows],
                delta=deltas[member, rows],
                dq_sum=dq_sums[member, rows],
            )
            _prepare(tile, out[at], None if dlse is None else dlse[at])
            tiles.append(tile)
        cache = batch, kv_head
        flags = None if seen is None else plane(seen, *cache)
        for keys in blocks(k.shape[2], KEY_TILE):
            resident = _KeyTile(k[cache], v[cache], flags, keys, dtype)
            for tile in tiles:
                if span_of(settings.spans, tile.at[2]).visits(keys):
                    _accumulate(tile, resident, sums, rules, settings)
            resident.store(dk[cache], resident.dk, settings.scale)
            resident.store(dv[cache], resident.dv, 1.0)
        for tile in tiles:
            _store(dq[tile.at], load(tile.dq_sum), settings.scale, tile.seeing)

    for team in work.own:
        sums = None if daddend is None else PairSums(daddend[team.place])
        for task in team.tasks:
            differentiate(*task, sums)
        if sums is not None:
            sums.finish()
    return work.finish()


def _prepare(tile: _QueryTile, out: Tensor, dlse: Tensor | None) -> None:
    delta = reduce_last(combine(load(tile.dout), nl.multiply, load(out)), nl.add)
    if dlse is not None:
        update(delta, nl.subtract, load(dlse))
    nisa.dma_copy(dst=tile.delta, src=keep_rows(delta, _flags(tile.seeing)))
    nisa.dma_copy(dst=tile.dq_sum, src=full(tile.dq_sum.shape, 0.0))


def _accumulate(
    tile: _QueryTile,
    resident: _KeyTile,
    sums: PairSums | None,
    rules: Rules,
    settings: Settings,
) -> None:
    dtype, keys, seeing = resident.dtype, resident.keys, _flags(tile.seeing)
    q, dout = (keep_rows(load(x, dtype), seeing) for x in (tile.q, tile.dout))
    queries = Queries(rules, settings.spans, *tile.at)
    p = empty((q.shape[0], length(keys)))
    tanh = write_logits(p, None, transpose([q]), resident.k_t, queries, keys, settings)
    hidden = None if sums is None else where(p, nl.less_equal, queries.hidden_logit)
    _exponentiate(p, keep_rows(load(tile.lse), seeing))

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
        fill(ds, 0.0, hidden)  # A weight of 0 does not cancel a NaN.
        sums.add(tile.member, queries.rows, keys, ds)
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


def _store(dst: Tensor, acc: Tile, scale: float, flags: Tensor | None) -> None:
    update(acc, nl.multiply, scale)
    nisa.dma_copy(dst=dst, src=keep_rows(acc, _flags(flags)))


def _flags(flags: Tensor | None) -> Tile | None:
    return None if flags is None else load(flags)
