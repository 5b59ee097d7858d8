"""Read and rebuild call records by the names of their fields, at any depth."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, get_args

from portakern._contract.calls import WRITTEN, Call
from portakern._contract.dtypes import Array, dtype_name

Record = TypeVar("Record")
AnyCall = TypeVar("AnyCall", bound=Call)

REQUIRED = object()


class Field(NamedTuple):
    axes: tuple[str, ...]  # none unless it holds an array
    broadcasts: tuple[bool, ...]
    written: bool
    default: Any


class Spec(NamedTuple):
    """An array in a form. A size that may vary, or is symbolic, is None."""

    shape: tuple[Any, ...]
    dtype: str


_PARTS: dict[type, dict[str, Any]] = {}  # each record's nested records, or None


def _declared(kind: Any) -> Iterator[tuple[str, Field]]:
    hints = kind.__annotations__
    _PARTS[kind] = {n: x if hasattr(x, "_fields") else None for n, x in hints.items()}
    for name, hint in hints.items():
        if _PARTS[kind][name]:
            yield from _declared(hint)
            continue
        notes = getattr(hint, "__metadata__", ("",))
        axes = tuple(notes[0].replace("?", "").split())
        broadcasts = tuple(axis.endswith("?") for axis in notes[0].split())
        default = kind._field_defaults.get(name, REQUIRED)
        yield name, Field(axes, broadcasts, WRITTEN in notes, default)


FIELDS: dict[type, dict[str, Field]] = {x: dict(_declared(x)) for x in get_args(Call)}


def flatten(record: Any) -> dict[str, Any]:
    """Map the name of each field to its value."""
    values = {}
    for (name, part), value in zip(_PARTS[type(record)].items(), record, strict=True):
        if part:
            values.update(flatten(value))
        else:
            values[name] = value
    return values


def build(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Undo `flatten`. Options may be left out."""
    given = {}
    for name, part in _PARTS[kind].items():
        if part or name in values:
            given[name] = build(part, values) if part else values[name]
    return kind(**given)


def replace(call: AnyCall, **changes: Any) -> AnyCall:
    return build(type(call), {**flatten(call), **changes})


def arrays_of(call: Call) -> dict[str, Array]:
    """Map the name of each array that a call holds to that array."""
    fields = FIELDS[type(call)]
    return {n: x for n, x in flatten(call).items() if x is not None and fields[n].axes}


def map_fields(function: Callable[[Array, Field], Any], call: AnyCall) -> AnyCall:
    """Rebuild a call with a function of each array and its declaration."""
    values = flatten(call)
    for name, field in FIELDS[type(call)].items():
        if field.axes and values[name] is not None:
            values[name] = function(values[name], field)
    return build(type(call), values)


def destinations(call: Call) -> list[Array | None]:
    """List the places for a call's first results."""
    return [getattr(call, n) for n, x in FIELDS[type(call)].items() if x.written]


def without_out(call: AnyCall) -> AnyCall:
    return map_fields(lambda array, field: None if field.written else array, call)


def complete(call: AnyCall) -> AnyCall:
    """Ask for every optional result, and for new arrays to hold them all."""
    return replace(without_out(call), return_lse=True, return_scores=True)


def options_set(call: Call) -> dict[str, Any]:
    """Return the fields that differ from their defaults."""
    fields = FIELDS[type(call)]
    return {n: x for n, x in flatten(call).items() if x is not fields[n].default}


def form_of(call: AnyCall) -> AnyCall:
    """Keep what all the calls of one plan share. Arrays become `Spec`, numbers `...`.

    So a form holds no ``out``, no stride, no ``kv_len`` and no size that may broadcast.
    """
    values: dict[str, Any] = {}
    for name, value in options_set(call).items():
        axes, broadcasts, written, _ = FIELDS[type(call)][name]
        if not axes:
            values[name] = value if value is True else ...
        elif not written:
            sizes = zip(axes, broadcasts, value.shape, strict=True)
            shape = [
                n if type(n) is int and not free and axis != "keys" else None
                for axis, free, n in sizes
            ]
            values[name] = Spec(tuple(shape), dtype_name(value))
    return build(type(call), values)
