"""Record what a call does with its arrays, in order to do it again with others."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from portakern._contract.dtypes import dtype_name
from portakern._libraries import Library

Plan: TypeAlias = Callable[..., Any]  # of a call's values, in the order of signing
Step: TypeAlias = tuple[int, bool, int, tuple[int, ...]]


class Listed(np.ndarray[Any, Any]):
    """An array that the caller gave as a list."""


class Value:
    """Stands for something that is known only when the plan runs."""

    def __init__(self, tape: "Tape", index: int) -> None:
        self.tape, self.index = tape, index


class MovingInt(Value):
    """Stands for an int that is left out of the signature."""


class Operand(Value):
    """Stands for an array. It shows what the signature holds, and no more."""

    shape: tuple[int, ...]
    dtype: str
    library: Library
    device: Any
    kind: type  # of what the caller gave
    autocast: bool = False  # Only an argument's own stand-in says so.

    def __repr__(self) -> str:
        return f"{self.kind.__name__} of shape {self.shape}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def then(self, function: Callable[..., Any], *others: Any, **new: Any) -> "Operand":
        """Add the step ``function(self, *others)``, which changes what `new` names."""
        return self.like(apply(function, self, *others), **new)

    def like(self, value: Value, **new: Any) -> "Operand":
        operand = Operand(value.tape, value.index)
        operand.shape = new.get("shape", self.shape)
        operand.dtype = new.get("dtype", self.dtype)
        operand.library = new.get("library", self.library)
        operand.device, operand.kind = self.device, self.kind
        return operand

    def expand(self, before: int, after: int = 0) -> "Operand":
        """Add axes of size 1 on either side."""
        if not before + after:
            return self
        index = (*(None,) * before, ..., *(None,) * after)
        shape = (*(1,) * before, *self.shape, *(1,) * after)
        return self.then(itemgetter(index), shape=shape)

    def squeeze(self, count: int) -> "Operand":
        """Drop leading axes of size 1."""
        first = itemgetter((*(0,) * count, ...))
        return self.then(first, shape=self.shape[count:]) if count else self

    def swap(self, first: int, second: int) -> "Operand":
        shape = list(self.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return self.then(self.library.swap_axes, first, second, shape=tuple(shape))


class Tape:
    """Steps over numbered values: first the call's own, then constants and results."""

    def __init__(self, count: int) -> None:
        self.arguments: dict[str, Operand] = {}  # as the caller gave them
        self.around: list[Callable[..., Any]] = []  # Each takes a plan and its values.
        self._count = count
        self._constants: list[Any] = []
        self._steps: list[Step] = []

    def array(self, name: str, index: int, array: Any, library: Library) -> Operand:
        """Stand in for an argument, in the plain form that back ends take."""
        given = self.arguments[name] = Operand(self, index)
        given.shape, given.dtype = tuple(array.shape), dtype_name(array)
        given.library, given.device = library, library.device(array)
        given.kind = list if type(array) is Listed else type(array)
        given.autocast = library.is_autocast(array)
        return given if library.is_plain(array) else given.then(library.plain)

    def step(self, function: Any, *inputs: Any, builds: bool = False) -> Value:
        """Add a call, or with `builds` the making of a tuple of type `function`."""
        reads = tuple([self._index(x) for x in inputs])
        self._steps.append((self._index(None), builds, self._index(function), reads))
        return Value(self, self._steps[-1][0])

    def finish(self, returned: Any, keep: bool) -> Plan:
        last, steps, constants = self._index(returned), self._steps, self._constants

        def once(*given: Any) -> Any:  # torch.compile can follow this, but not exec.
            values = [*given, *constants]
            for result, builds, function, reads in steps:
                call, inputs = values[function], [values[i] for i in reads]
                values[result] = (
                    tuple.__new__(call, inputs) if builds else call(*inputs)
                )
            return values[last]

        shape = self._count, len(constants), last
        plan: Plan = (
            _unrolled(*shape, *steps)(tuple.__new__, *constants) if keep else once
        )
        for wrapper in self.around:
            plan = partial(wrapper, plan)
        return plan

    def _index(self, value: Any) -> int:
        if isinstance(value, tuple) and _tape_of(value) is not None:
            value = self.step(type(value), *value, builds=True)
        if isinstance(value, Value):
            return value.index
        self._constants.append(value)
        return self._count + len(self._constants) - 1


@lru_cache(maxsize=256)
def _unrolled(count: int, constants: int, last: int, *steps: Step) -> Any:
    """Write steps out as straight code: looping costs more than most of them do."""

    def listed(indices: Iterable[int]) -> str:
        return "".join(f"v{index}, " for index in indices)

    lines = [f"def bind(new, {listed(range(count, count + constants))}):"]
    lines.append(f" def plan({listed(range(count))}):")
    for result, builds, function, reads in steps:
        call = "new(v{}, ({}))" if builds else "v{}({})"
        lines.append(f"  v{result} = {call.format(function, listed(reads))}")
    scope: dict[str, Any] = {"__name__": __name__}  # Warnings skip our own frames.
    exec("\n".join([*lines, f"  return v{last}", " return plan"]), scope)
    return scope["bind"]


def apply(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a function now if its inputs are known, and else whenever the plan runs."""
    tape = _tape_of(inputs)
    return function(*inputs) if tape is None else tape.step(function, *inputs)


def type_name(value: object) -> str:
    return (value.kind if isinstance(value, Operand) else type(value)).__name__


def _tape_of(value: Any) -> Tape | None:
    for item in value if isinstance(value, tuple) else ():
        if (tape := _tape_of(item)) is not None:
            return tape
    return value.tape if isinstance(value, Value) else None
