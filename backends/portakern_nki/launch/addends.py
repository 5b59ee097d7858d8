"""Lower what is added to the scores: masks, biases and ALiBi."""

import numpy as np
from array_api_compat import array_namespace

from portakern._contract.calls import KeyedCall
from portakern._contract.dtypes import FLOATS, Array, dtype_name
from portakern._contract.key_range import FAR, band_of, count_from, shift_and_clip
from portakern._contract.namespaces import namespace_of
from portakern_nki.kernels.selection import FMIN, FMIN_STEP
from portakern_nki.launch.arrays import beside, cast, upload


def narrow_mask(mask: Array) -> Array:
    """Turn float64 into float32 that hides the same keys, no more and no fewer."""
    if dtype_name(mask) != "float64":
        return mask
    xp = array_namespace(mask)
    biases = xp.clip(mask, min=FMIN + FMIN_STEP)
    return cast(xp.where(mask <= FLOATS["float64"].lowest, mask, biases), "float32")


def narrow_bias(bias: Array) -> Array:
    """Turn float64 into float32, and keep what is finite so."""
    if dtype_name(bias) != "float64":
        return bias
    xp = array_namespace(bias)
    saturated = xp.clip(bias, min=FMIN, max=-FMIN)
    return cast(xp.where(xp.isfinite(bias), saturated, bias), "float32")


def alibi_table(call: KeyedCall) -> Array:
    """Give the `Rules`' ``alibi``, which is data: a new position compiles nothing.

    float32 holds each key's number, but not each position. So that is given as the
    nearest key, and how far past the keys it lies.
    """
    q_len, last_key = call.q.shape[2], call.kv.kv_len - 1
    given, diagonal = call.scoring.keys.q_offsets, band_of(call).diagonal
    offsets = np.zeros((1, 1), np.int64) if given is None else given
    xp = namespace_of(offsets)
    nearest = count_from(xp, offsets, diagonal, q_len, last_key)
    nearest = shift_and_clip(xp, nearest, 0, 0, last_key)
    # Adding the queries' numbers as integers could overflow JAX's int32.
    past = cast(shift_and_clip(xp, offsets, diagonal, -FAR, FAR) - nearest, "float32")
    past = past + xp.arange(q_len, dtype=xp.float32, device=beside(offsets))
    parts = [x[:, None] for x in (cast(nearest, "float32"), past)]
    if given is None:
        parts = [upload(part, call.q) for part in parts]
    slopes = call.scoring.alibi_slopes
    xp = array_namespace(slopes)
    return xp.stack(xp.broadcast_arrays(*parts, -slopes[None, :, None]), axis=-1)
