"""Turn the front end's arrays and records into the kernels' structs."""

from portakern import _contract
from portakern._contract import Array, DeclinedError, dtype_name
from portakern_cupy.jobs import (
    ABSENT,
    DTYPE_CODES,
    KeyRange,
    Scoring,
    Shape,
    Tensor,
)

VECTOR_BYTES = 16

_LONGEST = 2**30 - 2**20  # so that a position plus a length plus a tile fits an int


def check_lengths(**lengths: int) -> None:
    """Decline lengths that kernels hold in 32 bits. Offsets have 64."""
    for name, length in lengths.items():
        if length > _LONGEST:
            raise DeclinedError(
                f"{name} is {length}, and its kernels take at most {_LONGEST}; "
                "split the call"
            )


def shape_of(q: Array, k: Array, v: Array) -> Shape:
    _, q_heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, value_dim = v.shape
    group = q_heads // kv_heads
    check_lengths(
        q_heads=q_heads,
        queries_per_key_head=q_len * group,
        kv_len=kv_len,
        head_dim=max(head_dim, value_dim),
    )
    return Shape(kv_heads, group, q_len, kv_len, head_dim, value_dim)


def tensor(array: Array | None, axes: str = "bhsd") -> Tensor:
    """Describe an array. `axes` names those it has of batch, head, seq and dim."""
    if array is None:
        return ABSENT
    strides = array.strides
    if axes != "bhsd" or 1 in array.shape:
        given = zip(axes, array.shape, strides, strict=True)
        by_axis = {axis: stride for axis, size, stride in given if size > 1}
        strides = [by_axis.get(axis, 0) for axis in "bhsd"]
    batch, head, seq, dim = strides
    address, itemsize = array.data.ptr, array.itemsize
    rows = address | batch | head | seq
    if (rows | dim) % itemsize:  # The adapter copies CuPy arrays like this.
        raise DeclinedError("an array's elements are not aligned to their own size")
    vectors = rows % VECTOR_BYTES == 0 and dim == itemsize
    dtype = DTYPE_CODES[dtype_name(array)]
    return Tensor(address, batch, head, seq, dim, dtype, vectors)


def key_range_of(keys: _contract.KeyRange) -> KeyRange:
    starts, stops = tensor(keys.starts, "bs"), tensor(keys.stops, "bs")
    return KeyRange(
        starts, stops, keys.band_start, keys.band_stop, keys.start, keys.stop
    )


def scoring_of(scoring: _contract.Scoring) -> Scoring:
    mask, keys = tensor(scoring.mask), key_range_of(scoring.keys)
    return Scoring(mask, keys, scoring.scale, scoring.softcap or 0.0)
