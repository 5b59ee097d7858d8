"""Launch dense and sparse attention, which share their kernels."""

from functools import cache, partial

import numpy as np

from portakern._contract.backend import Run
from portakern._contract.calls import AttentionCall, Results
from portakern._contract.dtypes import Array
from portakern_numba.jobs import MergeJob, MergeScratch
from portakern_numba.launch.attention_kernels import Planner
from portakern_numba.launch.attention_plan import ROWS_PER_READ
from portakern_numba.launch.packing import Packing
from portakern_numba.launch.planning import any_coarse, dropping_of, lists_of
from portakern_numba.launch.results import prepare_results
from portakern_numba.runtime.loading import Kernel, load_kernel
from portakern_numba.runtime.team import launch


def prepare_attention(form: AttentionCall, may_decode: bool = True) -> Run:
    # Dropout's generator needs a row to each lane.
    drops = form.scoring.dropout is not None
    planner = Planner(form, may_decode and not drops)
    find_launches = planner.find_launches
    only_tiled = cache(partial(prepare_attention, form, may_decode=False))
    acc_dtype = np.dtype(planner.precision.acc_dtype)
    merge = load_kernel("merge.merge", acc_dtype.name)
    place_results, return_rest = prepare_results(form), form.return_rest

    def run(call: AttentionCall) -> Results:
        launches = find_launches(call)
        q, kv, scoring = call.q, call.kv, call.scoring
        lists = None if call.indices is None else lists_of(call)
        out, lse = place_results(call)
        dropping = dropping_of(scoring.dropout) if drops else None
        for kernel, band, tiling, in_place, packing, scratch, tasks, work in launches:
            # Plain tuples in the order of AttentionJob: building one costs 0.5 µs.
            blocks = packing and packing.blocks
            inputs = q, kv, scoring, lists, band, tiling, in_place, blocks
            if (splits := tiling.splits) == 1:
                job = *inputs, call.sinks, out, lse, dropping
                launch(kernel, job, scratch, tasks, work)
                continue
            merged = (out, lse) if packing is None else _side_by_side(packing, out, lse)
            batch, *others = merged[0].shape
            parts = np.empty((batch * splits, *others), acc_dtype)
            part_lse = np.empty((*parts.shape[:3], 2), acc_dtype)
            job = *inputs, None, parts, part_lse, dropping
            launch(kernel, job, scratch, tasks, work)
            _merge(
                merge,
                MergeJob(parts, part_lse, call.sinks, merged[0], merged[1], splits),
            )
            if packing is not None:
                _put_in_place(packing, merged, (out, lse))
        if not return_rest:
            return out, lse
        # Only the tiled kernel rounds its logits as the backward one does.
        decoded = any(each[0] is not planner.load_tiled() for each in launches)
        if decoded and any_coarse(lse[..., 0]):
            return only_tiled()(call)
        return out, lse[..., 0], lse[..., 1]

    return run


def _side_by_side(packing: Packing, *results: Array | None) -> Results:
    """Make room for the results of only these sequences."""
    queries = len(packing.query)
    return tuple(
        None if x is None else np.empty((1, x.shape[1], queries, *x.shape[3:]), x.dtype)
        for x in results
    )


def _put_in_place(packing: Packing, packed: Results, results: Results) -> None:
    for source, target in zip(packed, results, strict=True):
        if target is not None:
            target[packing.batch, :, packing.query] = source[0].swapaxes(0, 1)


def _merge(kernel: Kernel, job: MergeJob) -> None:
    batch, q_heads, _, value_dim = job.out.shape
    splits = job.splits
    scratch = MergeScratch(splits, splits, splits, value_dim, row_max=1, row_sum=1)
    launch(kernel, job, scratch, batch * q_heads, 2 * ROWS_PER_READ * job.parts.size)
