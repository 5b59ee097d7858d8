"""Cut dense or sparse attention into tasks, and size their scratch memory."""

from functools import lru_cache
from typing import NamedTuple

from portakern_numba.jobs import (
    CLOSE_STRIDE,
    STEPS,
    AttentionScratch,
    Tiling,
    count_blocks,
)
from portakern_numba.launch.planning import (
    CORES,
    ENOUGH_TASKS,
    FEWEST_TASKS,
    KEY_STEP,
    Listing,
    Precision,
    ceil_div,
    count_splits,
    divisor,
    extra_scratch,
    pair_scratch,
    plan_tiling,
    round_up,
)

_MOST_ROWS, _FEWEST_ROWS = 256, 128  # in a block; each block reads the keys anew
MOST_DECODE_ROWS = 8
FEW_ROWS = 32  # A block this small reads keys in place: a copy would not pay.
_FEW_KEYS = 36  # in its tiles if keys are long, as they then compete for cache sets
_FEWEST_SPLIT_KEYS = 512
ROWS_PER_READ = 6  # Reading a key from memory takes as long as using it this often.
KEYS_PER_ROW = 8  # Reading and writing a row costs about as much as these keys.
_SMALL_TASK = 4e6  # Below this much work, a task takes several heads.
_MOST_DECODE_KEYS = 384
_PAGE = 4096
_RUN_BYTES = 8 << 10  # of a page, that a task reads together
_DECODE_TILE_BYTES = 128 << 10


class Plan(NamedTuple):
    decodes: bool
    tiling: Tiling
    scratch: AttentionScratch
    tasks: int
    work_per_key: int


def rough_count(keys: int) -> int:
    """Round a count of keys, so that a growing cache keeps its plan for many steps."""
    if keys < _FEWEST_SPLIT_KEYS:
        return keys | ((1 << keys.bit_length()) - 1) >> 2  # up, by less than half
    return keys - keys % _FEWEST_SPLIT_KEYS


@lru_cache(maxsize=1024)
def plan_attention(
    precision: Precision,
    q_shape: tuple[int, ...],
    kv_heads: int,
    value_dim: int,
    keys: int,
    head_stride: int,
    page_stride: int,
    listing: Listing | None,
    floor: float,
    extras: bool,
    may_decode: bool,
    paired: bool,
) -> Plan:
    """`head_stride` is that of k if a token's heads lie together, and else zero.

    `page_stride` is that of a pool, and else zero.
    """
    batch, q_heads, q_len, head_dim = q_shape
    group = q_heads // kv_heads
    # A run of rows shares its keys.
    sharing = listing.queries if listing else q_len
    run, runs = group * sharing, batch * kv_heads * ceil_div(q_len, sharing)
    decodes = may_decode and run <= MOST_DECODE_ROWS
    rows = (
        run if decodes else _rows_per_block(precision, run, runs, head_dim + value_dim)
    )
    blocks = batch * kv_heads * count_blocks(group * q_len, run, rows)
    width = (
        round_up(head_dim, precision.lanes) + round_up(value_dim, precision.lanes) + 16
    )
    block_work = (rows + ROWS_PER_READ) * width * precision.itemsize // 2

    tiling = plan_tiling(precision, head_dim, value_dim, rows, 1, floor)
    if decodes:
        # Room for the tile in use and the one being prefetched, if there is another.
        fitting = precision.fitting(width, KEY_STEP, _MOST_DECODE_KEYS)
        if listing or keys > fitting:
            fitting = precision.fitting(2 * width, KEY_STEP, _MOST_DECODE_KEYS)
        keys_in_tile = max(tiling.keys, fitting)
        pitch = precision.pitch(round_up(keys_in_tile, 2 * precision.lanes))
        tiling = tiling._replace(keys=keys_in_tile, tile_pitch=pitch)
    if decodes and head_stride:
        heads = divisor(kv_heads, _PAGE // head_stride)
        fitting = round_up(ceil_div(_DECODE_TILE_BYTES, heads * head_stride), 16)
        tiling = tiling._replace(heads=heads, keys=min(tiling.keys, fitting))
    elif decodes and page_stride and keys > tiling.keys:
        # The hardware prefetches past a head's rows, and so fetches the next one's.
        heads = divisor(kv_heads, _RUN_BYTES // page_stride)
        tiling = tiling._replace(heads=heads, keys=round_up(tiling.keys // heads, 16))
    elif not decodes:
        if rows <= FEW_ROWS and head_dim * precision.itemsize > CLOSE_STRIDE:
            tiling = tiling._replace(keys=_FEW_KEYS)
        wanted = 1 if listing else int(_SMALL_TASK / (block_work * (keys + 1)))
        tiling = tiling._replace(
            heads=divisor(kv_heads, min(wanted, blocks // ENOUGH_TASKS))
        )
    tasks = blocks // tiling.heads
    splits = _splits(tasks, keys, decodes)
    splits = min(splits, listing.slots) if listing else splits
    tiling = tiling._replace(splits=splits)
    scratch = _scratch(tiling, precision, decodes, extras)
    if listing:
        scratch = scratch._replace(**listing.scratch(splits))
    if paired and not decodes:
        scratch = scratch._replace(**pair_scratch(tiling.keys, tiling.value_pitch))
    return Plan(decodes, tiling, scratch, tasks * splits, blocks * block_work)


def _splits(tasks: int, keys: int, decodes: bool) -> int:
    most = keys // _FEWEST_SPLIT_KEYS
    if decodes:
        return count_splits(tasks, most)
    if tasks >= CORES:
        return 1  # Partial results would grow with the queries.
    # Each split packs the queries and writes the results again.
    return count_splits(tasks, max(most // 4, min(most, FEWEST_TASKS // tasks)))


def _rows_per_block(precision: Precision, run: int, runs: int, width: int) -> int:
    """Take big blocks while they make enough tasks, and even them out."""
    most = precision.fitting(width // 2, precision.panel, _MOST_ROWS)
    for_enough = max(_FEWEST_ROWS, run * runs // ENOUGH_TASKS)
    blocks = ceil_div(run, min(most, round_up(for_enough, precision.panel)))
    return round_up(ceil_div(run, blocks), precision.panel)


def _scratch(
    tiling: Tiling, precision: Precision, decodes: bool, extras: bool
) -> AttentionScratch:
    rows = tiling.heads * tiling.rows if decodes else tiling.rows
    scored = rows if decodes else precision.panel  # the rows whose scores exist at once
    tile = tiling.tile_pitch
    of_cache = {"marks": tile, "scales": tile, "scale_rows": tile + STEPS}
    return AttentionScratch(
        addresses=max(scored, tile),
        starts=rows,
        stops=rows,
        rows=2 * tile + STEPS,
        upcoming=2 * tile + STEPS,
        query_rows=rows,
        out_rows=rows,
        queries=rows * tiling.key_pitch,
        keys=tiling.keys * tiling.key_pitch,
        values=tiling.keys * tiling.value_pitch,
        scores=scored * tile,
        mask=scored * tile,
        zeros=2 * tiling.value_pitch,
        staging=scored * max(tiling.key_pitch, tiling.value_pitch, tile),
        result=rows * tiling.value_pitch,
        row_max=rows,
        row_sum=rows,
        **(extra_scratch(scored, tile) | of_cache if extras else {}),
    )
