"""Give keys and values of 8 bits their scales.

Rows that are staged are scaled there. Decoding reads rows where they lie, and scales
each key's score or weight instead, which is less work.
"""

from typing import Any

from portakern._contract.calls import KeyValues
from portakern_numba.kernels.pages import Keys, list_stored
from portakern_numba.kernels.rows import (
    list_copies,
    read_8_bits,
    read_numbers,
    stage_rows,
)
from portakern_numba.kernels.tile import cut, fill, scale
from portakern_numba.simd import (
    Pointer,
    address_of,
    extra,
    fma,
    inline,
    lanes,
    load,
    routine,
    store,
)
from portakern_numba.simd.matrices import Matrix

OF_K, OF_V = False, True


@inline
def stage_stored(
    target: Matrix,
    addresses: Pointer,
    kv: KeyValues,
    scratch: Any,
    keys: Keys,
    of_v: bool,
) -> None:
    """Widen and scale the listed rows of k or v, and list the copies in their place."""
    if not stage_8_bits(False, target, addresses, kv, scratch, keys, of_v):
        stage_rows(target, kv.v if of_v else kv.k, addresses, keys.length)


@extra
def stage_8_bits(
    otherwise: bool,
    target: Matrix,
    addresses: Pointer,
    kv: KeyValues,
    scratch: Any,
    keys: Keys,
    of_v: bool,
) -> bool:
    """Do that if the rows have 8 bits, and say whether they have."""
    if kv.k.itemsize != 1:
        return otherwise
    _stage(target, addresses, kv, scratch, keys, of_v)
    return True


@routine
def _stage(
    target: Matrix,
    addresses: Pointer,
    kv: KeyValues,
    scratch: Any,
    keys: Keys,
    of_v: bool,
) -> None:
    tensor = kv.v if of_v else kv.k
    read_8_bits(target, tensor, addresses, keys.length)
    list_copies(addresses, target, keys.length)
    _read_scales(kv, scratch, keys, of_v)
    for key in range(keys.length):
        scale(cut(target, key, 0).data, tensor.width, scratch.scales[key])


@extra
def scale_columns(
    terms: Matrix,
    addresses: Pointer,
    kv: KeyValues,
    scratch: Any,
    keys: Keys,
    of_v: bool,
) -> None:
    """Scale a block's scores or weights, rows by keys, for the listed rows."""
    if kv.k.itemsize != 1:
        return
    _read_scales(kv, scratch, keys, of_v)
    if address_of(addresses) == address_of(scratch.addresses):  # from `only_seen`
        for key in range(keys.length):
            if addresses[key] == address_of(scratch.zeros):
                scratch.scales[key] = 0.0
    for key in range(0, keys.length, lanes(terms.data)):
        # Infinity becomes NaN, as in a sum of scaled channels. Else it could hide.
        scales = load(scratch.scales + key)
        scales = fma(scales, 0.0, scales)
        for row in range(keys.block.rows):
            at = cut(terms, row, key).data
            store(at, load(at) * scales)


@routine
def _read_scales(kv: Any, scratch: Any, keys: Keys, of_v: bool) -> None:
    given, factor = (kv.v_scale, kv.v_factor) if of_v else (kv.k_scale, kv.k_factor)
    fill(scratch.scales, keys.length, factor)
    if given.address:
        list_stored(scratch.scale_rows, given, kv, keys)
        read_numbers(scratch.scales, given, scratch.scale_rows, keys.length)
