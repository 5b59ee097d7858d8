"""Read and rebuild call records by the names of their fields, at any depth."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, get_args

from portakern._contract.calls import WRITTEN, Call, KeyValues, RopeCall
from portakern._contract.dtypes import Array, dtype_name
from portakern._contract.lists import is_sparse

AnyCall = TypeVar("AnyCall", bound=Call)

REQUIRED = "required"  # PyTorch 2.11 cannot compare a symbolic int with an object().


class Field(NamedTuple):
    axes: tuple[str, ...]  # none unless it holds an array
    broadcasts: tuple[bool, ...]
    written: bool
    default: Any


class Spec(NamedTuple):
    """An array in a form. A size that may vary, or is symbolic, is None."""

    shape: tuple[Any, ...]
    dtype: str


_PARTS: dict[type, list[tuple[str, Any]]] = {}  # each field, with its nested record


def _declared(kind: Any) -> Iterator[tuple[str, Field]]:
    hints = kind.__annotations__
    _PARTS[kind] = [(n, hasattr(x, "_fields") and x) for n, x in hints.items()]
    for name, part in _PARTS[kind]:
        if part:
            yield from _declared(part)
            continue
        notes = getattr(hints[name], "__metadata__", ("",))
        axes = tuple(notes[0].replace("?", "").split())
        broadcasts = tuple(axis.endswith("?") for axis in notes[0].split())
        default = kind._field_defaults.get(name, REQUIRED)
        yield name, Field(axes, broadcasts, WRITTEN in notes, default)


def _paths(kind: Any) -> Iterator[tuple[str, str]]:
    for name, part in _PARTS[kind]:
        if part:
            yield from ((inner, f"{name}.{path}") for inner, path in _paths(part))
        else:
            yield name, name


FIELDS: dict[type, dict[str, Field]] = {x: dict(_declared(x)) for x in get_args(Call)}
PATHS = {x: dict(_paths(x)) for x in FIELDS}  # as `operator.attrgetter` takes them
_DEFAULTS = {x: {n: f.default for n, f in FIELDS[x].items()} for x in FIELDS}
_ARRAYS = {x: [(n, f) for n, f in FIELDS[x].items() if f.axes] for x in FIELDS}
_POOL_AXES = {"batch": "pages", "keys": "page_rows"}
_VARYING = "keys", "pages", "entries"
_Way: TypeAlias = tuple[bool, bool, bool]


def _renamed(name: str, field: Field, way: _Way) -> Field:
    is_paged, has_lists, shares_lists = way
    names = {}
    if is_paged and name in KeyValues._fields and "keys" in field.axes:
        names = _POOL_AXES
    elif has_lists and name in ("bias", "dbias_out"):
        names = {"keys": "slots"}
    elif shares_lists and name == "indices":
        names = {"queries": "lists"}
    return field._replace(axes=tuple(names.get(x, x) for x in field.axes))


_RENAMED = {
    way: {x: {n: _renamed(n, f, way) for n, f in FIELDS[x].items()} for x in FIELDS}
    for way in product((False, True), (False, True), (False, True))
}


def fields_of(call: Call) -> dict[str, Field]:
    """Declare this very call's fields.

    A pool has no batch axes, and no ``keys``. With indices, a bias has ``slots`` for
    ``keys``, and with `q_block` the indices have ``lists`` for ``queries``.
    """
    is_paged = not isinstance(call, RopeCall) and call.kv.block_table is not None
    shares_lists = is_sparse(call) and call.q_block is not None
    return _RENAMED[is_paged, is_sparse(call), shares_lists][type(call)]


def flatten(record: Any) -> dict[str, Any]:
    """Map the name of each field to its value."""
    values = {}
    for at, (name, part) in enumerate(_PARTS[type(record)]):
        if part:
            values.update(flatten(record[at]))
        else:
            values[name] = record[at]
    return values


def build(kind: type[AnyCall], values: Mapping[str, Any]) -> AnyCall:
    """Undo `flatten`. Options may be left out, and other names are ignored."""
    return cast(AnyCall, _nest(kind, {**_DEFAULTS[kind], **values}))


def _nest(kind: Any, values: Mapping[str, Any]) -> Any:
    items = [_nest(part, values) if part else values[n] for n, part in _PARTS[kind]]
    return tuple.__new__(kind, items)


def replace(call: AnyCall, **changes: Any) -> AnyCall:
    return build(type(call), {**flatten(call), **changes})


def arrays_of(call: Call) -> dict[str, Array]:
    """Map the name of each array that a call holds to that array."""
    values = flatten(call)
    return {n: values[n] for n, _ in _ARRAYS[type(call)] if values[n] is not None}


def map_fields(function: Callable[[Array, Field], Any], call: AnyCall) -> AnyCall:
    """Rebuild a call with a function of each array and its declaration."""
    values, fields = flatten(call), fields_of(call)
    for name, _ in _ARRAYS[type(call)]:
        if values[name] is not None:
            values[name] = function(values[name], fields[name])
    return build(type(call), values)


def destinations(call: Call) -> list[Array]:
    """List the places for a call's results, with None where it gives none."""
    return [getattr(call, n) for n, x in _ARRAYS[type(call)] if x.written]


def complete(call: AnyCall) -> AnyCall:
    """Ask for every optional result, and for new arrays to hold them all."""
    outs = {name: None for name, field in _ARRAYS[type(call)] if field.written}
    return replace(call, return_lse=True, return_scores=True, **outs)


def options_set(call: Call) -> dict[str, Any]:
    """Return the fields that differ from their defaults."""
    defaults = _DEFAULTS[type(call)]
    return {n: x for n, x in flatten(call).items() if x is not defaults[n]}


def form_of(call: AnyCall) -> AnyCall:
    """Keep what all the calls of one plan share. Arrays become `Spec`, numbers `...`.

    So a form holds no ``out``, no stride, no ``kv_len``, no count of pages and no size
    that may broadcast.
    """
    values: dict[str, Any] = {}
    for name, value in options_set(call).items():
        axes, broadcasts, written, _ = fields_of(call)[name]
        if not axes:
            values[name] = value if value is True else ...
        elif not written:
            sizes = zip(axes, broadcasts, value.shape, strict=True)
            shape = [
                n if type(n) is int and not free and axis not in _VARYING else None
                for axis, free, n in sizes
            ]
            values[name] = Spec(tuple(shape), dtype_name(value))
    return build(type(call), values)
