"""Write an operation's tasks, and present their results as Dask arrays."""

# mypy: allow-untyped-calls

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import ensure_dict

from portakern._contract.dtypes import Array
from portakern._contract.fields import AnyCall, arrays_of, fields_of, replace
from portakern._libraries.dask import planning
from portakern._libraries.dask.grid import Cuts, Index, along, lengths
from portakern._libraries.dask.recipes import Recipe, recipe_for
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.numpy import numpy_dtype
from portakern._threads import thread_limit

# Partial results wait in memory until this many neighbours can be combined.
FAN_IN = 4


@dataclass(frozen=True, slots=True)
class Chunk:
    """Stands for a chunk of an argument, until a task is given its values."""

    key: tuple[str | int, ...]
    argument: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def accept(self, values: Array) -> Array:
        """Check the values, which Dask does not: kernels have no bounds checks."""
        values = NUMPY.accept(self.argument, values)
        if values.shape != self.shape or values.dtype != self.dtype:
            error = TypeError if values.shape == self.shape else ValueError
            raise error(
                f"a chunk of {self.argument} must be as its Dask array declares, "
                f"{self.dtype} of shape {self.shape}, got {values.dtype} of shape "
                f"{values.shape}; correct the chunks= or dtype= that made the array"
            )
        return values


class Again(NamedTuple):
    """Stands for a chunk that a task will make for itself, if it needs it."""

    recipe: Recipe
    accept: Callable[[Array], Array]

    def make(self) -> Array:
        return self.accept(self.recipe.make())


def _chunk(argument: str, array: Array, index: Index) -> Chunk:
    """Find a chunk by its leading numbers. Axes of size 1 broadcast."""
    index += (0,) * (array.ndim - len(index))
    index = tuple(min(i, n - 1) for i, n in zip(index, array.numblocks, strict=True))
    shape = tuple(sizes[i] for i, sizes in zip(index, array.chunks, strict=True))
    return Chunk((array.name, *index), argument, shape, array.dtype)


class Output(NamedTuple):
    """A result of a call, whose chunks some tasks give."""

    name: str
    results: Mapping[Index, TaskRef]
    axes: Sequence[Cuts]
    tail: tuple[int, ...]  # the sizes of the axes that follow, in one chunk each
    dtype: str
    item: int = 0  # its place in the tuple that each task gives


class Graph:
    """The tasks of one call. `identity` is everything that its results depend on."""

    def __init__(self, operation: str, *identity: object) -> None:
        self._operation = operation
        self._token = tokenize(operation, _map(_with_strides, np.ndarray, identity))
        self._tasks: dict[Any, Task] = {}
        self._inputs: dict[Any, Array] = {}  # by name
        self._sources: dict[Any, dict[Any, Any]] = {}  # the graphs of some of them
        self._recipes: dict[Any, Recipe | None] = {}

    def cut(self, argument: str, array: Array, axes: Sequence[Cuts]) -> partial[Chunk]:
        """Cut an argument's leading axes, and leave the others whole."""
        chunks: list[tuple[int, ...]] = [(size,) for size in array.shape]
        for axis, cuts in enumerate(axes):
            if array.shape[axis] == cuts[-1]:
                chunks[axis] = lengths(cuts)
        if array.size == 0:  # Dask does not rechunk these.
            array = da.empty(array.shape, dtype=array.dtype, chunks=tuple(chunks))
        elif isinstance(array, np.ndarray):
            array = da.from_array(array, chunks=tuple(chunks))
        else:
            array = array.rechunk(tuple(chunks), method="tasks")
        array = planning.settled(array)
        self._inputs[array.name] = array
        return partial(_chunk, argument, array)

    def cut_call(
        self, call: AnyCall, cuts: Mapping[str, Any]
    ) -> Callable[[Mapping[str, Any]], AnyCall]:
        """Cut each array by its axes. Return a function from chunk numbers to calls."""
        axes = {name: field.axes for name, field in fields_of(call).items()}
        chunks = {
            name: self.cut(name, array, along(axes[name], cuts))
            for name, array in arrays_of(call).items()
        }
        return lambda numbers: replace(
            call, **{n: x(along(axes[n], numbers)) for n, x in chunks.items()}
        )

    def again(self, chunk: Chunk) -> Again | Chunk:
        """Keep a task from depending on a chunk, if that is cheap to make again."""
        name = chunk.key[0]
        if name not in self._sources:
            self._sources[name] = ensure_dict(self._inputs[name].__dask_graph__())
        if chunk.key not in self._recipes:
            self._recipes[chunk.key] = recipe_for(self._sources[name], chunk.key)
        recipe = self._recipes[chunk.key]
        return chunk if recipe is None else Again(recipe, chunk.accept)

    def task(self, step: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        """Add a task. Its arguments are nests of tuples, `Chunk` and other tasks."""
        key = (self._name(step), len(self._tasks))
        inputs: list[TaskRef] = []
        _map(lambda x: inputs.append(TaskRef(x.key)), Chunk | TaskRef, arguments)
        self._tasks[key] = Task(key, partial(_run, function, arguments), *inputs)
        return TaskRef(key)

    def combine(
        self,
        step: str,
        function: Callable[..., Any],
        parts: Sequence[Any],
        fan_in: int = FAN_IN,
    ) -> Any:
        """Reduce parts to one by a fixed tree, which keeps their order."""
        while len(parts) > 1:
            groups = (parts[i : i + fan_in] for i in range(0, len(parts), fan_in))
            parts = [
                self.task(step, function, *group) if len(group) > 1 else group[0]
                for group in groups
            ]
        return parts[0]

    def arrays(self, *outputs: Output) -> tuple[Array, ...]:
        """Finish the graph, and give it out as one array for each output."""
        name = self._name("tasks")
        inputs = list(self._inputs.values())
        tasks = HighLevelGraph.from_collections(name, self._tasks, inputs)
        # Dask may fuse a layer away unless it is told that recipes read it.
        if data := {n for x in self._recipes.values() if x for n in x.names}:
            for source, layer in tasks.layers.items():
                if not (tasks.dependencies[source] or data.isdisjoint(layer)):
                    tasks.dependencies[name].add(source)
        return tuple(self._array(tasks, name, output) for output in outputs)

    def _array(self, tasks: HighLevelGraph, tasks_name: str, output: Output) -> Array:
        name = self._name(output.name)
        layer: dict[Any, Task] = {}
        for index, result in output.results.items():
            key: Any = (name, *index, *(0,) * len(output.tail))
            layer[key] = Task(key, operator.itemgetter(output.item), result)
        graph = HighLevelGraph(
            {**tasks.layers, name: layer}, {**tasks.dependencies, name: {tasks_name}}
        )
        chunks = (*map(lengths, output.axes), *((size,) for size in output.tail))
        meta = np.empty((0,) * len(chunks), numpy_dtype(output.dtype))
        if planning.IS_ON:
            return planning.from_tasks(graph, list(layer), chunks, meta)
        return da.Array(graph, name, chunks, meta=meta)

    def _name(self, step: str) -> str:
        return f"{self._operation}_{step}-{self._token}"


def _with_strides(array: Array) -> object:
    """Dask hashes memory in its own order, and so confuses a mask with ``mask.T``."""
    return array, array.strides


def _map(function: Callable[[Any], Any], kind: Any, nest: Any) -> Any:
    """Rebuild a nest of tuples and records, with a function of items of one kind."""
    if isinstance(nest, tuple):
        return tuple.__new__(type(nest), [_map(function, kind, x) for x in nest])
    return function(nest) if isinstance(nest, kind) else nest


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], *inputs: Any) -> Any:
    supply = iter(inputs)

    def resolve(source: Chunk | TaskRef) -> Any:
        value = next(supply)
        return source.accept(value) if isinstance(source, Chunk) else value

    # Dask gives each task one core. Infinities and NaN are ordinary values here.
    with thread_limit(1), np.errstate(all="ignore"):
        return function(*_map(resolve, Chunk | TaskRef, arguments))
