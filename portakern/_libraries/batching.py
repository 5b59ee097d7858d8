"""Fold any number of batch axes into the single one that back ends take."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from portakern._contract.backend import Run
from portakern._contract.calls import BackwardCall, Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.fields import (
    Field,
    arrays_of,
    destinations,
    fields_of,
    flatten,
    map_fields,
    replace,
)
from portakern._libraries.base import Library
from portakern._libraries.numpy import LIBRARY as NUMPY


def prepare_batched(library: Library, rank: int, backend: str | None) -> Run:
    """Like `Library.prepare`, for calls with `rank` batch axes."""
    if rank < 2 or library.takes_batch_axes:
        return library.prepare(backend)
    # Each axis that is looped over, and not folded, leaves calls of another form.
    return partial(run_folded, library, [library.prepare(backend) for _ in range(rank)])


def run_on_host(call: Call, backend: str | None) -> Results:
    return prepare_batched(NUMPY, call.q.ndim - 3, backend)(call)


def prepare_mapped(
    library: Library, depth: int, rank: int, backend: str | None
) -> Callable[[Call], object]:
    """Prepare calls that have a place for every result, and fill those places.

    They have `rank` batch axes. Under ``vmap``, all their arrays have `depth` more
    leading axes, which broadcast.
    """
    runs = [partial(_fill, library.prepare(backend)) for _ in range(depth + rank)]
    return partial(_run_mapped, library, runs, depth) if len(runs) > 1 else runs[0]


def _fill(run: Run, call: Call) -> Results:
    return tuple(map(_placed, run(call), destinations(call)))


def _placed(result: Array, place: Array | None) -> Array:
    """A term of a sum over a batch axis has no place."""
    if place is None or result is place:
        return result
    place[...] = result
    return place


def _run_mapped(library: Library, runs: Sequence[Run], depth: int, call: Call) -> None:
    fields, mapped = fields_of(call), destinations(call)[0].shape[:depth]
    for name, array in arrays_of(call).items():
        # Positions name rows of one table, so tables cannot differ within a batch.
        shared = not _has_batch(fields[name]) or "rows" in fields[name].axes
        if shared and math.prod(array.shape[:depth]) != 1:
            for index in range(mapped[0]):
                part = map_fields(partial(_row, 0, index), call)
                _run_mapped(library, runs, depth - 1, part)
            return

    def as_batch(array: Array, field: Field) -> Array:
        if not _has_batch(field):
            return array[(*(0,) * depth, ...)]
        if field.broadcasts[0] or array.shape[:depth] == mapped:
            return array
        return library.xp.broadcast_to(array, (*mapped, *array.shape[depth:]))

    call = map_fields(as_batch, call)
    if isinstance(call, BackwardCall) and call.addend:  # Each example has its own sum.
        addend = library.xp.broadcast_to(_addend(call), call.dbias_out.shape)
        call = replace(call, **{call.addend: addend})
    run_folded(library, runs, call)


def run_folded(library: Library, runs: Sequence[Run], call: Call) -> Results:
    """Fold the batch axes, and loop where that would copy. `runs` has one for each."""
    batch, fields = tuple(call.q.shape[:-3]), fields_of(call)
    arrays = [x for name, x in arrays_of(call).items() if _has_batch(fields[name])]
    folds = all(_folds_freely(library, array, batch) for array in arrays)
    addend = _addend(call)
    # Folded by broadcasting, it would get a gradient for every batch row.
    if addend is not None and 0 not in batch and not _is_shared(addend, batch):
        folds = folds and tuple(addend.shape[: len(batch)]) == batch
    if folds:
        part = _map_batches(partial(_fold, library, batch), call)
        parts = [runs[len(batch) - 1](part)]
        return _join(library, call, part, parts, 0)

    axis, parts = batch.index(min(size for size in batch if size > 1)), []
    sums = addend is not None and addend.shape[axis] == 1
    looped = replace(call, dbias_out=None) if sums else call
    total = None  # of the last result, if the addend is shared along this axis
    for index in range(batch[axis]):
        part = _map_batches(partial(_row, axis, index), looped)
        results = run_folded(library, runs, part)
        if sums:
            results, term = results[:-1], results[-1]
            total = term if total is None else total + term
        parts.append(results)
    joined = _join(library, call, part, parts, axis)
    if not sums:
        return joined
    total = library.xp.expand_dims(total, axis=axis)
    return *joined, _placed(total, destinations(call)[-1])


def _join(
    library: Library, call: Call, last: Call, parts: list[Results], axis: int
) -> Results:
    """Give the results of one folded part, or of a loop's parts, the batch axes."""

    def join(position: int, pieces: Results) -> Array:
        outs, views = (destinations(x)[position : position + 1] for x in (call, last))
        if pieces[0] is None or (views and pieces[-1] is views[0]):
            return None if pieces[0] is None else outs[0]
        if len(pieces) > 1:
            return library.xp.stack(pieces, axis=axis)
        shape = call.results[position].shape
        if 0 in pieces[0].shape and 0 not in shape:  # a sum over no batch rows
            return library.xp.zeros_like(_addend(call), dtype=pieces[0].dtype)
        return library.xp.reshape(pieces[0], shape)

    return tuple([join(*each) for each in enumerate(zip(*parts, strict=True))])


def _addend(call: Call) -> Array | None:
    """Find the mask or bias whose gradient a call gives."""
    name = call.addend if isinstance(call, BackwardCall) else None
    return None if name is None else flatten(call)[name]


def _has_batch(field: Field) -> bool:
    return field.axes[0] == "batch"


def _map_batches(function: partial[Array], call: Call) -> Call:
    return map_fields(lambda x, f: function(x, f) if _has_batch(f) else x, call)


def _row(axis: int, index: int, array: Array, _: Field) -> Array:
    return array[(slice(None),) * axis + (min(index, array.shape[axis] - 1), ...)]


def _is_shared(array: Array, batch: tuple[int, ...]) -> bool:
    return all(size == 1 for size in array.shape[: len(batch)])


def _folds_freely(library: Library, array: Array, batch: tuple[int, ...]) -> bool:
    """Say whether the batch axes merge into one without a copy."""
    if len(batch) < 2 or 0 in batch or 0 in array.shape or _is_shared(array, batch):
        return True
    footprint = library.footprint(array)
    if footprint is None:
        return True  # There is no memory to save: the array is lazy or opaque.
    steps = zip(batch, array.shape, footprint.strides, strict=False)
    axes = [(n, stride if own == n else 0) for n, own, stride in steps if n > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def _fold(library: Library, batch: tuple[int, ...], array: Array, _: Field) -> Array:
    xp, tail = library.xp, tuple(array.shape[len(batch) :])
    if _is_shared(array, batch):
        return xp.reshape(array, (1, *tail))
    if array.shape[: len(batch)] != batch:
        array = xp.broadcast_to(array, (*batch, *tail))
    return xp.reshape(array, (math.prod(batch), *tail))
