"""From ``q . k`` to logits: the rules that forward, backward and indexer share."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import FMIN, FMIN_STEP, INF, fill, where
from portakern_nki.kernels.spans import Spans, span_of
from portakern_nki.kernels.tanh import scaled_tanh
from portakern_nki.kernels.tiles import (
    Tensor,
    Tile,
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


class Settings(NamedTuple):
    """Attention's compile-time constants. Entry points take them as a plain tuple."""

    spans: Spans
    scale: float
    softcap: float | None
    mask_floor: float  # a mask hides a key at this value and below; 0 if boolean
    seq_major: bool
    unrounded: bool


class Rules(NamedTuple):
    """The tensors that decide a call's logits. Entry points take them one by one.

    `bounds` holds each query's first key, and the one after its last. `alibi` holds its
    position, as the sum of two numbers, and minus its slope.
    """

    bounds: Tensor  # (batch|1, 1, q_len, 2)
    mask: Tensor | None  # (batch|1, q_heads|1, q_len|1, kv_len|1)
    bias: Tensor | None  # likewise
    alibi: Tensor | None  # (batch|1, q_heads, q_len, 3)


class Queries:
    """A tile of one head's queries, and what decides their logits.

    Their ranges and positions are loaded once, when they are first needed.
    """

    def __init__(
        self, rules: Rules, spans: Spans, batch: int, head: int, rows: slice
    ) -> None:
        self.rows, self.span = rows, span_of(spans, rows)
        self.rules = Rules(
            *(None if x is None else plane(x, batch, head) for x in rules)
        )
        # range_select hides with FMIN in one instruction, but a bias may hold that.
        self.hidden_logit = FMIN if rules.bias is None else -INF
        self.lowest_logit = FMIN + FMIN_STEP if rules.bias is None else FMIN

    @cached_property
    def bounds(self) -> Tile:
        return load(self.rules.bounds[self.rows])

    @cached_property
    def alibi(self) -> Tile | None:
        return None if self.rules.alibi is None else load(self.rules.alibi[self.rows])


def require_trn2() -> None:
    generation = nisa.get_nc_version()
    assert generation != nisa.nc_version.gen2, "this kernel needs Trn2 or later"


def write_logits(
    dst: Tile,
    row_max: Tile | None,
    q_t: Sequence[Tile],
    k_t: Sequence[Tile],
    queries: Queries,
    keys: slice,
    settings: Settings,
) -> Tile | None:
    """Score a tile of queries against a tile of keys, both given transposed.

    Hidden keys get the queries' `hidden_logit`. Return the tanh of capped scores.
    """
    dots, tanh = product(q_t, k_t), None
    mask, bias = load_addends(queries, keys)
    extras = settings.softcap, mask, bias, queries.alibi
    plain = queries.span.is_inner(keys) and all(x is None for x in extras)
    if plain and row_max is not None:
        nisa.tensor_scalar_reduce(
            dst=dst,
            data=dots,
            op0=nl.multiply,
            operand0=settings.scale,
            reduce_op=nl.maximum,
            reduce_res=row_max,
        )
        return None

    if settings.softcap is None:
        combine(dots, nl.multiply, settings.scale, dst)
    else:
        tanh = scaled_tanh(dots, settings.scale / settings.softcap)
        combine(tanh, nl.multiply, settings.softcap, dst)
    if mask is not None and settings.mask_floor < 0:
        update(dst, nl.add, mask)
    if bias is not None:
        update(dst, nl.add, bias)
    if queries.alibi is not None:
        _add_alibi(dst, queries.alibi, keys)

    if bias is None:
        if mask is not None:
            fill(dst, FMIN, where(mask, nl.less_equal, settings.mask_floor))
        hide_out_of_range(dst, queries, keys, row_max)
        return tanh
    visible = visible_pairs(queries, keys, mask, bias, settings.mask_floor)
    fill(dst, -INF, where(visible, nl.less, 1.0))
    if row_max is not None:
        reduce_last(dst, nl.maximum, row_max)
    return tanh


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
        for x in (queries.rules.mask, queries.rules.bias)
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
    queries: Queries,
    keys: slice,
    mask: Tile | None,
    bias: Tile | None,
    floor: float,
    row_max: Tile | None = None,
) -> Tile:
    """Give 1 where a query sees a key, and less elsewhere."""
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
    hide_out_of_range(visible, queries, keys, row_max)
    return visible


def hide_out_of_range(
    scores: Tile, queries: Queries, keys: slice, row_max: Tile | None = None
) -> None:
    """Fill with FMIN outside each query's range, and find row maxima if asked."""
    if queries.span.is_inner(keys):
        if row_max is not None:
            reduce_last(scores, nl.maximum, row_max)
        return
    nisa.range_select(
        dst=scores,
        on_true_tile=scores,
        comp_op0=nl.greater_equal,
        bound0=queries.bounds[:, 0:1],
        comp_op1=nl.less,
        bound1=queries.bounds[:, 1:2],
        range_start=keys.start,
        on_false_value=FMIN,
        reduce_res=row_max,
    )
