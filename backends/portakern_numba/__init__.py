"""portakern's CPU back end: Numba kernels in explicit vector code, on all cores.

`launch` plans a call's tasks and `runtime` runs them. The arithmetic is in `kernels`,
written in the small vector language of `simd`.
"""

from portakern._contract import get_num_threads
from portakern._contract.backend import Operation
from portakern._contract.dtypes import EIGHT_BITS, FLOATS
from portakern_numba.launch.attention import prepare_attention
from portakern_numba.launch.backward import prepare_backward, prepare_sparse_backward
from portakern_numba.launch.catalogue import list_kernels
from portakern_numba.launch.exchange import prepare_exchange
from portakern_numba.launch.indexer import prepare_indexer
from portakern_numba.launch.merge import merge_parts
from portakern_numba.launch.rope import prepare_rope
from portakern_numba.launch.sparse import prepare_sparse
from portakern_numba.runtime.host import require_host
from portakern_numba.runtime.loading import is_stored, store
from portakern_numba.target import TARGET

__all__ = [
    "DTYPES",
    "OPERATIONS",
    "describe",
    "is_stored",
    "list_kernels",
    "merge_parts",
    "prepare_exchange",
    "store",
]

_RANGES = (
    "q_offset behind ahead start stop q_offsets starts stops "
    "first_head first_query first_key"
)
_SCORES = f"softcap mask bias alibi_slopes dropout seed seeds batch_rows {_RANGES}"
_KEYS = "k block_table k_scale k_factor"
_FORWARD = (
    f"q {_KEYS} v v_scale v_factor scale sinks return_lse unrounded seq_major "
    "out lse_out return_rest"
)
_BACKWARD = (
    "q k v scale result dout lse lse_rest dlse unrounded seq_major return_dbias "
    "dq_out dk_out dv_out dbias_out"
)
_LISTS = f"indices q_block k_block bias {_RANGES}"

OPERATIONS = {
    "rope": Operation(
        prepare_rope,
        "q k cos sin offset offsets positions interleaved inverse "
        "q_weight k_weight eps seq_major q_out k_out",
    ),
    "attention": Operation(prepare_attention, f"{_FORWARD} {_SCORES}"),
    "sparse_attention": Operation(prepare_sparse, f"{_FORWARD} {_LISTS}"),
    "attention_backward": Operation(
        prepare_backward, f"{_BACKWARD} {_SCORES} return_dmask"
    ),
    "sparse_attention_backward": Operation(
        prepare_sparse_backward, f"{_BACKWARD} {_LISTS}"
    ),
    "lightning_indexer": Operation(
        prepare_indexer,
        f"q {_KEYS} scale {_RANGES} weights top_k return_scores seq_major "
        "indices_out scores_out",
    ),
}
DTYPES = "bool", "int32", "int64", *FLOATS, *EIGHT_BITS


def describe() -> str:
    require_host()
    pairs = f", {TARGET.pair_product} for bfloat16" if TARGET.pair_product else ""
    vectors = f"{TARGET.registers.name} vectors{pairs}"
    return f"{TARGET.cpu}, {vectors}, {get_num_threads()} threads"
