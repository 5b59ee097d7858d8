"""Make a backward call right where its ``lse`` is too large to hold the sums."""

import numpy as np

from portakern._contract.calls import AttentionCall, BackwardCall, KeyValues
from portakern._contract.fields import form_of
from portakern._contract.lse import refine
from portakern_numba.launch.attention import prepare_attention
from portakern_numba.launch.planning import any_coarse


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
            lse, rest = refine(np, lse, *_own_lse(call))
        factors = np.exp(-rest)
        dout = np.multiply(call.dout, factors[..., None], dtype=lse.dtype)
        dlse = None if call.dlse is None else call.dlse * factors
    return call._replace(lse=lse, dout=dout, dlse=dlse)


def _own_lse(call: BackwardCall) -> tuple[np.ndarray, ...]:
    kv = KeyValues(call.kv.k, call.kv.k[..., :1])  # Any values do, and few cost least.
    forward = AttentionCall(call.q, kv, call.scoring, return_lse=True, return_rest=True)
    return prepare_attention(form_of(forward), may_decode=False)(forward)[1:]
