"""The arithmetic of the engines: float32 inside, one rounding on the way out."""

import enum

import numpy as np

from . import machine
from .errors import Rule, RuleError, require
from .tensors import INTEGERS, NUMPY_DTYPES

Operator = enum.Enum(
    "Operator",
    "add subtract multiply maximum minimum divide "
    "equal not_equal greater greater_equal less less_equal "
    "bitwise_and bitwise_or bitwise_xor exp log rsqrt",
)


def _named(*names):
    return {Operator[name]: getattr(np, name) for name in names}


RANGE_COMPARISONS = _named("equal", "greater", "greater_equal", "less", "less_equal")
REDUCTIONS = _named("add", "multiply", "maximum", "minimum")
ARITHMETIC = RANGE_COMPARISONS | REDUCTIONS | _named("subtract", "not_equal")
BITWISE = _named("bitwise_and", "bitwise_or", "bitwise_xor")
_DROPPING_NAN = {Operator.maximum: np.fmax, Operator.minimum: np.fmin}

# The function, its valid inputs if not all, and its error in ULP.
ACTIVATIONS = {
    Operator.exp: (np.exp, None, 400),
    Operator.log: (np.log, (2.0**-64, 2.0**64), 40),
    Operator.rsqrt: (lambda x: 1 / np.sqrt(x), (2.0**-87, 2.0**97), 40_000),
}


def lookup(op, table):
    if type(op) is not Operator or op not in table:
        raise RuleError(Rule.OPERANDS, f"{op} is not an operator of this instruction")
    if machine.machine.maximum_drops_nan and op in _DROPPING_NAN:
        return _DROPPING_NAN[op]
    return table[op]


def apply(op, left, right, reverse=False):
    if reverse:
        left, right = right, left
    return lookup(op, ARITHMETIC)(left, right).astype(np.float32, copy=False)


def activate(op, x):
    """Be wrong by the whole documented error, up or down by a hash of the input."""
    function, valid, ulps = lookup(op, ACTIVATIONS)
    if valid is not None:
        inside = ((x >= valid[0]) & (x <= valid[1])).all()
        require(inside, Rule.RANGES, f"an input is outside the range of {op.name}")
    upward = (x.view(np.uint32) * np.uint32(0x9E3779B1)) >> 31
    error = np.float32(ulps * 2.0**-23)
    return function(x) * (upward.astype(np.float32) * (2 * error) + (1 - error))


def narrow(values, dtype):
    """Round float32 to nearest even; integers saturate."""
    if dtype not in INTEGERS:
        return values.astype(NUMPY_DTYPES[dtype], copy=False)
    require(not np.isnan(values).any(), Rule.RANGES, "NaN has no integer value")
    limits = np.iinfo(dtype)
    return np.rint(values, dtype=np.float64).clip(limits.min, limits.max).astype(dtype)
