"""Fold any number of batch axes into the single one that back ends take."""

import math
from itertools import pairwise

from portakern._contract import Array, Call, Results
from portakern._libraries import Library
from portakern._records import arrays_in, lead_array, map_arrays, without_out


def run_batched(
    library: Library, call: Call, batch: tuple[int, ...], backend: str | None
) -> Results:
    """Run a call whose arrays all begin with `batch`, but for the 1-D ones."""
    if len(batch) < 2 or library.takes_batch_axes:
        return library.run(call, backend)
    if all(_folds_freely(library, x, batch) for x in arrays_in(call)):
        return _run_folded(library, call, batch, backend)
    return _run_by_slices(library, call, batch, backend)


def _is_shared(array: Array, batch: tuple[int, ...]) -> bool:
    return all(size == 1 for size in array.shape[: len(batch)])


def _folds_freely(library: Library, array: Array, batch: tuple[int, ...]) -> bool:
    """Say whether the batch axes merge into one without a copy."""
    if array.ndim == 1 or 0 in batch or 0 in array.shape or _is_shared(array, batch):
        return True
    footprint = library.footprint(array)
    if footprint is None:
        return True  # There is no memory to save: the array is lazy or opaque.
    axes = [
        (size, stride if own == size else 0)
        for size, own, stride in zip(
            batch, array.shape, footprint.strides, strict=False
        )
        if size > 1
    ]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def _run_folded(
    library: Library, call: Call, batch: tuple[int, ...], backend: str | None
) -> Results:
    xp = library.xp

    def fold(array: Array) -> Array:
        if array.ndim == 1:
            return array
        tail = tuple(array.shape[len(batch) :])
        if _is_shared(array, batch):
            return xp.reshape(array, (1, *tail))
        if array.shape[: len(batch)] != batch:
            array = xp.broadcast_to(array, (*batch, *tail))
        return xp.reshape(array, (math.prod(batch), *tail))

    # An opaque `out` might be folded into a copy, and the result lost there.
    if library.footprint(lead_array(call)) is None:
        call = without_out(call)
    folded = map_arrays(fold, call)
    results = library.run(folded, backend)
    unfolded = map_arrays(lambda x: xp.reshape(x, (*batch, *x.shape[1:])), results)
    written = _written(call, folded, results)
    return tuple(written.get(i, result) for i, result in enumerate(unfolded))


def _run_by_slices(
    library: Library, call: Call, batch: tuple[int, ...], backend: str | None
) -> Results:
    """Loop over the shortest batch axis."""
    axis = batch.index(min(size for size in batch if size > 1))
    rest = batch[:axis] + batch[axis + 1 :]
    parts = []
    for index in range(batch[axis]):
        part = _slice_of(call, axis, index)
        parts.append(run_batched(library, part, rest, backend))
    written = _written(call, part, parts[-1])

    def join(position: int) -> Array:
        if position in written or parts[0][position] is None:
            return written.get(position)
        return library.xp.stack([results[position] for results in parts], axis=axis)

    return tuple(join(position) for position in range(len(parts[0])))


def _slice_of(call: Call, axis: int, index: int) -> Call:
    def take(array: Array) -> Array:
        if array.ndim == 1:
            return array
        return array[(slice(None),) * axis + (min(index, array.shape[axis] - 1), ...)]

    return map_arrays(take, call)


def _written(call: Call, view: Call, results: Results) -> dict[int, Array]:
    """Find the destinations of `call` that a back end filled through `view`."""
    outs, views = (arrays_in(getattr(each, "out", None)) for each in (call, view))
    return {i: out for i, out in enumerate(outs) if results[i] is views[i]}
