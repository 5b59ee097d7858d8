"""Add rows to the keys that they name. The standard has no scatter, so this sorts."""

from typing import Any

from portakern._contract.dtypes import Array
from portakern._portable.blocks import Workspace


class Scatter:
    """Sums of shape ``(batch, heads, keys, width)``, in an order that sizes fix.

    Joining them costs as much as the whole result, so rows wait until they are as many.
    """

    def __init__(self, space: Workspace, shape: tuple[int, int, int, int]) -> None:
        self._space, self._shape = space, shape
        self._size = shape[0] * shape[1] * shape[2]
        self._sums = space.full((self._size, shape[3]), 0.0)
        self._places: list[Array] = []
        self._rows: list[Array] = []
        self._waiting = 0

    def add(self, keys: Array, rows: Array) -> None:
        """Take keys of shape ``(batch, heads, lists, n)``, and a row for each."""
        space, (batch, heads, lists, n) = self._space, keys.shape
        xp, count = space.xp, batch * heads * lists * n
        head = xp.reshape(space.arange(slice(0, batch * heads)), (batch, heads, 1, 1))
        self._places.append(xp.reshape(keys + head * self._shape[2], (count,)))
        self._rows.append(xp.reshape(rows, (count, self._shape[3])))
        self._waiting += count
        if self._waiting >= self._size:
            self._join()

    def total(self) -> Array:
        self._join()
        return self._space.xp.reshape(self._sums, self._shape)

    def _join(self) -> None:
        xp, count = self._space.xp, self._waiting
        if count and self._size:
            places, rows = (xp.concat(x, axis=0) for x in (self._places, self._rows))
            order = xp.argsort(places, axis=0, stable=True)
            places, rows = xp.take(places, order, axis=0), xp.take(rows, order, axis=0)
            every = self._space.arange(slice(0, self._size))
            after = xp.astype(xp.searchsorted(places, every, side="right"), every.dtype)
            last = xp.where(after > 0, after - 1, 0)
            is_named = (xp.take(places, last, axis=0) == every)[:, None]
            sums = xp.take(_running_sums(xp, places[:, None], rows), last, axis=0)
            self._sums = self._sums + xp.where(is_named, sums, 0.0)
        self._places, self._rows, self._waiting = [], [], 0


def _running_sums(xp: Any, places: Array, rows: Array) -> Array:
    """Add to each row all the earlier ones of its place, in linear time.

    Differences of one cumulative sum would lose digits, and spread a NaN.
    """
    count, width = rows.shape
    if count == 1:
        return rows

    def following(earlier: Array, run: slice) -> Array:
        before = slice(run.start - 1, run.stop - 1, 2)
        goes_on = places[before, :] == places[run, :]
        return rows[run, :] + xp.where(goes_on, earlier, 0.0)

    pairs, whole = count // 2, count - count % 2
    odd = following(rows[0:whole:2, :], slice(1, whole, 2))
    odd = _running_sums(xp, places[1:whole:2, :], odd)
    later = following(odd[: (count - 1) // 2, :], slice(2, count, 2))
    even = xp.concat([rows[:1, :], later], axis=0)
    joined = xp.reshape(xp.stack([even[:pairs, :], odd], axis=1), (whole, width))
    return xp.concat([joined, even[pairs:, :]], axis=0) if whole < count else joined
