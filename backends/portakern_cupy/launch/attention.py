"""Launch dense attention."""

from functools import cache

from portakern._contract.calls import AttentionCall, Results
from portakern._contract.key_range import band_of
from portakern_cupy.jobs import AttentionJob
from portakern_cupy.launch.forward import ForwardPass
from portakern_cupy.launch.mask_cells import find_live_cells
from portakern_cupy.launch.operands import prepare_cache, prepare_scoring, sizes_of
from portakern_cupy.launch.packing import is_packed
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


def prepare_attention(hardware: Hardware, form: AttentionCall) -> Enqueue:
    sizes, scoring = sizes_of(form), prepare_scoring(form)
    rows, stored = sizes.q_len * sizes.group, prepare_cache(form.kv)

    @cache  # A form lacks the scale, and the sizes of range arrays.
    def forward_pass(variant: Variant, packed: bool) -> ForwardPass:
        chosen = choose_kernel(
            hardware,
            "attention",
            tile_element(hardware, form.q, form.kv.k),
            (sizes.head_dim, sizes.value_dim),
            row_limit(hardware, sizes.batch * sizes.kv_heads, rows),
            variant,
            access_of(form.kv, packed),
        )
        row_tiles = ceil_div(rows, chosen.tiling.rows)
        return ForwardPass(form, chosen, row_tiles, AttentionJob)

    def enqueue(queue: LaunchQueue, call: AttentionCall) -> Results:
        band = band_of(call)
        start, stop = band.span(0, sizes.q_len)
        rest = scoring(call.scoring, band), stored(call.kv)
        mask, kv_len = rest[0].mask, call.kv.kv_len
        rest[0].mask_cells = find_live_cells(queue, mask, sizes, kv_len, band)
        packed = is_packed(rest[0].keys)
        return forward_pass(variant_of(call.scoring), packed).enqueue(
            queue, call, min(stop - start, band.width), *rest, packed=packed
        )

    return enqueue
