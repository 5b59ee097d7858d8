"""Keep a softmax's sum where ``lse`` is too large to hold it.

In float32, ``-1e9 + log(4)`` is ``-1e9``. What rounding takes is the *rest*,
``(row_max - lse) + log(row_sum)``, or zero if the query sees no key. The weights are
``exp((logit - lse) - rest)``.

A backward pass is given ``lse`` alone. Where that is coarse, it takes the softmax
of its own keys again, and `refine` says what to use.
"""

from math import inf
from typing import Any

from portakern._contract.dtypes import Array, dtype_name

COARSE = 128.0
"""Up to this magnitude, rounding a float32 ``lse`` moves a weight by at most 4e-6."""

AGREEMENT = {"float32": 2.0**-23, "float64": 2.0**-52}
"""This relative difference is one last place. Any more would hide a sink's share."""


def is_coarse(xp: Any, lse: Array) -> Array:
    return (xp.abs(lse) > COARSE) & (xp.abs(lse) < inf)


def agree(xp: Any, given: Array, own: Array) -> Array:
    """Say where `given` is coarse, and is the ``lse`` of the call's own keys."""
    slack = xp.abs(given) * AGREEMENT[dtype_name(given)]
    return is_coarse(xp, given) & (xp.abs(own - given) <= slack)


def refine(xp: Any, given: Array, own: Array, rest: Array) -> tuple[Array, Array]:
    """Return ``lse`` and its rest, given also those of the call's own keys.

    If the two disagree, the given one counts a sink or other keys too, and stays.
    """
    agrees = agree(xp, given, own)
    return xp.where(agrees, own, given), xp.where(agrees, rest, 0.0)
