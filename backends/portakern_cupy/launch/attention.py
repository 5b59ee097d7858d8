"""Launch dense attention."""

from portakern._contract import AttentionCall, Results
from portakern_cupy.jobs import AttentionJob
from portakern_cupy.launch.forward import attend
from portakern_cupy.launch.operands import scoring_of, shape_of
from portakern_cupy.launch.tiling import (
    choose_kernel,
    is_modified,
    row_limit,
    tile_element,
)
from portakern_cupy.runtime.queue import LaunchQueue, ceil_div


def attention(call: AttentionCall) -> Results:
    shape = shape_of(call.q, call.k, call.v)
    rows = shape.q_len * shape.group
    keys = call.scoring.keys
    start, stop = keys.span(0, shape.q_len)
    with LaunchQueue(call.q) as queue:
        chosen = choose_kernel(
            queue.hardware,
            "attention",
            tile_element(queue.hardware, call.q, call.k),
            (shape.head_dim, shape.value_dim),
            row_limit(queue.hardware, call.q.shape[0] * shape.kv_heads, rows),
            is_modified(call.scoring),
        )
        scoring = scoring_of(call.scoring)
        return attend(
            queue,
            call,
            shape,
            chosen,
            row_tiles=ceil_div(rows, chosen.tiling.rows),
            keys=min(stop - start, keys.band_stop - keys.band_start),
            complete=lambda forward: AttentionJob(forward, scoring),
        )
