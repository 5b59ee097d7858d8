"""An accurate tanh, for softcap."""

from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.selection import NAN, fill, where_nan
from portakern_nki.kernels.tiles import Tile, combine, reciprocal, update


def scaled_tanh(x: Tile, scale: float) -> Tile:
    """Compute ``tanh(scale * x)`` to float32 rounding.

    Built from the Scalar engine's exp, tanh would be off by 3e-5, and a cap of 50
    would multiply that past the error bound. So take the [7/6] Pade approximant p/q at
    half the argument, and apply the double-angle formula: 2pq / (p^2 + q^2).
    """
    half = combine(x, nl.multiply, scale / 2)
    nans = where_nan(half)
    nisa.tensor_scalar(
        dst=half, data=half, op0=nl.maximum, operand0=-5.0, op1=nl.minimum, operand1=5.0
    )
    square = combine(half, nl.multiply, half)
    p = _polynomial(square, (1.0, 378.0, 17325.0, 135135.0))
    update(p, nl.multiply, half)
    q = _polynomial(square, (28.0, 3150.0, 62370.0, 135135.0))
    tanh = combine(p, nl.multiply, q)
    update(p, nl.multiply, p)
    update(q, nl.multiply, q)
    update(p, nl.add, q)
    update(tanh, nl.multiply, reciprocal(p))
    update(tanh, nl.multiply, 2.0)
    fill(tanh, NAN, nans)
    return tanh


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Apply Horner's rule, from the highest power down."""
    first, *middle, last = coefficients
    value = combine(x, nl.multiply, first)
    for coefficient in middle:
        nisa.scalar_tensor_tensor(
            dst=value,
            data=value,
            op0=nl.add,
            operand0=coefficient,
            op1=nl.multiply,
            operand1=x,
        )
    update(value, nl.add, last)
    return value
