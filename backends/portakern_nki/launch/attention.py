"""Launch the attention kernel."""

from array_api_compat import array_namespace

from portakern._contract.backend import Run
from portakern._contract.calls import AttentionCall, Results
from portakern_nki.kernels.attention import attention
from portakern_nki.launch.arrays import (
    check_keyed_call,
    check_keyed_form,
    launch,
    stored,
)
from portakern_nki.launch.rows import Rows
from portakern_nki.launch.scoring import lower


def prepare(form: AttentionCall) -> Run:
    check_keyed_form(form)
    return run


def run(call: AttentionCall) -> Results:
    check_keyed_call(call)
    rows, sinks = Rows(call), call.sinks
    if sinks is not None:
        shape = (1, *rows.shape[1:], 1)
        sinks = array_namespace(sinks).broadcast_to(sinks[:, None, None], shape)
        sinks = rows.fold(sinks)
    k, v = stored(call.kv.k, call.seq_major), stored(call.kv.v, call.seq_major)
    q, lowered = rows.to_kernel(call.q), lower(call, rows)
    out, *lses = launch(attention, q, k, v, sinks, call.return_rest, *lowered)
    return rows.from_kernel(out), *(x.reshape(rows.shape) for x in lses)
