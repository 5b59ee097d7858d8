"""Launch dense attention."""

from functools import cache

from portakern._contract.calls import AttentionCall, Results
from portakern._contract.key_range import band_of
from portakern_cupy.jobs import AttentionJob
from portakern_cupy.launch.forward import ForwardPass
from portakern_cupy.launch.operands import prepare_scoring, sizes_of
from portakern_cupy.launch.tiling import (
    Variant,
    choose_kernel,
    row_limit,
    tile_element,
    variant_of,
)
from portakern_cupy.runtime.gpu import Hardware
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue, ceil_div


def prepare_attention(hardware: Hardware, form: AttentionCall) -> Enqueue:
    sizes, scoring = sizes_of(form), prepare_scoring(form)
    rows = sizes.q_len * sizes.group

    @cache
    def forward_pass(variant: Variant) -> ForwardPass:  # A form lacks the scale.
        chosen = choose_kernel(
            hardware,
            "attention",
            tile_element(hardware, form.q, form.kv.k),
            (sizes.head_dim, sizes.value_dim),
            row_limit(hardware, sizes.batch * sizes.kv_heads, rows),
            variant,
        )
        row_tiles = ceil_div(rows, chosen.tiling.rows)
        return ForwardPass(form, chosen, row_tiles, AttentionJob)

    def enqueue(queue: LaunchQueue, call: AttentionCall) -> Results:
        band = band_of(call)
        start, stop = band.span(0, sizes.q_len)
        return forward_pass(variant_of(call.scoring)).enqueue(
            queue, call, min(stop - start, band.width), scoring(call.scoring, band)
        )

    return enqueue
