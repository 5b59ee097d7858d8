"""Launch sparse attention."""

from collections.abc import Callable
from functools import lru_cache

from portakern._contract.calls import AttentionCall, Results
from portakern._contract.key_range import band_of
from portakern_cupy.jobs import Lists, NeighborJob, Scoring, SparseJob, Teams
from portakern_cupy.launch.forward import ForwardArrays, ForwardPass
from portakern_cupy.launch.lists import (
    listed_variant,
    prepare_lists,
    query_teams,
    tile_queries,
)
from portakern_cupy.launch.operands import prepare_cache, prepare_scoring, sizes_of
from portakern_cupy.launch.tiling import Variant, access_of, tile_element
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue


def prepare_sparse(hardware: Hardware, form: AttentionCall) -> Enqueue:
    sizes, scoring, lists_of = (
        sizes_of(form),
        prepare_scoring(form),
        prepare_lists(form),
    )
    stored, element = prepare_cache(form.kv), tile_element(hardware, form.q, form.kv.k)
    by_teams = None if form.kv.is_cache else _prepare_teams(form)

    @lru_cache(maxsize=16)  # A form lacks the scale and the block sizes.
    def forward_pass(variant: Variant, q_block: int, k_block: int) -> ForwardPass:
        lists = Lists(slots=form.indices.shape[-1], q_block=q_block, k_block=k_block)
        access = access_of(form.kv)
        chosen, row_tiles = tile_queries(
            hardware, "sparse_attention", element, sizes, lists, variant, access
        )
        return ForwardPass(form, chosen, row_tiles, SparseJob)

    def enqueue(queue: LaunchQueue, call: AttentionCall) -> Results:
        lists, scores = lists_of(call), scoring(call.scoring, band_of(call))
        if by_teams and (teams := query_teams(hardware, sizes, lists)):
            return by_teams(queue, call, scores, lists, teams)
        tiles = forward_pass(listed_variant(call.scoring), lists.q_block, lists.k_block)
        keys = lists.slots * lists.k_block
        return tiles.enqueue(queue, call, keys, scores, stored(call.kv), lists)

    return enqueue


def _prepare_teams(
    form: AttentionCall,
) -> Callable[[LaunchQueue, AttentionCall, Scoring, Lists, Teams], Results]:
    sizes, arrays = sizes_of(form), ForwardArrays(form)
    kernel = Kernel("neighbors.cu", f"neighbor_attention<{form.results[1].dtype}>")

    def enqueue(
        queue: LaunchQueue,
        call: AttentionCall,
        scoring: Scoring,
        lists: Lists,
        teams: Teams,
    ) -> Results:
        results, inputs, final = arrays.place(queue, call)
        shape = sizes.shape(call.kv.kv_len)
        job = NeighborJob(*inputs, *final, shape, scoring, lists, teams)
        queue.launch_threads(kernel, teams.count * teams.lanes, job)
        return results

    return enqueue
