"""Every operation in array-API code, in blocks of bounded size.

It runs on any array library, on the arrays' own device. Nothing is written in
place, so it also suits immutable arrays and automatic differentiation.
"""

from portakern._contract.dtypes import EIGHT_BITS, FLOATS
from portakern._portable import (
    attention,
    backward,
    indexer,
    rope,
    sparse,
    sparse_backward,
    weights,
)
from portakern._portable.blocks import operation

_KEYS = (
    "q k scale q_offset behind ahead start stop q_offsets starts stops "
    "first_head first_query first_key"
)
_SCORES = f"{_KEYS} softcap mask bias alibi_slopes dropout seed seeds batch_rows"
_VALUES = f"{_SCORES} v unrounded seq_major"
_CACHE = "block_table k_scale k_factor"
_ATTENTION = f"{_CACHE} v_scale v_factor sinks return_lse return_rest"
_LISTS = f"{_KEYS} v indices q_block k_block bias unrounded seq_major"
_BACKWARD = "result dout lse lse_rest dlse return_dbias"

DTYPES = (*FLOATS, *EIGHT_BITS, "bool", "int32", "int64")
OPERATIONS = {
    "rope": operation(
        rope.run,
        "q k cos sin offset offsets positions interleaved inverse q_weight k_weight "
        "eps seq_major",
    ),
    "attention": operation(attention.run, f"{_VALUES} {_ATTENTION}"),
    "attention_backward": operation(
        backward.run, f"{_VALUES} {_BACKWARD} return_dmask"
    ),
    "attention_weights": operation(weights.run, f"{_SCORES} sinks"),
    "lightning_indexer": operation(
        indexer.run, f"{_KEYS} {_CACHE} weights top_k return_scores seq_major"
    ),
    "sparse_attention": operation(sparse.run, f"{_LISTS} {_ATTENTION}"),
    "sparse_attention_backward": operation(
        sparse_backward.run, f"{_LISTS} {_BACKWARD}"
    ),
}


def describe() -> str:
    return "array-API code, for any array library"
