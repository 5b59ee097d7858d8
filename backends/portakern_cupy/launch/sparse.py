"""Launch sparse attention."""

from portakern._contract import Results, SparseCall
from portakern_cupy.jobs import SparseArguments
from portakern_cupy.launch.forward import attend
from portakern_cupy.launch.operands import check_lengths, shape_of, tensor
from portakern_cupy.launch.tiling import plan, row_limit, tile_element
from portakern_cupy.runtime.job import Job, ceil_div


def sparse_attention(call: SparseCall) -> Results:
    shape = shape_of(call.q, call.k, call.v)
    slots = call.indices.shape[-1]
    check_lengths(indices_per_query=slots)
    lists = call.q.shape[0] * shape.kv_heads * shape.q_len
    with Job(call.q) as job:
        chosen = plan(
            job.hardware,
            "sparse_attention",
            tile_element(job.hardware, call.q, call.k),
            (shape.head_dim, shape.value_dim),
            row_limit(job.hardware, lists, shape.group),
        )
        indices = tensor(call.indices)
        return attend(
            job,
            call,
            shape,
            chosen,
            row_tiles=shape.q_len * ceil_div(shape.group, chosen.tiling.rows),
            keys=slots,
            complete=lambda forward: SparseArguments(
                forward, indices, call.scale, slots
            ),
        )
