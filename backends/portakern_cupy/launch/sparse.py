"""Launch sparse attention."""

from portakern._contract import Results, SparseCall
from portakern_cupy.jobs import Scoring, SparseJob
from portakern_cupy.launch.forward import attend
from portakern_cupy.launch.operands import check_lengths, shape_of, tensor
from portakern_cupy.launch.tiling import (
    choose_kernel,
    is_plain_scale,
    row_limit,
    tile_element,
)
from portakern_cupy.runtime.queue import LaunchQueue, ceil_div


def sparse_attention(call: SparseCall) -> Results:
    shape = shape_of(call.q, call.k, call.v)
    slots = call.indices.shape[-1]
    check_lengths(indices_per_query=slots)
    lists = call.q.shape[0] * shape.kv_heads * shape.q_len
    with LaunchQueue(call.q) as queue:
        chosen = choose_kernel(
            queue.hardware,
            "sparse_attention",
            tile_element(queue.hardware, call.q, call.k),
            (shape.head_dim, shape.value_dim),
            row_limit(queue.hardware, lists, shape.group),
            not is_plain_scale(call.scale),
        )
        indices = tensor(call.indices)
        return attend(
            queue,
            call,
            shape,
            chosen,
            row_tiles=shape.q_len * ceil_div(shape.group, chosen.tiling.rows),
            keys=slots,
            complete=lambda forward: SparseJob(
                forward, Scoring(scale=call.scale), indices, slots
            ),
        )
