"""Sizes that all operations plan with.

A plan depends on shapes alone, never on the number of threads: it fixes the order
of the additions, and so the bits of the result.
"""

from typing import NamedTuple

import numpy as np

from portakern._contract.calls import (
    AttentionCall,
    BackwardCall,
    KeyedCall,
    ListingCall,
    Scoring,
)
from portakern._contract.dropout import DRAWS, threshold
from portakern._contract.dtypes import FLOATS, Array, acc_dtype, dtype_name
from portakern._contract.lists import blocks_of
from portakern._contract.lse import COARSE, is_coarse
from portakern_numba.jobs import (
    CACHE_LINE,
    ITEMSIZE,
    RADIX_BITS,
    Dropping,
    Lists,
    Tiling,
)
from portakern_numba.target import TARGET

CORES = 64
"""Work is cut finely enough for this many cores, wherever that costs little."""
ENOUGH_TASKS = 2 * CORES
FEWEST_TASKS = 8
"""Work is cut into this many tasks even where that costs a few percent."""

KEY_STEP, _KEY_TILE = 48, 96  # A tile holds whole steps of keys.
_CACHE_SHARE = 128 << 10  # The bytes of second-level cache that one operand may fill.


class Precision(NamedTuple):
    """The accumulation dtype, and what follows from it."""

    acc_dtype: str
    itemsize: int
    lanes: int
    panel: int  # the columns of a register tile

    def pitch(self, width: int) -> int:
        """Pad a row to an odd number of cache lines, so that rows share no set."""
        line = CACHE_LINE // self.itemsize
        return (-(-width // line) | 1) * line

    def fitting(self, width: int, step: int, most: int) -> int:
        """Count the rows of this width that stay in cache, in whole steps."""
        return max(
            step, min(most, _CACHE_SHARE // (width * self.itemsize)) // step * step
        )


def precision_of(array: Array) -> Precision:
    dtype = acc_dtype(array)
    lanes = TARGET.lanes(dtype)
    return Precision(dtype, ITEMSIZE[dtype], lanes, lanes * TARGET.panel_vectors)


def keeps_digits(call: KeyedCall) -> bool:
    """Say whether a call asks for, or brings, a result more precise than its q."""
    if isinstance(call, BackwardCall):
        return call.unrounded or dtype_name(call.result) != dtype_name(call.q)
    return isinstance(call, AttentionCall) and call.unrounded


def pair_dtype(form: KeyedCall) -> str | None:
    """Return "bfloat16" if a call's tile products take it as it is, in pairs."""
    fits = dtype_name(form.q) == dtype_name(form.kv.k) == "bfloat16"
    fits = fits and not keeps_digits(form)  # Pairs would round the weights.
    return "bfloat16" if fits and TARGET.pair_product else None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size


def divisor(count: int, most: int) -> int:
    """Return the greatest divisor of `count` up to `most`, or else 1."""
    return next((n for n in range(min(count, most), 1, -1) if not count % n), 1)


def count_splits(tasks: int, most: int) -> int:
    """Split tasks, at most this many ways, until they keep `CORES` cores busy."""
    for splits in range(max(1, CORES // tasks), most):
        if tasks * splits >= 0.8 * round_up(tasks * splits, CORES):
            return splits
    return max(1, most)


def mask_floor(scoring: Scoring) -> float:
    if scoring.mask is None:
        return 0.0
    dtype = dtype_name(scoring.mask)
    return -float("inf") if dtype == "bool" else FLOATS[dtype].lowest


def any_coarse(lse: Array) -> bool:
    return not np.abs(lse).max() <= COARSE and bool(is_coarse(np, lse).any())


def has_extras(scoring: Scoring) -> bool:
    options = scoring.softcap, scoring.bias, scoring.alibi_slopes, scoring.dropout
    return any(option is not None for option in options)


def extra_scratch(rows: int, tile: int) -> dict[str, int]:
    """Size what the extras need, for the rows whose scores exist at once."""
    draws = rows * (tile + 2 * DRAWS)
    return {
        "bias": rows * tile,
        "alibi": 2 * rows,
        "draws": draws,
        "counters": 2 * rows,
    }


class Listing(NamedTuple):
    """The size of a sparse call's lists."""

    queries: int  # that share one
    slots: int
    keys: int  # that a slot stands for

    def scratch(self, splits: int = 1) -> dict[str, int]:
        """Size what `kernels.lists` needs for a share of the slots."""
        slots = ceil_div(self.slots, splits)
        sizes = slots * self.keys, 2 * slots, 1 << RADIX_BITS
        return dict(zip(("chosen", "unsorted", "buckets"), sizes, strict=True))


BLOCK_SIZES = "q_block", "k_block", "kv.kv_len"
"""The attributes of a call that `listing_of` takes."""


def listing_of(
    form: ListingCall, q_block: int | None, k_block: int | None, kv_len: int
) -> Listing:
    queries, keys = min(q_block or 1, form.q.shape[2]), min(k_block or 1, kv_len)
    return Listing(queries, form.indices.shape[3], keys)


def lists_of(call: ListingCall) -> Lists:
    return Lists(call.indices, *blocks_of(call))


def pair_scratch(keys: int, pitch: int) -> dict[str, int]:
    """Size what `kernels.operands.by_channel` needs."""
    return {"pairs": ceil_div(keys, 2) * pitch, "pairs_of": 2}


def dropping_of(dropout: float | None) -> Dropping | None:
    return Dropping(threshold(dropout), 1 / (1 - dropout)) if dropout else None


def plan_tiling(
    precision: Precision,
    head_dim: int,
    value_dim: int,
    rows: int,
    splits: int,
    floor: float,
) -> Tiling:
    keys = precision.fitting(head_dim + value_dim, KEY_STEP, _KEY_TILE)
    pitches = (
        precision.pitch(head_dim),
        precision.pitch(value_dim),
        precision.pitch(keys),
    )
    return Tiling(1, rows, keys, splits, *pitches, floor)
