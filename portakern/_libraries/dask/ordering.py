"""Gather the results of pairs of chunks, in an order that spares memory.

Dask runs tasks in the order in which results need them. Making some results wait
for each other therefore brings their tasks together, so that their inputs can be
dropped. No kernel waits for another, and so none of the parallelism is lost.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from dask.task_spec import TaskRef

from portakern._contract.calls import KeyedCall
from portakern._contract.fields import arrays_of, fields_of
from portakern._libraries.dask.graph import FAN_IN, Graph
from portakern._libraries.dask.grid import Block, Cuts, Grid, Index

Key = TypeVar("Key")

Pairs: TypeAlias = Mapping[tuple[Block, int], TaskRef]
"""A task for each chunk of queries, and each chunk of keys in play, in their order."""


def by_keys(pairs: Pairs) -> Mapping[Index, list[TaskRef]]:
    return _grouped(pairs, _k_index)


def by_bias(pairs: Pairs, axes: Sequence[Cuts]) -> Mapping[Index, list[TaskRef]]:
    """Group results by the chunk of a bias that they read. Its axes may broadcast.

    A bias for each slot has no axis of keys, so all the chunks of keys add to it.
    """

    def index(pair: tuple[Block, int]) -> Index:
        numbers = zip((*pair[0].q_index, pair[1]), axes, strict=False)
        return tuple(0 if cuts == (0, 1) else i for i, cuts in numbers)

    return _grouped(pairs, index)


def by_queries(
    graph: Graph, pairs: Pairs, call: KeyedCall, partial_size: int
) -> Mapping[Index, list[TaskRef]]:
    """Group the pairs' results, so that the larger side streams through memory.

    Dask finishes one chunk of queries at a time, which makes the keys stay.
    """
    if keys_pass(call, partial_size):
        pairs = _together(graph, pairs, _k_index)
    return _grouped(pairs, lambda pair: pair[0].q_index)


def keys_pass(call: KeyedCall, partial_size: int) -> bool:
    """Where all queries meet all keys, one side must stay while the other passes.

    `partial_size` counts the numbers in one partial result for all the queries.
    """
    waiting = FAN_IN * partial_size * max(4, call.q.dtype.itemsize)
    fields = fields_of(call)
    q_side = [x for n, x in arrays_of(call).items() if "keys" not in fields[n].axes]
    return waiting + _bytes(q_side) < _bytes([x for x in call.kv[:2] if x is not None])


def head_by_head(
    graph: Graph, grid: Grid, pairs: Pairs, results: Mapping[Index, TaskRef]
) -> Mapping[Index, TaskRef]:
    """Keep no more keys in memory than one chunk of the batch and heads has.

    Left alone, Dask starts with the cheapest results, wherever they are.
    """
    key_chunks = len(grid.keys) - 1
    if key_chunks == 1 or len(grid.queries) - 1 == 1:
        return results
    heads = len({index[:-1] for index in results})
    band = max(Counter(block for block, _ in pairs).values(), default=0)
    if heads * band < key_chunks:  # A narrow window: all heads' bands are less still.
        return _in_turn(graph, results)
    return _together(graph, results, lambda index: index[:-1]) if heads > 1 else results


def _bytes(arrays: list[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _k_index(pair: tuple[Block, int]) -> Index:
    block, keys = pair
    return block.k_index(keys)


def _grouped(
    tasks: Mapping[Key, TaskRef], group_of: Callable[[Key], Index]
) -> Mapping[Index, list[TaskRef]]:
    groups = defaultdict(list)
    for key, task in tasks.items():
        groups[group_of(key)].append(task)
    return dict(groups)


def _together(
    graph: Graph, tasks: Mapping[Key, TaskRef], group_of: Callable[[Key], Index]
) -> Mapping[Key, TaskRef]:
    """Hold back each result until its whole group has run."""
    signals = {}
    for group, members in _grouped(tasks, group_of).items():
        if len(members) > 1:
            # With a step between, only None passes from one worker to another.
            done = [graph.task("done", _ignore, task) for task in members]
            signals[group] = graph.task("wait", _ignore, *done)
    held = dict(tasks)
    for key, task in tasks.items():
        if group_of(key) in signals:
            held[key] = graph.task("release", _release, task, signals[group_of(key)])
    return held


def _in_turn(graph: Graph, results: Mapping[Index, TaskRef]) -> Mapping[Index, TaskRef]:
    """Hold back each result until those before it in the sequence have run."""
    signals: dict[Index, TaskRef] = {}
    held = {}
    for index, task in results.items():
        earlier = signals.get(index[:-1])
        held[index] = graph.task("release", _release, task, earlier)
        done = graph.task("done", _ignore, task)
        signals[index[:-1]] = graph.task("wait", _ignore, done, earlier)
    return held


def _ignore(*_: object) -> None:
    return None


def _release(result: Any, _: None) -> Any:
    return result
