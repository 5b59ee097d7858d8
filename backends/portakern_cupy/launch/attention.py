"""Launch dense attention."""

from functools import cache

from portakern._contract.calls import AttentionCall, Results
from portakern._contract.key_range import band_of
from portakern_cupy.jobs import AttentionJob
from portakern_cupy.launch.forward import ForwardPass
from portakern_cupy.launch.operands import prepare_scoring, sizes_of
from portakern_cupy.launch.tiling import (
    choose_kernel,
    is_modified,
    row_limit,
    tile_element,
)
from portakern_cupy.runtime.gpu import Hardware
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue, ceil_div


def prepare_attention(hardware: Hardware, form: AttentionCall) -> Enqueue:
    sizes, scoring = sizes_of(form), prepare_scoring(form.scoring)
    rows = sizes.q_len * sizes.group

    @cache
    def forward_pass(modified: bool) -> ForwardPass:  # A form lacks the scale's value.
        chosen = choose_kernel(
            hardware,
            "attention",
            tile_element(hardware, form.q, form.kv.k),
            (sizes.head_dim, sizes.value_dim),
            row_limit(hardware, sizes.batch * sizes.kv_heads, rows),
            modified,
        )
        row_tiles = ceil_div(rows, chosen.tiling.rows)
        return ForwardPass(form, chosen, row_tiles, AttentionJob)

    def enqueue(queue: LaunchQueue, call: AttentionCall) -> Results:
        band = band_of(call)
        start, stop = band.span(0, sizes.q_len)
        return forward_pass(is_modified(call.scoring)).enqueue(
            queue, call, min(stop - start, band.width), scoring(call.scoring, band)
        )

    return enqueue
