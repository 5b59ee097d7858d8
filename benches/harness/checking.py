"""Refuse to time a wrong answer."""

from collections.abc import Sequence

import numpy as np

from benches.harness.workload import Array, Workload
from portakern._selfcheck.runner import TOLERANCES, row_error

INDEX_AGREEMENT = 0.999
PEER_LENIENCY = 4  # Peers may round between steps; they need only mean the same.
_GRADIENT_FACTOR = 3


class WrongResultError(Exception):
    """A contestant does not compute what the others do."""


def index_agreement(result: Array, expected: Array) -> float:
    """Return the share of each query's expected keys that it did select."""
    ours, theirs = (x.reshape(-1, x.shape[-1]) for x in (result, expected))
    return float(np.mean([np.isin(*rows) for rows in zip(theirs, ours, strict=True)]))


def check(
    who: str,
    work: Workload,
    results: Sequence[Array],
    expected: Sequence[Array],
    leniency: float = 1,
) -> None:
    """Raise unless every result is as accurate as portakern promises to be."""
    tolerance = TOLERANCES[work.dtype] * leniency
    if work.is_backward:
        tolerance *= _GRADIENT_FACTOR
    for result, wanted in zip(results, expected, strict=True):
        if work.operation == "lightning_indexer":
            error, tolerance = 1 - index_agreement(result, wanted), 1 - INDEX_AGREEMENT
        else:
            error = row_error(result, wanted.astype(work.sum_dtype, copy=False))
        if not error <= tolerance:
            raise WrongResultError(
                f"{who} is off by {error:.2g}, above {tolerance:.2g}, for {work!r}"
            )
