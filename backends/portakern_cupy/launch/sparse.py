"""Launch sparse attention."""

from functools import cache

from portakern._contract.calls import AttentionCall, Results
from portakern_cupy.jobs import Scoring, SparseJob
from portakern_cupy.launch.forward import ForwardPass
from portakern_cupy.launch.operands import (
    check_length,
    prepare_cache,
    prepare_tensor,
    sizes_of,
)
from portakern_cupy.launch.tiling import (
    Variant,
    access_of,
    choose_kernel,
    row_limit,
    tile_element,
    variant_of,
)
from portakern_cupy.runtime.gpu import Hardware
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue, ceil_div


def prepare_sparse(hardware: Hardware, form: AttentionCall) -> Enqueue:
    sizes, indices = sizes_of(form), prepare_tensor(form.indices)
    slots, stored = form.indices.shape[-1], prepare_cache(form.kv)
    check_length("indices_per_query", slots)
    lists = sizes.batch * sizes.kv_heads * sizes.q_len

    @cache
    def forward_pass(variant: Variant) -> ForwardPass:  # A form lacks the scale.
        chosen = choose_kernel(
            hardware,
            "sparse_attention",
            tile_element(hardware, form.q, form.kv.k),
            (sizes.head_dim, sizes.value_dim),
            row_limit(hardware, lists, sizes.group),
            variant,
            access_of(form.kv),
        )
        row_tiles = sizes.q_len * ceil_div(sizes.group, chosen.tiling.rows)
        return ForwardPass(form, chosen, row_tiles, SparseJob)

    def enqueue(queue: LaunchQueue, call: AttentionCall) -> Results:
        scoring = Scoring(scale=call.scoring.scale)
        rest = scoring, stored(call.kv), indices(call.indices), slots
        return forward_pass(variant_of(call.scoring)).enqueue(queue, call, slots, *rest)

    return enqueue
