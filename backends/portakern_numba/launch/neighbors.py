"""Plan and launch sparse attention a patch at a time, forward and backward."""

import math
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from portakern._contract import get_num_threads
from portakern._contract.backend import Run
from portakern._contract.calls import AttentionCall, BackwardCall, ListingCall, Results
from portakern._contract.dtypes import Array
from portakern._contract.key_range import band_of
from portakern_numba.jobs import (
    LIST_STEP,
    SPECIAL_ROWS,
    STEPS,
    Lists,
    NeighborBackwardJob,
    NeighborBackwardScratch,
    NeighborJob,
    NeighborScratch,
    Patching,
    PlainKeyValues,
)
from portakern_numba.launch.gradients import begin_gradients, results_of
from portakern_numba.launch.planning import (
    CORES,
    Precision,
    ceil_div,
    divisor,
    lists_of,
    precision_of,
    round_up,
)
from portakern_numba.launch.results import prepare_results
from portakern_numba.runtime.loading import load_kernel
from portakern_numba.runtime.team import launch

Scratch = TypeVar("Scratch", NeighborScratch, NeighborBackwardScratch)

_UNION_BYTES = 5 << 20  # of k and v
_MOST_PAIRS, _MOST_FORWARD_PAIRS = 1 << 14, 1 << 15  # in a patch
_TASKS_PER_THREAD = 16
_MOST_ROWS, _FEWEST_QUERIES = 512, 32
_MOST_SLOTS, _FEWEST_SLOTS = 256, 16
_SPAN_BYTES = 16 << 10  # half of a small first-level cache
_WORK_PER_CHANNEL = 12  # of a listed pair, in the units of `runtime.team`
_FOR_SLOTS = "offsets", "origins", "shown", "bias", "scores", "dscores"
_FOR_ROWS = "starts", "stops", "counts", "row_max", "row_sum", "lse", "delta"


class _Plan(NamedTuple):
    patching: Patching
    sizes: dict[str, int]  # of scratch arrays
    chains: int
    work: int


def prepare_neighbors(form: AttentionCall) -> Run:
    precision = precision_of(form.q)
    kernel = load_kernel("neighbors.attend", precision.acc_dtype, None, True)
    place_results = prepare_results(form)

    def run(call: AttentionCall) -> Results:
        lists, plan = _plan_call(call, precision)
        out, lse = place_results(call)
        inputs = call.q, call.kv, call.scoring, lists, band_of(call), plan.patching
        job = NeighborJob(*inputs, call.sinks, out, lse)
        tasks = plan.chains * plan.patching.blocks
        launch(kernel, job, _scratch(NeighborScratch, plan), tasks, plan.work)
        return (out, lse[..., 0], lse[..., 1]) if form.return_rest else (out, lse)

    return run


def prepare_neighbors_backward(form: BackwardCall) -> Run:
    """Its calls must need no rest of their ``lse``: see `launch.coarse`."""
    precision = precision_of(form.q)
    acc_dtype = precision.acc_dtype
    kernel = load_kernel("neighbors_backward.differentiate", acc_dtype, None, True)

    def run(call: BackwardCall) -> Results:
        lists, plan = _plan_call(call, precision)
        q, kv, patching = call.q, PlainKeyValues(call.kv.k, call.kv.v), plan.patching
        dq, dk, dv = begin_gradients(call, precision, whole_vectors=False)
        dbias = _dbias_sums(call, patching) if form.return_dbias else None
        turns, (batch, kv_heads, _, _) = patching.blocks * patching.runs, kv.k.shape
        heads, stretch = _share_out(batch * kv_heads, patching.heads, turns)
        patching = patching._replace(heads=heads)
        inputs = q, kv, call.scoring, lists, band_of(call), patching
        given = call.result, call.dout, call.lse, call.dlse
        taken = np.zeros((batch, kv_heads), np.int64)
        job = NeighborBackwardJob(*inputs, *given, dq, dk, dv, dbias, taken, stretch)
        tasks = batch * kv_heads // heads * turns // stretch
        scratch = _scratch(NeighborBackwardScratch, plan)
        launch(kernel, job, scratch, tasks, 2.5 * plan.work)
        results = results_of(dq, dk, dv)
        return results if dbias is None else (*results, _finish_dbias(call, dbias))

    return run


def _share_out(all_heads: int, most: int, turns: int) -> tuple[int, int]:
    """Say how many heads a task takes, as a divisor of `most`, and how many turns.

    A thread that has whole heads to itself never waits, and its sums stay in its own
    cache. The order of the additions is the same either way.
    """
    threads = get_num_threads()
    for heads in range(most, 0, -1):
        chains = all_heads // heads
        if not most % heads and chains >= 0.8 * round_up(chains, threads):
            return heads, turns
    return most, 1


def _dbias_sums(call: BackwardCall, patching: Patching) -> Array:
    """Keep patches apart. If queries share the bias, so do those of a block."""
    batch, q_heads, q_len, _ = call.q.shape
    rows = q_len if call.scoring.bias.shape[2] > 1 else patching.blocks
    return np.zeros((batch, q_heads, rows, call.indices.shape[3]), call.lse.dtype)


def _finish_dbias(call: BackwardCall, sums: Array) -> Array:
    shape = call.scoring.bias.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size < sums.shape[axis])
    with np.errstate(all="ignore"):
        return sums.sum(axes, keepdims=True) if axes else sums


def _plan_call(call: ListingCall, precision: Precision) -> tuple[Lists, _Plan]:
    lists, kv = lists_of(call), call.kv
    _, heads, _, slots = call.indices.shape
    is_shared = heads == 1 or not call.indices.strides[1]
    sizes = call.q.shape, kv.kv_heads, kv.value_dim, slots * lists.keys
    # Only the backward pass's sums depend on how queries are cut into patches.
    threads = get_num_threads() if isinstance(call, AttentionCall) else None
    return lists, _plan(precision, *sizes, is_shared, threads)


@lru_cache(maxsize=256)
def _plan(
    precision: Precision,
    q_shape: tuple[int, ...],
    kv_heads: int,
    value_dim: int,
    keys: int,
    is_shared: bool,
    threads: int | None,
) -> _Plan:
    """Each query lists `keys`, and with `is_shared` every head lists the same."""
    batch, q_heads, q_len, head_dim = q_shape
    group = q_heads // kv_heads
    pitch = round_up(max(head_dim, value_dim), precision.lanes)
    row_bytes = pitch * precision.itemsize
    fitting = _UNION_BYTES // (2 * row_bytes)
    pairs = min(_MOST_PAIRS // group, fitting)
    most_slots = min(_MOST_SLOTS, max(_FEWEST_SLOTS, pairs // _FEWEST_QUERIES))
    runs = ceil_div(keys, most_slots)
    slots = ceil_div(keys, runs)
    cores = threads * _TASKS_PER_THREAD if threads else CORES
    if threads and runs == 1:  # It ends a patch early if the union fills.
        pairs = _MOST_FORWARD_PAIRS // group
    for_all_cores = max(_FEWEST_QUERIES, batch * kv_heads * q_len // cores)
    most = min(pairs // slots, _MOST_ROWS // group, for_all_cores)
    blocks = ceil_div(q_len, max(1, most))
    queries, tasks = ceil_div(q_len, blocks), batch * kv_heads * blocks
    # Sharing a union changes no sum, so strides may decide it.
    heads = divisor(kv_heads, 2 * tasks // cores) if is_shared and runs == 1 else 1
    union, rows = min(queries * slots, max(slots, fitting)), queries * group
    patching = Patching(
        queries=queries,
        blocks=blocks,
        slots=slots,
        runs=runs,
        heads=heads,
        union=union,
        span=round_up(ceil_div(_SPAN_BYTES, row_bytes), LIST_STEP),
        pitch=pitch,
        slot_pitch=round_up(slots + max(LIST_STEP, precision.lanes), precision.lanes),
        table_bits=(union - 1).bit_length(),
    )
    sizes = {
        "addresses": max(union, rows) + STEPS,
        "table": 1 << patching.table_bits,
        **dict.fromkeys(("chosen", "scales", "scale_rows"), union + STEPS),
        **dict.fromkeys(("keys", "values"), (union + SPECIAL_ROWS) * pitch),
        **dict.fromkeys(("queries", "result", "douts", "dqueries"), rows * pitch),
        **dict.fromkeys(_FOR_SLOTS, rows * patching.slot_pitch),
        **dict.fromkeys(_FOR_ROWS, rows),
    }
    work = math.prod(q_shape[:3]) * (keys + 8) * (head_dim + value_dim + 16)
    work *= _WORK_PER_CHANNEL * precision.itemsize // 4
    return _Plan(patching, sizes, batch * kv_heads // heads, work)


def _scratch(record: type[Scratch], plan: _Plan) -> Scratch:
    return record._make(map(plan.sizes.__getitem__, record._fields))
