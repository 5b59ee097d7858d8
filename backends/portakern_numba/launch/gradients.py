"""Make room for ``dq``, ``dk`` and ``dv``."""

import numpy as np

from portakern._contract.backend import allocate
from portakern._contract.calls import BackwardCall
from portakern._contract.dtypes import Array, dtype_name
from portakern_numba.jobs import Gradient
from portakern_numba.launch.planning import Precision, round_up


def begin_gradients(
    call: BackwardCall, precision: Precision, whole_vectors: bool
) -> list[Gradient]:
    """With `whole_vectors`, sums whose rows end within a vector are kept apart."""
    gradients = []
    places = (call.q, call.dq_out), (call.kv.k, call.dk_out), (call.kv.v, call.dv_out)
    for like, result in places:
        if result is None:
            dtype = np.dtype(precision.acc_dtype) if call.unrounded else like.dtype
            result = allocate(np.empty, like.shape, dtype, call.seq_major)
        padded = round_up(like.shape[3], precision.lanes)
        fits = padded == like.shape[3] or not whole_vectors
        if fits and dtype_name(result) == precision.acc_dtype:
            gradients.append(Gradient(result, None))
        else:
            sums = np.empty((*like.shape[:3], padded), precision.acc_dtype)
            gradients.append(Gradient(sums, result))
    return gradients


def results_of(*gradients: Gradient) -> tuple[Array, ...]:
    return tuple(x.sums if x.rounded is None else x.rounded for x in gradients)
