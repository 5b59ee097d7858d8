"""Launch the lightning indexer's kernel."""

import math

from array_api_compat import array_namespace

from portakern._contract.backend import Run
from portakern._contract.calls import IndexerCall, Results
from portakern._contract.dtypes import Array
from portakern_nki.kernels.indexer import lightning_indexer
from portakern_nki.launch.arrays import (
    beside,
    check_keyed_call,
    check_keyed_form,
    check_limit,
    narrow,
    stored,
    strides,
)
from portakern_nki.launch.program import launch
from portakern_nki.launch.scoring import key_bounds
from portakern_nki.launch.size import check_size, indexer_size
from portakern_nki.launch.spans import key_spans

MAX_TOP_K = 4096  # what SBUF can hold beside a chunk of new keys


def prepare(form: IndexerCall) -> Run:
    check_keyed_form(form)
    return run


def run(call: IndexerCall) -> Results:
    check_keyed_call(call)
    count = min(call.top_k, call.kv.kv_len)
    check_limit("top_k", count, MAX_TOP_K)
    spans = key_spans(call)
    check_size(indexer_size(call, spans, count))
    seq_major = _is_seq_major(call.kv.k)
    indices, scores = launch(
        lightning_indexer,
        stored(call.q, seq_major),
        stored(call.kv.k, seq_major),
        narrow(call.weights)[..., None],
        key_bounds(call),
        spans,
        count,
        seq_major,
    )
    return _pad(indices, call.top_k, -1), _pad(scores, call.top_k, -math.inf)


def _is_seq_major(k: Array) -> bool:
    """Choose the order of axes that spares the keys a copy."""
    steps = strides(k)
    return steps is not None and steps[1] < steps[2]


def _pad(array: Array, width: int, value: float) -> Array:
    if array.shape[3] == width:
        return array
    xp, shape = array_namespace(array), (*array.shape[:3], width - array.shape[3])
    unused = xp.full(shape, value, dtype=array.dtype, device=beside(array))
    return xp.concat([array, unused], axis=3)
