"""Lower ``dropout`` and ``seed``."""

import math
from typing import Any

from portakern._arguments.frame import Frame
from portakern._arguments.placement import extremes
from portakern._arguments.scalars import is_int, number
from portakern._contract.calls import Scoring
from portakern._contract.dtypes import Array, dtype_name
from portakern._libraries import NUMPY, Library
from portakern._libraries.base import is_compiling
from portakern._plans.tape import Operand, apply, type_name
from portakern._portable.blocks import Workspace


def with_dropout(
    frame: Frame, scoring: Scoring, dropout: Any, seed: Any, may_draw: bool = False
) -> Scoring:
    """With `may_draw`, a library that has a generator supplies a missing seed."""
    rate = apply(_rate, dropout)
    number, array = (None, None) if seed is None else _lower_seed(frame, seed)
    # The value of a rate in an array is not known yet, and zero keeps every weight.
    if rate == 0:
        return scoring
    if seed is None:
        if not (may_draw and frame.library.draws_seeds):
            raise ValueError(
                "dropout needs a seed: pass seed=, an int or an integer array of one "
                "element, and the same one to the backward pass"
            )
        array = frame.lead.then(frame.library.draw_seed, shape=(1,), dtype="int64")
    if 0 in frame.lead.shape[:-1]:
        return scoring
    batch, library = frame.lead.shape[:-3], frame.library
    if array is not None:
        array = array.expand(len(batch) - 1)
    rows = frame.lead.then(_number_rows, library, shape=batch, dtype="int64")
    return scoring._replace(dropout=rate, seed=number, seeds=array, batch_rows=rows)


def _rate(dropout: object) -> float:
    rate = number("dropout", dropout, "float64")
    if not 0 <= rate < 1:
        raise ValueError(
            "dropout must be at least 0 and less than 1, the share of weights to "
            f"drop, got {dropout!r}"
        )
    return rate


def _lower_seed(frame: Frame, seed: Any) -> tuple[Any, Operand | None]:
    """Sort a seed into a number or an array."""
    if is_int(seed):
        return apply(_checked, seed), None
    if not isinstance(seed, Operand):
        raise TypeError(
            "seed must be an int or an integer array of one element, "
            f"got {type_name(seed)}"
        )
    array = frame.integers("seed", seed)
    if any(size != 1 for size in array.shape):
        raise ValueError(f"seed must have one element, got shape {array.shape}")
    # As a number it keeps its 64 bits, even beside arrays that have only 32.
    if array.library is NUMPY and not is_compiling():
        return apply(_read, array), None
    return None, frame.place(array.then(_as_seeds, array.library, shape=(1,)))


def _checked(seed: Any) -> int:
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be at least 0 and less than 2**63, got {seed}")
    return seed if type(seed) is int else int(seed)


def _read(seed: Array) -> int:
    return _checked(seed.item())


def _as_seeds(seed: Array, library: Library) -> Array:
    xp, values = library.xp, None if is_compiling() else extremes(seed, library)
    if values is not None:
        _checked(values[0])
    signed = xp.int64 if dtype_name(seed) in ("int64", "uint64") else xp.int32
    return xp.reshape(xp.astype(seed, signed, copy=False), (1,))


def _number_rows(q: Array, library: Library) -> Array:
    """Folding, chunking and mapping the batch axes all lose the rows' own numbers."""
    batch, count = tuple(q.shape[:-3]), math.prod(q.shape[:-3])
    if library.takes_host_arguments:
        return NUMPY.xp.arange(count).reshape(batch)
    if is_compiling():  # It warns of the cache through which a Workspace is made.
        return library.xp.arange(count, device=q.device).reshape(batch)
    return library.xp.reshape(Workspace(q).arange(slice(0, count)), batch)
