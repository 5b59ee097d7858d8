"""Find each softmax's sum over all its chunks of keys, before a pass that needs it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from portakern._contract.calls import AttentionCall, KeyValues, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import arrays_of, replace
from portakern._contract.lists import is_sparse
from portakern._contract.lse import is_coarse
from portakern._dispatch import supports
from portakern._libraries.batching import run_on_host
from portakern._libraries.dask.graph import Again, Graph
from portakern._libraries.dask.grid import Block
from portakern._libraries.dask.merge import join
from portakern._libraries.dask.ordering import Pairs


def attend_exactly(call: AttentionCall, backend: str | None) -> Results:
    """Give ``(out, lse, rest)``. Array code finds a rest that the back end cannot."""
    exact = call._replace(return_rest=True)
    if supports(backend or "numba", call.name, "return_rest"):
        return run_on_host(exact, backend)
    out, lse = run_on_host(call, backend)
    if is_coarse(np, lse).any():
        return out, *run_on_host(replace(exact, v=call.kv.v[..., :1]), "portable")[1:]
    return out, lse, np.zeros_like(lse)


def sum_pairs(
    graph: Graph,
    parts: Mapping[tuple[Block, int], Any],
    remade: Collection[str],
    backend: str | None,
) -> tuple[Pairs, Mapping[Block, TaskRef]]:
    """Add tasks that give ``(_, lse, rest)`` for each pair, and for each block.

    Blocks that meet one chunk of keys are left out. For parts that have an ``lse``, the
    tasks give None unless it is coarse. They make the `remade` fields' chunks again.
    """
    numbers = defaultdict(list)
    for block, keys in parts:
        numbers[block].append(keys)
    own, totals = {}, {}
    for block, chunks in numbers.items():
        if len(chunks) == 1:
            continue
        for keys in chunks:
            part = parts[block, keys]
            scoring = part.scoring._replace(dropout=None, seed=None)
            scoring = scoring._replace(seeds=None, batch_rows=None)
            again = {
                n: graph.again(x) for n, x in arrays_of(part).items() if n in remade
            }
            call = AttentionCall(part.q, KeyValues(part.kv.k), scoring, return_lse=True)
            if is_sparse(part):
                call = call._replace(
                    indices=part.indices, q_block=part.q_block, k_block=part.k_block
                )
            given = getattr(part, "lse", None)
            own[block, keys] = graph.task(
                "odds", _sum, replace(call, **again), given, backend
            )
        totals[block] = graph.combine("total", _join, [own[block, n] for n in chunks])
    return own, totals


def share(own: Results, lse: Array, rest: Array) -> Array:
    """Say how much of each query's weight falls on one chunk of keys."""
    _, own_lse, own_rest = own
    logs = (own_lse - lse) + (own_rest - rest)
    return np.where(own_lse == -np.inf, 0, np.exp(np.minimum(logs, 0)))


def _sum(call: AttentionCall, given: Array, backend: str | None) -> Results | None:
    if given is not None and not is_coarse(np, given).any():
        return None
    large = {"k": call.kv.k, "mask": call.scoring.mask, "bias": call.scoring.bias}
    large = {n: x.make() if isinstance(x, Again) else x for n, x in large.items()}
    # One channel of any values will do.
    values = np.zeros((*large["k"].shape[:-1], 1), large["k"].dtype)
    return attend_exactly(replace(call, **large, v=values), backend)


def _join(*parts: Any) -> Results | None:
    return None if parts[0] is None else join(*parts)
