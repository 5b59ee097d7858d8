"""Launch the kernel for attention's gradients."""

from math import inf

import numpy as np
from array_api_compat import array_namespace, is_numpy_array

from portakern._contract.backend import Run
from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array
from portakern._contract.lse import is_coarse, refine
from portakern_nki.kernels.attention import softmax_sums
from portakern_nki.kernels.backward import attention_backward
from portakern_nki.launch.arrays import (
    cast,
    check_keyed_call,
    check_keyed_form,
    stored,
)
from portakern_nki.launch.program import launch
from portakern_nki.launch.rows import Rows
from portakern_nki.launch.scoring import Lowered, lower
from portakern_nki.launch.size import backward_size, check_size
from portakern_nki.launch.spans import key_spans


def prepare(form: BackwardCall) -> Run:
    check_keyed_form(form)
    return run


def run(call: BackwardCall) -> Results:
    check_keyed_call(call)
    addend_shape = tuple(call.results[3].shape) if call.addend else None
    rows, seq_major = Rows(call, addend_shape), call.seq_major
    spans, resums = key_spans(call, rows.folds), _may_be_coarse(call)
    check_size(backward_size(call, rows, spans, resums))
    q, lowered = rows.to_kernel(call.q), lower(call, rows, spans)
    dq, dk, dv, *copies = launch(
        attention_backward,
        q,
        stored(call.kv.k, seq_major),
        stored(call.kv.v, seq_major),
        rows.to_kernel(call.result),
        rows.to_kernel(call.dout),
        rows.fold(_refined_lse(call, q, lowered, resums)),
        None if call.dlse is None else rows.fold(call.dlse[..., None]),
        None if addend_shape is None else rows.folded_shape(addend_shape),
        *lowered,
    )
    daddend = [x if len(x) == call.results[3].shape[0] else x[0] + x[1] for x in copies]
    dk, dv = stored(dk, seq_major), stored(dv, seq_major)
    return rows.from_kernel(dq), dk, dv, *(x.reshape(addend_shape) for x in daddend)


def _may_be_coarse(call: BackwardCall) -> bool:
    if call.lse_rest is not None:
        return False
    # To ask whether any row is coarse would wait for a device, and fail on a tracer.
    return not is_numpy_array(call.lse) or bool(is_coarse(np, call.lse).any())


def _refined_lse(call: BackwardCall, q: Array, lowered: Lowered, resums: bool) -> Array:
    """Stack lse and, unless it is known to need none, its rest. `q` is the kernel's."""
    lse, rest, xp = call.lse, call.lse_rest, array_namespace(call.lse)
    if resums:
        if call.dout.dtype != q.dtype:
            q = cast(q, "float32")  # Both kernels must round their logits alike.
        k = stored(call.kv.k, call.seq_major)
        sums = launch(softmax_sums, q, k, None, 1, *lowered[:-2], None)
        shift, row_sum = (x.reshape(lse.shape) for x in sums)
        with np.errstate(all="ignore"):  # `refine` passes over what is not finite.
            row_max, log_sum = -shift, xp.log(row_sum)
            own = row_max + log_sum
            lse, rest = refine(xp, lse, own, (row_max - own) + log_sum)
    # A mask and a bias may add up to -inf at all the keys that a query sees.
    lse = xp.where(lse == -inf, 0.0, lse)
    return lse[..., None] if rest is None else xp.stack([lse, rest], axis=-1)
