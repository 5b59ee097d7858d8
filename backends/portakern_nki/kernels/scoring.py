"""From ``q . k`` to logits: the rules that forward, backward and indexer share."""

from collections.abc import Sequence
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import (
    FMIN,
    FMIN_STEP,
    INF,
    keep,
    where,
    where_above,
)
from portakern_nki.kernels.tanh import scaled_tanh
from portakern_nki.kernels.tiles import (
    BANK,
    PARTITIONS,
    Tensor,
    Tile,
    blocks,
    combine,
    empty,
    full,
    length,
    load,
    plane,
    product,
    reduce_last,
    scale_add,
    stretch,
    update,
)

KEY_TILE = BANK

Spans = tuple[tuple[int, int], ...]
"""For each tile of queries, the keys worth visiting, from the start of a key tile."""


class Settings(NamedTuple):
    """Attention's compile-time constants. Entry points take them as a plain tuple."""

    spans: Spans
    scale: float
    softcap: float | None
    mask_floor: float  # a mask hides a key at this value and below; 0 if boolean
    seq_major: bool
    unrounded: bool


class Queries(NamedTuple):
    """A tile of one head's queries, and what decides their logits."""

    rows: slice
    bounds: Tensor  # (rows, 2)
    mask: Tensor | None  # (q_len|1, kv_len|1)
    bias: Tensor | None  # likewise
    alibi: Tensor | None  # (rows, 3)

    # range_select hides with FMIN in one instruction, but a bias may hold that number.
    @property
    def hidden_logit(self) -> float:
        return FMIN if self.bias is None else -INF

    @property
    def lowest_logit(self) -> float:
        return FMIN + FMIN_STEP if self.bias is None else FMIN


class Rules(NamedTuple):
    """The tensors that decide a call's logits. Entry points take them one by one.

    `bounds` holds each query's first key, and the one after its last. `alibi` holds its
    position, as the sum of two numbers, and minus its slope.
    """

    bounds: Tensor  # (batch|1, 1, q_len, 2)
    mask: Tensor | None  # (batch|1, q_heads|1, q_len|1, kv_len|1)
    bias: Tensor | None  # likewise
    alibi: Tensor | None  # (batch|1, q_heads, q_len, 3)

    def locate(self, batch: int, head: int, rows: slice) -> Queries:
        mask, bias, alibi = (
            None if x is None else plane(x, batch, head)
            for x in (self.mask, self.bias, self.alibi)
        )
        bounds = plane(self.bounds, batch, head)[rows]
        return Queries(rows, bounds, mask, bias, None if alibi is None else alibi[rows])


class Logits(NamedTuple):
    values: Tile  # the queries' `hidden_logit` where hidden
    row_max: Tile
    tanh: Tile | None  # of the capped scores, for the backward pass


def require_trn2() -> None:
    generation = nisa.get_nc_version()
    assert generation != nisa.nc_version.gen2, "this kernel needs Trn2 or later"


def visits(spans: Spans, rows: slice, keys: slice) -> bool:
    start, stop = spans[rows.start // PARTITIONS]
    return bool(start < keys.stop and keys.start < stop)


def key_blocks(keys: slice) -> list[slice]:
    """Cut a key tile into the runs that fit the partitions."""
    return blocks(keys.stop, PARTITIONS, keys.start)


def logits(
    q_t: Sequence[Tile],
    k_t: Sequence[Tile],
    queries: Queries,
    keys: slice,
    settings: Settings,
) -> Logits:
    """Score a tile of queries against a tile of keys, both given transposed."""
    dots, tanh = product(q_t, k_t), None
    if settings.softcap is None:
        scores = combine(dots, nl.multiply, settings.scale)
    else:
        tanh = scaled_tanh(dots, settings.scale / settings.softcap)
        scores = combine(tanh, nl.multiply, settings.softcap)
    mask, bias = load_addends(queries, keys)
    if mask is not None and settings.mask_floor < 0:
        update(scores, nl.add, mask)
    if bias is not None:
        update(scores, nl.add, bias)
    if queries.alibi is not None:
        _add_alibi(scores, load(queries.alibi), keys)

    if bias is None:
        if mask is not None:
            keep(scores, where_above(mask, settings.mask_floor), otherwise=FMIN)
        return Logits(scores, hide_out_of_range(scores, queries.bounds, keys), tanh)
    visible, _ = visible_pairs(queries, keys, mask, bias, settings.mask_floor)
    keep(scores, where(visible, nl.equal, 1.0), otherwise=-INF)
    return Logits(scores, reduce_last(scores, nl.maximum), tanh)


def pairs_of(x: Tensor, rows: slice, keys: slice) -> Tensor:
    """Index ``(q_len|1, kv_len|1)``, and leave an axis that broadcasts at size 1."""
    return x[
        rows if x.shape[0] > 1 else slice(0, 1),
        keys if x.shape[1] > 1 else slice(0, 1),
    ]


def load_addends(queries: Queries, keys: slice) -> tuple[Tile | None, Tile | None]:
    """Load the mask and the bias, each as a whole tile of pairs."""
    rows, shape = queries.rows, (length(queries.rows), length(keys))
    mask, bias = (
        None if x is None else load(stretch(pairs_of(x, rows, keys), shape))
        for x in (queries.mask, queries.bias)
    )
    return mask, bias


def _add_alibi(scores: Tile, alibi: Tile, keys: slice) -> None:
    """The position's first part is a key's number, so its difference is exact."""
    distances = empty(scores.shape)
    nisa.iota(dst=distances, pattern=[[1, length(keys)]], offset=keys.start)
    nisa.tensor_scalar(
        dst=distances,
        data=distances,
        op0=nl.subtract,
        operand0=alibi[:, 0:1],
        op1=nl.subtract,
        operand1=alibi[:, 1:2],
    )
    nisa.scalar_tensor_tensor(
        dst=distances,
        data=distances,
        op0=nl.multiply,
        operand0=-1.0,
        op1=nl.maximum,
        operand1=distances,
    )
    scale_add(scores, distances, alibi[:, 2:3], scores)


def visible_pairs(
    queries: Queries, keys: slice, mask: Tile | None, bias: Tile | None, floor: float
) -> tuple[Tile, Tile]:
    """Give 1 where a query sees a key and less elsewhere, and each row's maximum."""
    if bias is None:
        visible = full((length(queries.rows), length(keys)), 1.0)
    else:
        visible = combine(bias, nl.not_equal, -INF)
    if mask is not None:
        # Of truth values, "masked < visible" is "visible and not masked".
        nisa.scalar_tensor_tensor(
            dst=visible,
            data=mask,
            op0=nl.less_equal,
            operand0=floor,
            op1=nl.less,
            operand1=visible,
        )
    return visible, hide_out_of_range(visible, queries.bounds, keys)


def hide_out_of_range(scores: Tile, bounds: Tensor, keys: slice) -> Tile:
    """Fill with FMIN outside each query's range, and return each row's maximum."""
    edges, row_max = load(bounds), empty((scores.shape[0], 1))
    nisa.range_select(
        dst=scores,
        on_true_tile=scores,
        comp_op0=nl.greater_equal,
        bound0=edges[:, 0:1],
        comp_op1=nl.less,
        bound1=edges[:, 1:2],
        range_start=keys.start,
        on_false_value=FMIN,
        reduce_res=row_max,
    )
    return row_max
