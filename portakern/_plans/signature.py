"""Find a call's plan by its *signature*, which is read off all of its arguments.

A signature has two entries for each value: an array's shape and then its type, dtype
and device, or else the value's type and the value itself.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy import ndarray

from portakern._contract.calls import KeyValues
from portakern._contract.fields import FIELDS
from portakern._contract.key_range import FAR
from portakern._libraries import BY_TYPE, NUMPY, find_library
from portakern._libraries.base import SCALARS
from portakern._libraries.numpy import as_numpy
from portakern._plans.tape import Listed, MovingInt, Plan, Tape

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_PLANS = 1024
# Their items are arguments. Any other list stands for an array.
_SEQUENCES = ("window", "key_range", "block_size", "out", "outs", "lses")
_PAIRS = {name: (f"{name}[0]", f"{name}[1]") for name in _SEQUENCES}
# Where kv_len is in the arguments that share the name of a field with that axis.
_KEY_AXES = {
    name: field.axes.index("keys") - len(field.axes)
    for fields in FIELDS.values()
    for name, field in fields.items()
    if "keys" in field.axes
}


@lru_cache(maxsize=MOST_PLANS)
def plans_for(*signature: object) -> list[Plan]:
    """Return the list, empty at first, that holds a signature's plan."""
    return []


def planned(*moving: str, growing: bool = False) -> Callable[[Function], Function]:
    """Run a function's body on stand-ins to record a plan, and from then on run that.

    Signatures share a plan if they differ only in the ints named in `moving`, and with
    `growing` in ``kv_len``. The body may then compare lengths, but must not keep them.
    """

    def decorate(body: Function) -> Function:
        parameters = tuple(inspect.signature(body).parameters)
        lead, takes_parts = parameters[0], parameters[0] == "outs"

        @wraps(body)
        def call(*arguments: Any, **options: Any) -> Any:
            if not arguments and lead in options:
                arguments = (options.pop(lead),)
            if arguments and (kind := type(arguments[0])) is not ndarray:
                if takes_parts and kind in (list, tuple) and arguments[0]:
                    kind, arguments = type(arguments[0][0]), _as_tuples(arguments)
                results = BY_TYPE.get(kind, NUMPY).call_on_views(
                    call, arguments, options
                )
                if results is not None:
                    return results
            values, signature = [*arguments, *options.values()], [body, *options]
            names, keep = None, True
            for value in values:
                kind = type(value)
                if kind is ndarray:
                    signature.append(value.shape)
                    signature.append(value.dtype)
                elif kind in SCALARS:
                    signature.append(kind)
                    signature.append(value)
                else:
                    names = names or [*parameters[: len(arguments)], *options]
                    signed = (len(signature) - 1 - len(options)) // 2
                    entries = _sign(names, values, signed)
                    signature += entries or (None, None)
                    keep = keep and entries is not None
            plans = plans_for(*signature) if keep else []
            if not plans:
                names = names or [*parameters[: len(arguments)], *options]
                _loosen(signature, names, moving, growing, options.get("layout"))
                shared = plans_for(*signature) if keep else []
                if not shared:
                    tape, count = Tape(len(values)), len(arguments)
                    given = _stand_ins(tape, names, values, moving)
                    keywords = dict(zip(options, given[count:], strict=False))
                    returned = body(*given[:count], **keywords)
                    shared.append(tape.finish(returned, keep))
                plans[:] = shared
            return plans[0](*values)

        return cast(Function, call)

    return decorate


def _as_tuples(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Libraries view the items of tuples. To them a list stands for an array."""
    return tuple([tuple(x) if type(x) is list else x for x in arguments])


def _sign(names: list[str], values: list[Any], at: int) -> Any:
    """Return a value's two entries, or None if no plan for it may be kept.

    A sequence's items, and a converted value, join the end of the arguments.
    """
    name, value = names[at], values[at]
    if _is_sequence(name, value):
        count = len(value)
        names += _PAIRS[name] if count == 2 else [f"{name}[{i}]" for i in range(count)]
        values += value
        return tuple, count
    if (library := _library_of(value)) is not None:
        if (place := library.check(name, value)) is not None:
            return value.shape, (type(value), value.dtype, place)
    elif name not in _PAIRS and (converted := _converted(value)) is not value:
        names.append(name)
        values.append(converted)
        return list, None
    elif isinstance(value, (np.generic, Enum)):  # Any other object may change.
        return type(value), value
    return None


def _loosen(
    signature: list[Any], names: list[str], moving: Any, growing: bool, layout: object
) -> None:
    """Blank what moves. Keep lengths that disagree, and those of 0, 1 or past int32."""
    kv_len, at = None, len(signature) - 2 * len(names)
    seq_major = isinstance(layout, str) and layout == "bshd"
    # A list's array joins later under the same name, and so takes its place here.
    places = {name: at + 2 * index for index, name in enumerate(names)}
    grown: Collection[str] = _KEY_AXES if growing else ()
    if "block_table" in places and signature[places["block_table"]] is not type(None):
        pool = signature[places["k"]] if "k" in places else None
        kv_len = _loosen_table(signature, places["block_table"], pool, seq_major)
        grown = {*grown} - {*KeyValues._fields} if kv_len else ()
    if "indices" in places:  # A bias then has a value for each slot.
        grown = {*grown} - {"bias"}
    for name in names:
        if name in moving and signature[at] is int and _moves(name, signature[at + 1]):
            signature[at + 1] = ...
        elif name in grown and isinstance(signature[at], tuple):
            shape = list(signature[at])
            axis = len(shape) + _KEY_AXES[name]
            if name in KeyValues._fields and axis and seq_major:
                axis -= 1
            if axis >= 0 and type(size := shape[axis]) is int and 1 < size < 2**31:
                kv_len = kv_len or size
                shape[axis] = ... if size == kv_len else size
                signature[at] = tuple(shape)
        at += 2


def _loosen_table(
    signature: list[Any], at: int, pool: object, seq_major: bool
) -> int | None:
    """Blank a block table's length, and return ``kv_len``, unless that must be kept."""
    table = signature[at]
    if not (isinstance(table, tuple) and isinstance(pool, tuple)):
        return None
    if not table or len(pool) != 4 or table[-1] < 2:
        return None
    kv_len: int = table[-1] * pool[1 if seq_major else 2]
    if not 1 < kv_len < 2**31:
        return None
    signature[at] = *table[:-1], ...
    return kv_len


def _moves(name: str, value: object) -> bool:
    """A position beyond `FAR` is lowered in another way. A seed is only checked."""
    return type(value) is int and (name == "seed" or -FAR < value < FAR)


def _is_sequence(name: str, value: object) -> bool:
    kinds = Sequence if name in ("outs", "lses") else (tuple, list)
    return name in _PAIRS and isinstance(value, kinds)


def _library_of(value: object) -> Any:
    return None if isinstance(value, np.generic) else find_library(value)


def _converted(value: Any) -> Any:
    if isinstance(value, (list, tuple, range)):
        # Whether a list may be given here, and what is wrong with it, the body says.
        with suppress(RuntimeError, TypeError, ValueError):
            return as_numpy("a list", value).view(Listed)
    return int(value) if isinstance(value, np.integer) else value


def _stand_ins(
    tape: Tape, names: list[str], values: list[Any], moving: Collection[str]
) -> list[Any]:
    found: dict[str, Any] = {}
    for index in reversed(range(len(names))):  # What joined later is needed first.
        name, value = names[index], values[index]
        if _is_sequence(name, value):
            value = tuple([found[f"{name}[{i}]"] for i in range(len(value))])
        elif name in moving and _moves(name, value):
            value = MovingInt(tape, index)
        elif type(value) not in SCALARS and (library := _library_of(value)) is not None:
            value = tape.array(name, index, value, library)
        found.setdefault(name, value)
    return [found[name] for name in names]
