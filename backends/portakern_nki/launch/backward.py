"""Launch the kernel for attention's gradients."""

from portakern._contract.backend import Run
from portakern._contract.calls import BackwardCall, Results
from portakern_nki.kernels.backward import attention_backward
from portakern_nki.launch.arrays import (
    check_keyed_call,
    check_keyed_form,
    launch,
    stored,
)
from portakern_nki.launch.scoring import Rows, lower


def prepare(form: BackwardCall) -> Run:
    check_keyed_form(form)
    return run


def run(call: BackwardCall) -> Results:
    check_keyed_call(call)
    rows, seq_major = Rows(call), call.seq_major
    dq, dk, dv = launch(
        attention_backward,
        rows.to_kernel(call.q),
        stored(call.kv.k, seq_major),
        stored(call.kv.v, seq_major),
        rows.to_kernel(call.result),
        rows.to_kernel(call.dout),
        rows.fold(call.lse[..., None]),
        None if call.dlse is None else rows.fold(call.dlse[..., None]),
        *lower(call, rows),
    )
    return rows.from_kernel(dq), stored(dk, seq_major), stored(dv, seq_major)
