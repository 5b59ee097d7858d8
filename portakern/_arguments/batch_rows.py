"""Number a call's batch rows, which dropout's pattern depends on."""

import math
from typing import Any

from portakern._contract.calls import Call, RopeCall
from portakern._contract.dtypes import Array
from portakern._libraries import Library
from portakern._libraries.base import is_compiling
from portakern._portable.blocks import Workspace


def with_batch_rows(call: Call, library: Library) -> Call:
    """This comes after the limits: a broadcast batch may have any size."""
    if isinstance(call, RopeCall) or call.scoring.dropout is None:
        return call
    q: Any = call.q
    sizes = [*q.shape[:-1], call.kv.kv_len]
    if 0 in sizes or (call.kv.v is not None and call.kv.value_dim == 0):
        idle = call.scoring._replace(dropout=None, seed=None, seeds=None)
        return call._replace(scoring=idle)  # No weight reaches a result.
    rows = q.then(_number_rows, library, shape=q.shape[:-3], dtype="int64")
    return call._replace(scoring=call.scoring._replace(batch_rows=rows))


def _number_rows(q: Array, library: Library) -> Array:
    """Folding, chunking and mapping the batch axes all lose the rows' own numbers."""
    batch, xp = tuple(q.shape[:-3]), library.xp
    if is_compiling():  # It warns of each cache on the way to a workspace's namespace.
        return xp.arange(math.prod(batch), device=q.device).reshape(batch)
    if not library.takes_host_arguments:
        with library.for_temporaries():
            return xp.reshape(Workspace(q).arange(slice(0, math.prod(batch))), batch)
    rows = xp.arange(batch[0])
    for size in batch[1:]:  # Dask's query planning has no reshape.
        rows = rows[..., None] * size + xp.arange(size)
    return rows
