"""Element-wise selection, by predicated copies.

Multiplying by 0 cannot remove NaN or infinity, and what ``maximum`` makes of NaN is
unspecified. A copy has neither problem.
"""

from math import isnan

import nki.isa as nisa
import nki.language as nl

from portakern_nki.kernels.tiles import Operator, Tile, empty, stretch

INF, NAN = float("inf"), float("nan")
FMIN = -(2.0**128 - 2.0**104)  # the lowest float32, with which range_select fills
FMIN_STEP = 2.0**104  # the distance between the float32 values next to it

# AWS's kernels never give the compiler NaN as a constant, so these give its bits.
_NAN_BITS = 0x7FC00000


def where(data: Tile, op: Operator, operand: float) -> Tile:
    """Make the predicate ``data op operand``."""
    holds = empty(data.shape, nl.uint8)
    nisa.tensor_scalar(dst=holds, data=data, op0=op, operand0=operand)
    return holds


def unless(data: Tile, op: Operator, operand: float) -> Tile:
    """Make the opposite of `where`'s predicate. An ordering fails for NaN."""
    fails = empty(data.shape, nl.uint8)
    nisa.tensor_scalar(
        dst=fails, data=data, op0=op, operand0=operand, op1=nl.equal, operand1=0.0
    )
    return fails


def where_nan(data: Tile) -> Tile:
    return unless(data, nl.greater_equal, -INF)


def fill(tile: Tile, value: float, predicate: Tile) -> None:
    """Overwrite `tile` where the predicate holds. NaN needs a float32 tile."""
    if isnan(value):
        tile, value = tile.view(nl.int32), _NAN_BITS
    nisa.tensor_copy_predicated(dst=tile, src=value, predicate=predicate)


def full_of_nan(shape: tuple[int, ...]) -> Tile:
    tile = empty(shape)
    nisa.memset(dst=tile.view(nl.int32), value=_NAN_BITS)
    return tile


def keep_rows(tile: Tile, flags: Tile | None) -> Tile:
    """Zero the rows whose flag is 0, whatever they hold. None keeps them all."""
    if flags is not None:
        fill(tile, 0.0, where(stretch(flags, tile.shape), nl.equal, 0.0))
    return tile
