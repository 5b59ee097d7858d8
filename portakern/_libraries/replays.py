"""Repeat a call on CuPy arrays without its plan, which outlasts a small kernel.

A call is watched once. If it did nothing but view its arguments, start one program and
view its new results, then a call that differs only in its addresses needs no more.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from portakern._contract.dtypes import Array
from portakern._contract.gpu_memory import ALIGNMENT, Started, watched
from portakern._libraries.base import SCALARS

MOST_REPLAYS = 256


class _Replay(NamedTuple):
    launch: Callable[[list[int]], None]
    inputs: list[int]  # among the arguments' addresses
    results: list[tuple[tuple[int, ...], Any]]  # each one's shape and dtype
    is_tuple: bool


@lru_cache(maxsize=MOST_REPLAYS)
def replays_for(*signature: object) -> list[_Replay | None]:
    """Return the list, empty at first, that holds a replay, or None if none is safe."""
    return []


def replay(cupy: Any, function: Any, arguments: Any, options: Any) -> Any:
    """Make the call, or return None. Only a plan checks ``out=`` or changes device."""
    first = arguments[0]
    signature = [function, *options]
    addresses: list[int] = []
    if watched.starts is not None or options.get("out") is not None:
        return None
    if first.data.device_id != cupy.cuda.runtime.getDevice():
        return None
    if not _sign((*arguments, *options.values()), type(first), signature, addresses):
        return None
    if not (found := replays_for(*signature)):
        starts = watched.starts = []
        try:
            returned = function(*arguments, **options)
        finally:
            watched.starts = None
        found.append(
            _learn(starts[0], addresses, returned) if len(starts) == 1 else None
        )
        return returned
    if found[0] is None:
        return None
    launch, inputs, kinds, is_tuple = found[0]
    places, results = [*map(addresses.__getitem__, inputs)], []
    for shape, dtype in kinds:
        results.append(result := cupy.ndarray(shape, dtype))
        places.append(result.data.ptr)
    launch(places)
    return tuple(results) if is_tuple else results[0]


def _sign(
    values: Iterable[Any], array: type, into: list[Any], addresses: list[int]
) -> bool:
    for value in values:
        kind = type(value)
        if kind is array:
            pointer = value.data
            addresses.append(address := pointer.ptr)
            # Arguments that shared an address when they were watched must do so again.
            place = address % ALIGNMENT, addresses.index(address), pointer.device_id
            into += value.shape, value.strides, value.dtype, place
        elif kind in SCALARS:
            into += kind, value
        elif kind is tuple:
            into += tuple, len(value)
            if not _sign(value, array, into, addresses):
                return False
        else:
            return False
    return True


def _learn(started: Started, addresses: list[int], returned: Any) -> _Replay | None:
    is_tuple = type(returned) is tuple
    results: tuple[Array, ...] = returned if is_tuple else (returned,)
    places = [(x.data.ptr, x.nbytes) for x in results if x.flags.c_contiguous]
    if len(places) < len(results) or places != [
        (x.data.ptr, x.nbytes) for x in started.results
    ]:
        return None
    # Otherwise one was converted, or read on the host, as ``scale`` is.
    if sorted(started.inputs) != sorted(addresses):
        return None
    inputs = [*map(addresses.index, started.inputs)]
    return _Replay(
        started.launch, inputs, [(x.shape, x.dtype) for x in results], is_tuple
    )
