"""Cut work into blocks of bounded size, and join the results."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from portakern._contract.backend import Operation
from portakern._contract.calls import Call, KeyedCall, Results, RopeCall
from portakern._contract.dtypes import Array, acc_dtype, dtype_name
from portakern._contract.fields import arrays_of
from portakern._contract.lists import blocks_of, is_sparse
from portakern._contract.namespaces import namespace_of
from portakern._portable.softmax import RunningSoftmax

BLOCK_ELEMENTS = 1 << 20
KEY_BLOCK = 1024
_QUERY_BLOCK = 256
_MANY_TILES = 1 << 20
WORTH_RESERVING = 1 << 28


def operation(function: Callable[[Any], Results], fields: str) -> Operation:
    """Wrap a function in what they all need. Array code has nothing to prepare."""

    def run(call: Call) -> Results:
        if call.is_empty and _is_long_and_void(call):
            return _void_results(call)
        # Results grow block by block, so one that cannot fit would fail only late.
        for shape, _, _ in call.results:
            if prod(shape) > WORTH_RESERVING:
                space = Workspace(call.q)
                space.xp.empty(shape, dtype=space.xp.int16, device=space.device)
        # Infinities and NaN are ordinary values in masked attention.
        with np.errstate(all="ignore"):
            return function(call)

    return Operation(lambda _: run, fields)


def _is_long_and_void(call: Call) -> bool:
    """Say whether a call gives no elements, and yet would take many blocks.

    A short one takes the usual way, which keeps its results in autograd's graph.
    """
    batch, heads, q_len, _ = call.q.shape
    keys = 0 if isinstance(call, RopeCall) else keys_listed(call)
    steps = (batch, 1), (heads, 1), (q_len, _QUERY_BLOCK), (keys, KEY_BLOCK)
    tiles = prod([size // step + 1 for size, step in steps])
    # A fourth result is a bias's gradient, which is then a sum of nothing.
    return all(0 in x.shape for x in call.results[:3]) and tiles > _MANY_TILES


def _void_results(call: Call) -> Results:
    space = Workspace(call.q)
    # NumPy's namespace has no bfloat16, so dtypes come from the arguments first.
    dtypes = {dtype_name(x): x.dtype for x in arrays_of(call).values()}
    return tuple(
        space.full(
            shape, 0, dtypes[name] if name in dtypes else getattr(space.xp, name)
        )
        for shape, name, _ in call.results
    )


def keys_listed(call: KeyedCall) -> int:
    """Count the keys that a query may choose from: those of its slots, or else all."""
    if not is_sparse(call):
        return call.kv.kv_len
    slots: int = call.indices.shape[-1]
    return slots * blocks_of(call).keys


class Block(NamedTuple):
    """A block of queries."""

    rows: slice
    heads: slice
    queries: slice


class Workspace:
    """The namespace, device and accumulation dtype that a call computes in."""

    def __init__(self, like: Array) -> None:
        self.xp = namespace_of(like)
        # JAX moves constants to where they are used, even across several devices.
        follows = array_api_compat.is_jax_array(like) or not hasattr(like, "device")
        self.device = None if follows else array_api_compat.device(like)
        self.dtype = getattr(self.xp, acc_dtype(like))

    def widen(self, array: Array) -> Array:
        return self.xp.astype(array, self.dtype, copy=False)

    def narrow(self, array: Array, like: Array, unrounded: bool = False) -> Array:
        return array if unrounded else self.xp.astype(array, like.dtype, copy=False)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def softmax(self, q: Array, value_dim: int) -> RunningSoftmax:
        zeros = (self.full((*q.shape[:-1], width), 0.0) for width in (value_dim, 1))
        return RunningSoftmax(self.xp, *zeros)

    def arange(self, run: slice) -> Array:
        return self.xp.arange(run.start, run.stop, device=self.device)

    def join(self, parts: Iterable[Results], axis: int) -> Results:
        """Concatenate the first results of all parts, the second ones, and so on."""
        return tuple(
            column[0] if len(column) == 1 else self.xp.concat(column, axis=axis)
            for column in zip(*parts, strict=True)
        )

    def over_heads(
        self, function: Callable[[slice, slice], Results], call: KeyedCall, cost: int
    ) -> Results:
        """Apply a function to blocks of batch rows and key heads.

        `cost` counts the temporary elements that one head of one row needs.
        """
        batch, heads = call.q.shape[0], call.kv.kv_heads
        head_runs = runs(heads, fitting(cost))
        return self.join(
            (
                self.join((function(rows, run) for run in head_runs), axis=1)
                for rows in runs(batch, fitting(cost * heads))
            ),
            axis=0,
        )

    def over_queries(
        self,
        function: Callable[[Block, slice], Results],
        call: KeyedCall,
        step: int,
        cost: int,
    ) -> Results:
        """Apply a function to each block of `step` queries, with its key heads."""

        def for_heads(rows: slice, kv_heads: slice) -> Results:
            heads = query_heads(kv_heads, call)
            blocks = (Block(rows, heads, run) for run in runs(call.q.shape[2], step))
            return self.join((function(block, kv_heads) for block in blocks), axis=2)

        return self.over_heads(for_heads, call, cost)

    def by_key_head(self, array: Array, kv_heads: int) -> Array:
        """Stack each group's query heads, so that one product serves them all."""
        batch, heads, length, dim = array.shape
        rows = heads // max(kv_heads, 1) * length
        return self.xp.reshape(array, (batch, kv_heads, rows, dim))

    def grouped_product(self, per_query_head: Array, per_key_head: Array) -> Array:
        product = self.by_key_head(per_query_head, per_key_head.shape[1]) @ per_key_head
        shape = (*per_query_head.shape[:-1], per_key_head.shape[-1])
        return self.xp.reshape(product, shape)


def fitting(cost: int) -> int:
    """Count the items of this cost that make a block."""
    return max(1, BLOCK_ELEMENTS // max(cost, 1))


def runs(size: int, step: int) -> list[slice]:
    """Cut an axis into slices. An empty axis gives one, which keeps the shapes."""
    # Counting the slices, not the items, lets a compiler keep `size` symbolic.
    count = max((size + step - 1) // step, 1)
    return [slice(i * step, min(i * step + step, size)) for i in range(count)]


def take(array: Array | None, *slices: slice) -> Array:
    """Slice the leading axes of an optional array, leaving those that broadcast."""
    if array is None:
        return None
    axes = zip(slices, array.shape, strict=False)
    return array[(*(slice(None) if size == 1 else run for run, size in axes), ...)]


def group_size(call: KeyedCall) -> int:
    """Count the query heads that read one key head."""
    group: int = call.q.shape[1] // max(call.kv.kv_heads, 1)
    return group


def query_heads(kv_heads: slice, call: KeyedCall) -> slice:
    group = group_size(call)
    return slice(kv_heads.start * group, kv_heads.stop * group)


def plan_tiles(call: KeyedCall) -> tuple[int, int]:
    """Return the queries in a tile, and the elements that one key head's tile needs."""
    width = call.q.shape[3] + (0 if call.kv.v is None else call.kv.value_dim)
    keys = min(call.kv.kv_len, KEY_BLOCK)
    per_query = group_size(call) * (keys + width)
    queries = max(1, min(call.q.shape[2], _QUERY_BLOCK, fitting(per_query)))
    return queries, queries * per_query + keys * width
