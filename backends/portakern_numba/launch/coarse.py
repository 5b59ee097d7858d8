"""Make a backward call right where its ``lse`` is too large to hold the sums."""

import numpy as np

from portakern._contract.calls import AttentionCall, BackwardCall, KeyValues
from portakern._contract.dtypes import Array
from portakern._contract.fields import form_of
from portakern._contract.lse import agree, is_coarse, refine
from portakern_numba.launch.attention import prepare_attention
from portakern_numba.launch.planning import any_coarse, keeps_digits, pair_dtype
from portakern_numba.launch.sparse import prepare_sparse


def without_rest(call: BackwardCall) -> BackwardCall:
    """Return a call with the same gradients, whose ``lse`` needs no rest.

    Leaving the rest out multiplies a row's weights by ``exp(rest)``, and its gradients
    are linear in ``dout`` and ``dlse``. So dividing those spares the kernel the work.
    """
    lse, rest = call.lse, call.lse_rest
    if not any_coarse(lse):
        return call
    with np.errstate(all="ignore"):
        if rest is None:
            lse, rest = _refined(call)
        factors = np.exp(-rest)
        dout = np.multiply(call.dout, factors[..., None], dtype=lse.dtype)
        dlse = None if call.dlse is None else call.dlse * factors
    return call._replace(lse=lse, dout=dout, dlse=dlse)


def _refined(call: BackwardCall) -> tuple[Array, Array]:
    kv = KeyValues(call.kv.k, call.kv.k[..., :1])  # Any values do, and few cost least.
    plain = AttentionCall(call.q, kv, call.scoring, call.indices, return_lse=True)
    plain = plain._replace(q_block=call.q_block, k_block=call.k_block)
    prepare = prepare_attention if call.indices is None else prepare_sparse
    exact = plain._replace(return_rest=True, unrounded=keeps_digits(call))
    _, own, rest = prepare(form_of(exact), may_decode=False)(exact)
    lse = call.lse
    # It may be another kernel's, and each rounds the logits in its own way.
    others = [plain, plain._replace(unrounded=True)] if pair_dtype(plain) else [plain]
    for other in others:
        if (is_coarse(np, lse) & ~agree(np, lse, own)).any():
            _, as_forward = prepare(form_of(other))(other)
            lse = np.where(agree(np, lse, as_forward), own, lse)
    return refine(np, lse, own, rest)
