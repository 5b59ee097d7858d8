"""The public call that lists each token's neighbours on a grid."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from portakern._arguments.limits import GRID, NEIGHBORS, check_size
from portakern._arguments.scalars import flag, integer
from portakern._contract.dtypes import Array
from portakern._libraries import NUMPY, library_of

Item = TypeVar("Item")


def neighborhood_indices(
    grid: int | Sequence[int],
    kernel_size: int | Sequence[int],
    *,
    dilation: int | Sequence[int] = 1,
    periodic: bool | Sequence[bool] = False,
    like: Array | None = None,
) -> Array:
    """List the window of each token of a grid, for `sparse_attention`.

    Along an axis, a token sees `kernel_size` of the tokens that share its remainder
    modulo `dilation`, starting ``kernel_size // 2`` of them back. At an edge the
    window slides inwards, so every token has as many neighbours.

    Parameters
    ----------
    grid : ints
        The length of each axis. Tokens are numbered in row-major order.
    kernel_size, dilation : int, or one for each axis
        Their product must not exceed the axis's length.
    periodic : bool, or one for each axis
        The window wraps round instead: token ``i`` has in each slot
        ``i + (slot - kernel_size // 2) * dilation``, modulo the length.
    like : array, optional
        The result is in this array's library and on its device. By default NumPy's.

    Returns
    -------
    indices : int32 array, shape ``(tokens, prod(kernel_size))``
        The slots are in row-major order too.

    Examples
    --------
    >>> pk.neighborhood_indices((4,), 3).tolist()
    [[0, 1, 2], [0, 1, 2], [1, 2, 3], [1, 2, 3]]
    >>> pk.neighborhood_indices((4,), 3, periodic=True).tolist()
    [[3, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 0]]
    """
    library = NUMPY if like is None else library_of("like", like)
    lengths = _per_axis("grid", grid, _positive)
    if not lengths:
        raise ValueError("grid must have at least one axis, got none")
    sizes = _per_axis("kernel_size", kernel_size, _positive, len(lengths))
    steps = _per_axis("dilation", dilation, _positive, len(lengths))
    wraps = _per_axis("periodic", periodic, flag, len(lengths))
    axes = list(zip(lengths, sizes, steps, wraps, strict=True))
    for axis, (length, size, step, _) in enumerate(axes):
        if size * step > length:
            raise ValueError(
                f"kernel_size * dilation must not exceed the grid, got {size} * {step} "
                f"on axis {axis}, of length {length}"
            )
    check_size("grid", "tokens", math.prod(lengths), GRID)
    check_size("the result", "indices", math.prod(lengths + sizes), NEIGHBORS)

    indices = _along_axis(*axes[0])
    for length, *window in axes[1:]:
        outer, inner = indices * np.int32(length), _along_axis(length, *window)
        indices = outer[:, None, :, None] + inner[None, :, None, :]
        indices = indices.reshape(len(outer) * length, -1)
    return indices if like is None else library.from_host(indices, like)


def _along_axis(length: int, size: int, step: int, wraps: int) -> NDArray[np.int32]:
    token = np.arange(length, dtype=np.int32)
    first = token - size // 2 * step
    if not wraps:
        remainder = token % step
        last = remainder + ((length - 1 - remainder) // step - (size - 1)) * step
        first = np.clip(first, remainder, last)
    indices = first[:, None] + np.arange(size, dtype=np.int32) * step
    return np.remainder(indices, length, out=indices) if wraps else indices


def _per_axis(
    name: str, value: Any, check: Callable[[str, Any], Item], rank: int | None = None
) -> list[Item]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return [check(name, value)] * (rank or 1)
    if rank is not None and len(value) != rank:
        raise ValueError(
            f"{name} must be one value, or one for each of the grid's {rank} axes, "
            f"got {len(value)}"
        )
    return [check(f"{name}[{axis}]", item) for axis, item in enumerate(value)]


def _positive(name: str, value: Any) -> int:
    if (count := integer(name, value)) < 1:
        raise ValueError(f"{name} must be positive, got {count}")
    return count
