"""Plan and launch attention's backward pass."""

from functools import cache, partial
from typing import Any, NamedTuple

from portakern._contract.backend import Run
from portakern._contract.calls import BackwardCall, Results
from portakern._contract.key_range import Band
from portakern_numba.jobs import (
    STEPS,
    BackwardJob,
    BackwardScratch,
    Chains,
    PlainKeyValues,
    Tiling,
    count_blocks,
)
from portakern_numba.launch.coarse import without_rest
from portakern_numba.launch.dbias import Shape, begin_sums, finish_sums, plan_chains
from portakern_numba.launch.gradients import begin_gradients, results_of
from portakern_numba.launch.memo import memoise
from portakern_numba.launch.neighbors import prepare_neighbors_backward
from portakern_numba.launch.planning import (
    BLOCK_SIZES,
    FEWEST_TASKS,
    Listing,
    Precision,
    ceil_div,
    count_splits,
    dropping_of,
    extra_scratch,
    has_extras,
    listing_of,
    lists_of,
    mask_floor,
    pair_dtype,
    pair_scratch,
    plan_tiling,
    precision_of,
    round_up,
)
from portakern_numba.launch.sparse import backward_takes_patches
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

_MOST_ROWS = 256
_KEYS_PER_SPLIT = 512  # Each split loads every row again, which is cheap beside these.
_FEWEST_LISTED_KEYS = 128  # in a split of a list, even if cores then stay idle


class _Plan(NamedTuple):
    band: Band
    tiling: Tiling
    chains: Chains
    dbias_shape: Shape | None
    block_pitch: int
    scratch: BackwardScratch
    tasks: int
    work: float  # in a round


def prepare_sparse_backward(form: BackwardCall) -> Run:
    in_tiles = cache(partial(prepare_backward, form))
    in_patches = cache(partial(prepare_neighbors_backward, form))

    def run(call: BackwardCall) -> Results:
        if backward_takes_patches(call):
            return in_patches()(without_rest(call))
        return in_tiles()(call)

    return run


def prepare_backward(form: BackwardCall) -> Run:
    precision, is_sparse = precision_of(form.q), form.indices is not None
    extras = has_extras(form.scoring) or form.addend is not None or is_sparse
    stored = pair_dtype(form)
    kernel = load_kernel("backward.differentiate", precision.acc_dtype, stored, extras)
    if is_sparse:
        find_plan = memoise(form, partial(_plan_lists, form, precision), *BLOCK_SIZES)
    else:
        shapes = [] if form.addend is None else [f"scoring.{form.addend}.shape"]
        find_plan = memoise(form, partial(_plan, form, precision), "kv.kv_len", *shapes)

    def run(call: BackwardCall) -> Results:
        band, tiling, chains, dbias_shape, pitch, scratch, tasks, work = find_plan(call)
        call = without_rest(call)
        q, kv, scoring = call.q, call.kv, call.scoring
        dq, dk, dv = begin_gradients(call, precision, whole_vectors=True)
        dbias = dbias_shape and begin_sums(call, dbias_shape)
        plain = PlainKeyValues(kv.k, kv.v)
        lists = lists_of(call) if is_sparse else None
        inputs = q, plain, scoring, lists, band, tiling
        results = call.result, call.dout, call.lse
        others = call.dlse, dq, dk, dv, dbias, dropping_of(scoring.dropout), chains
        for round_number in range(tiling.splits):
            job = BackwardJob._make((*inputs, *results, *others, pitch, round_number))
            launch(kernel, job, scratch, tasks, work)
        gradients = results_of(dq, dk, dv)
        return (*gradients, finish_sums(call, dbias)) if dbias_shape else gradients

    return run


def _plan_lists(
    form: BackwardCall, precision: Precision, band: Band, *sizes: Any
) -> _Plan:
    return _plan(form, precision, band, sizes[-1], None, listing_of(form, *sizes))


def _plan(
    form: BackwardCall,
    precision: Precision,
    band: Band,
    kv_len: int,
    addend_shape: Shape | None = None,
    listing: Listing | None = None,
) -> _Plan:
    (batch, q_heads, q_len, head_dim), kv_heads = form.q.shape, form.kv.kv_heads
    chains, dbias_shape = Chains(batch, kv_heads), None
    if addend_shape is not None:
        chains, dbias_shape = plan_chains(form.q.shape, kv_heads, addend_shape)
    count = chains.batch * chains.kv_heads
    keys = listing.slots * listing.keys if listing else band.width
    tiling = _tiling(form, precision, count, keys, kv_len, listing)
    pitch, splits = precision.pitch(tiling.rows), tiling.splits
    scratch = _scratch(tiling, precision.panel, pitch)
    if pair_dtype(form):
        scratch = scratch._replace(**pair_scratch(tiling.keys, tiling.key_pitch))
    if listing:
        scratch = scratch._replace(**listing.scratch())
    rows = batch * (q_heads * q_len + kv_heads * splits * precision.panel)
    width = 3 * head_dim + 2 * form.kv.value_dim + 32
    work = rows * (keys + 64) * width * precision.itemsize // 2 / splits
    return _Plan(
        band, tiling, chains, dbias_shape, pitch, scratch, count * splits, work
    )


def _tiling(
    form: BackwardCall,
    precision: Precision,
    chains: int,
    keys: int,
    kv_len: int,
    listing: Listing | None,
) -> Tiling:
    _, q_heads, q_len, head_dim = form.q.shape
    kv_heads, value_dim = form.kv.kv_heads, form.kv.value_dim
    group = q_heads // kv_heads
    tiling = plan_tiling(precision, head_dim, value_dim, 0, 1, mask_floor(form.scoring))
    splits = max(
        count_splits(chains, keys // _KEYS_PER_SPLIT),
        min(ceil_div(FEWEST_TASKS, chains), ceil_div(kv_len, tiling.keys)),
    )
    most = precision.fitting(head_dim + value_dim, precision.panel, _MOST_ROWS)
    run = group * (listing.queries if listing else q_len)
    splits = min(splits, count_blocks(group * q_len, run, precision.panel))
    if listing:
        splits = min(splits, ceil_div(keys, _FEWEST_LISTED_KEYS))
    # The blocks of all the runs are dealt to the splits.
    blocks = round_up(ceil_div(run, most), ceil_div(splits * run, group * q_len))
    return tiling._replace(
        rows=round_up(ceil_div(run, blocks), precision.panel), splits=splits
    )


def _scratch(tiling: Tiling, panel: int, block_pitch: int) -> BackwardScratch:
    rows, keys = tiling.rows, tiling.keys
    like_q, like_dout = rows * tiling.key_pitch, rows * tiling.value_pitch
    return BackwardScratch(
        addresses=max(rows, keys),
        starts=rows,
        stops=rows,
        key_rows=keys,
        value_rows=keys,
        upcoming=max(3 * rows, 2 * tiling.tile_pitch) + STEPS,
        dbias_rows=panel,
        query_rows=like_q,
        dout_rows=like_dout,
        queries=like_q,
        douts=like_dout,
        dqueries=like_q,
        keys=keys * tiling.key_pitch,
        values=keys * tiling.value_pitch,
        weights=keys * block_pitch,
        dscores=keys * block_pitch,
        cap_gradients=keys * panel,
        mask=tiling.tile_pitch * panel,
        zeros=tiling.key_pitch,
        staging=panel * max(tiling.key_pitch, tiling.value_pitch, tiling.tile_pitch),
        lse=rows,
        delta=rows,
        seeing=rows,
        **extra_scratch(panel, tiling.tile_pitch),
    )
