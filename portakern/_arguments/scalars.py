"""Checks of the arguments that are single values."""

import math
from typing import Any

import numpy as np

from portakern._contract.dtypes import FLOATS
from portakern._plans.tape import MovingInt, type_name

_SMALLEST = {"float32": 2.0**-126, "float64": 2.0**-1022}
_INTEGERS = (int, np.integer, MovingInt)


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def is_int(value: object) -> bool:
    return isinstance(value, _INTEGERS) and type(value) is not bool


def integer(name: str, value: Any) -> int:
    if not is_int(value):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return int(value)


def number(name: str, value: object, dtype: str) -> float:
    """Check a real number that kernels will hold in `dtype`."""
    result = value if type(value) is float else _as_float(name, value)
    if not abs(result) <= -FLOATS[dtype].lowest:
        raise ValueError(f"{name} must be finite in {dtype}, got {value!r}")
    return result


def _as_float(name: str, value: Any) -> float:
    if (
        isinstance(value, bool | complex | np.complexfloating | np.str_)
        or not hasattr(value, "__float__")
        or str(getattr(value, "dtype", "")).endswith("bool")
        or getattr(value, "shape", ()) != ()
    ):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} must be a constant, got a tensor that requires a gradient; "
            "to learn a scale, multiply q by it"
        )
    try:
        return float(value)
    except OverflowError:
        return math.inf


def softmax_scale(scale: object, head_dim: int, dtype: str) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim or 1)
    return number("scale", scale, dtype)


def score_cap(softcap: object, dtype: str) -> float | None:
    if softcap is None:
        return None
    cap = number("softcap", softcap, dtype)
    if cap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {cap}")
    # Kernels use its reciprocal too.
    if not _SMALLEST[dtype] <= cap <= 1 / _SMALLEST[dtype]:
        raise ValueError(f"softcap is too extreme to compute in {dtype}, got {cap}")
    return cap


def pair(name: str, value: object, meaning: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a pair {meaning}, got {type_name(value)}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair {meaning}, got {len(value)} items")
    return value[0], value[1]
