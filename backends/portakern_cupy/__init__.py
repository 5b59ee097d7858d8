"""The CuPy back end: CUDA kernels that NVRTC compiles on first use.

The CUDA source is in ``kernels``. `launch` chooses the tiles and fills in the structs
of `jobs`, and `runtime` talks to CuPy.
"""

from portakern._contract.backend import Operation
from portakern_cupy.jobs import DTYPE_CODES
from portakern_cupy.launch.attention import prepare_attention
from portakern_cupy.launch.backward import prepare_backward
from portakern_cupy.launch.indexer import prepare_indexer
from portakern_cupy.launch.rope import prepare_rope
from portakern_cupy.launch.sparse import prepare_sparse
from portakern_cupy.launch.sparse_backward import prepare_sparse_backward
from portakern_cupy.runtime.gpu import describe
from portakern_cupy.runtime.program import as_programs

__all__ = ["DTYPES", "OPERATIONS", "describe"]

DTYPES = frozenset(DTYPE_CODES)

_KEY_RANGE = (
    "q_offset behind ahead start stop q_offsets starts stops "
    "first_head first_query first_key"
)
_SCORING = (
    f"scale softcap mask {_KEY_RANGE} bias alibi_slopes dropout seed seeds batch_rows"
)
_LISTS = f"scale {_KEY_RANGE} bias indices q_block k_block"
_FORWARD = "sinks return_lse unrounded seq_major out lse_out"
_BACKWARD = (
    "q k v result dout lse dlse unrounded seq_major "
    "return_dbias dq_out dk_out dv_out dbias_out"
)
_KEYS = "k block_table k_scale k_factor"
_CACHE = f"{_KEYS} v v_scale v_factor"

OPERATIONS = {
    "rope": Operation(
        as_programs(prepare_rope),
        "q k cos sin offset offsets positions interleaved inverse "
        "q_weight k_weight eps seq_major q_out k_out",
    ),
    "attention": Operation(
        as_programs(prepare_attention), f"q {_CACHE} {_SCORING} {_FORWARD}"
    ),
    "sparse_attention": Operation(
        as_programs(prepare_sparse), f"q {_CACHE} {_LISTS} {_FORWARD}"
    ),
    "attention_backward": Operation(
        as_programs(prepare_backward), f"{_BACKWARD} {_SCORING} return_dmask"
    ),
    "sparse_attention_backward": Operation(
        as_programs(prepare_sparse_backward), f"{_BACKWARD} {_LISTS}"
    ),
    "lightning_indexer": Operation(
        as_programs(prepare_indexer),
        f"q {_KEYS} scale {_KEY_RANGE} weights top_k return_scores seq_major "
        "indices_out scores_out",
    ),
}
