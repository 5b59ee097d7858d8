"""Turn the front end's arrays and records into the kernels' structs."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np

from portakern._contract import calls
from portakern._contract.backend import DeclinedError
from portakern._contract.calls import KeyedCall, Result
from portakern._contract.dropout import threshold
from portakern._contract.dtypes import Array
from portakern._contract.fields import Spec
from portakern._contract.gpu_memory import ALIGNMENT
from portakern._contract.key_range import Band
from portakern_cupy.jobs import (
    ABSENT,
    DTYPE_CODES,
    Alibi,
    Cache,
    Dropout,
    KeyRange,
    Scale,
    Scoring,
    Shape,
    Tensor,
)

Describe: TypeAlias = Callable[[Array], Tensor]

VECTOR_BYTES = ALIGNMENT  # A reused launch knows no more of an address than this.

_LONGEST = 2**30 - 2**20  # so that a position plus a length plus a tile fits an int


def check_length(name: str, length: int) -> None:
    """Decline a length too long for the kernels' 32 bits. Offsets have 64."""
    if length > _LONGEST:
        raise DeclinedError(
            f"{name} is {length}, and its kernels take at most {_LONGEST}; "
            "split the call"
        )


class Sizes(NamedTuple):
    """The sizes that a form fixes: all but ``kv_len``."""

    batch: int
    kv_heads: int
    group: int  # query heads for each key head
    q_len: int
    head_dim: int
    value_dim: int

    def shape(self, kv_len: int) -> Shape:
        check_length("kv_len", kv_len)
        batch, kv_heads, group, q_len, head_dim, value_dim = self
        return Shape(kv_heads, group, q_len, kv_len, head_dim, value_dim, batch)


def sizes_of(form: KeyedCall) -> Sizes:
    batch, q_heads, q_len, head_dim = form.q.shape
    kv_heads = form.kv.kv_heads
    value_dim = head_dim if form.kv.v is None else form.kv.value_dim
    group = q_heads // kv_heads
    check_length("q_heads", q_heads)
    check_length("queries_per_key_head", q_len * group)
    check_length("head_dim", max(head_dim, value_dim))
    return Sizes(batch, kv_heads, group, q_len, head_dim, value_dim)


def prepare_tensor(spec: Spec | Result | None, axes: str = "bhsd") -> Describe:
    """Return a function that describes such arrays to the kernels.

    `axes` names those that they have of batch, head, seq and dim.
    """
    if spec is None:
        return lambda _: ABSENT
    dtype, itemsize = DTYPE_CODES[spec.dtype], np.dtype(spec.dtype).itemsize
    varying = [i for i, size in enumerate(spec.shape) if not isinstance(size, int)]
    # An axis that is missing or of size 1 takes the 0 that follows the strides.
    places = {axis: i for i, axis in enumerate(axes) if spec.shape[i] != 1}
    arrange = itemgetter(*(places.get(axis, -1) for axis in "bhsd"))

    def describe(array: Array) -> Tensor:
        strides = [*array.strides, 0]
        for i in varying:
            if array.shape[i] == 1:
                strides[i] = 0
        batch, head, seq, dim = arrange(strides)
        address = array.address
        rows = address | batch | head | seq
        if (rows | dim) % itemsize:  # The adapter copies CuPy arrays like this.
            raise DeclinedError("an array's elements are not aligned to their own size")
        vectors = rows % VECTOR_BYTES == 0 and dim == itemsize
        return Tensor(address, batch, head, seq, dim, dtype, vectors)

    return describe


def broadcast(tensor: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """Let any index reach the one element of each axis of size 1."""
    strides = tensor.batch_stride, tensor.head_stride, tensor.seq_stride
    pairs = zip((*strides, tensor.dim_stride), shape, strict=True)
    kept = (stride if size > 1 else 0 for stride, size in pairs)
    return Tensor(tensor.data, *kept, tensor.dtype, tensor.vectors)


def prepare_cache(form: calls.KeyValues) -> Callable[[calls.KeyValues], Cache]:
    if not form.is_cache:
        nothing = Cache()
        return lambda _: nothing
    table = prepare_tensor(form.block_table, "bs")
    k_scale, v_scale = (prepare_tensor(x, "bhs") for x in (form.k_scale, form.v_scale))

    def describe(kv: calls.KeyValues) -> Cache:
        pages, _, page_size, _ = kv.k.shape
        check_length("the number of pages", pages)
        return Cache(
            table(kv.block_table),
            Scale(k_scale(kv.k_scale), kv.k_factor or 0.0),
            Scale(v_scale(kv.v_scale), kv.v_factor or 0.0),
            *(pages, page_size),
        )

    return describe


def has_range_arrays(form: calls.KeyRange) -> bool:
    return any((form.q_offsets, form.starts, form.stops))


def prepare_key_range(
    form: calls.KeyRange,
) -> Callable[[calls.KeyRange, Band], KeyRange]:
    if not has_range_arrays(form):
        return lambda _, band: KeyRange(ABSENT, ABSENT, ABSENT, *band)
    q_offsets, starts, stops = (
        prepare_tensor(x, "bs") for x in (form.q_offsets, form.starts, form.stops)
    )
    return lambda keys, band: KeyRange(
        q_offsets(keys.q_offsets), starts(keys.starts), stops(keys.stops), *band
    )


def prepare_scoring(form: KeyedCall) -> Callable[[calls.Scoring, Band], Scoring]:
    options, last_query = form.scoring, form.q.shape[2] - 1
    mask, keys = prepare_tensor(options.mask), prepare_key_range(options.keys)
    bias, slopes = (
        prepare_tensor(options.bias),
        prepare_tensor(options.alibi_slopes, "h"),
    )
    rows, seeds = (prepare_tensor(x, "b") for x in (options.batch_rows, options.seeds))

    def describe(given: calls.Scoring, band: Band) -> Scoring:
        scoring = Scoring(
            mask(given.mask), keys(given.keys, band), given.scale, given.softcap or 0.0
        )
        if given.bias is not None:
            scoring.bias = bias(given.bias)
        if given.alibi_slopes is not None:
            scoring.alibi = Alibi(slopes(given.alibi_slopes), last_query)
        if given.dropout is not None:
            scoring.dropout = Dropout(
                *(rows(given.batch_rows), seeds(given.seeds), given.seed or 0),
                *(*given.origin, 1 / (1 - given.dropout), threshold(given.dropout)),
            )
        return scoring

    return describe
