"""Make a chunk a second time, inside the task that needs it.

A chunk that two passes read would otherwise wait in memory from one to the other, even
where the first pass turns out to have no use for it.
"""

# mypy: allow-untyped-calls

from collections.abc import Mapping
from typing import Any, NamedTuple

from dask.core import get, get_dependencies, istask
from dask.task_spec import DataNode, GraphNode, TaskRef

from portakern._contract.dtypes import Array

# Enough to load, convert and rotate a chunk, but not to repeat earlier layers.
_MOST_TASKS = 32


class Recipe(NamedTuple):
    """The tasks that make a chunk from data that is in memory anyway."""

    key: Any
    tasks: dict[Any, Any]
    names: list[Any]  # the keys of that data
    data: tuple[Any, ...]  # references, until a task is given the values

    def make(self) -> Array:
        pairs = zip(self.names, self.data, strict=True)
        return get(self.tasks | {n: DataNode(n, x) for n, x in pairs}, [self.key])[0]


def recipe_for(graph: Mapping[Any, Any], key: Any) -> Recipe | None:
    """Return None if the chunk is data already, or costs too much to make again."""
    tasks: dict[Any, Any] = {}
    names: list[Any] = []
    pending = [key]
    while pending:
        if (name := pending.pop()) in tasks or name in names:
            continue
        task, inputs = graph[name], get_dependencies(graph, name) - {name}
        # These are a shuffle, which runs only once, and a future outside the graph.
        if isinstance(task, GraphNode) and (
            task.block_fusion or task.dependencies - {name} != inputs
        ):
            return None
        if inputs or istask(task):
            tasks[name] = task
        else:
            names.append(name)
        if len(tasks) + len(names) > _MOST_TASKS:
            return None
        pending += sorted(inputs, key=str)
    return Recipe(key, tasks, names, tuple(map(TaskRef, names))) if tasks else None
