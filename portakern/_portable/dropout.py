"""The contract's dropout pattern, in int32: not every library has wider integers.

Words are unsigned numbers held as signed ones, and their sums and products wrap.
"""

from typing import Any

from portakern._contract.calls import Scoring
from portakern._contract.dropout import DRAWS, KEY_STEPS, MULTIPLIERS, ROUNDS, threshold
from portakern._contract.dtypes import Array, dtype_name
from portakern._portable.blocks import Block, Workspace, take

_HALF = 0xFFFF


def kept(space: Workspace, scoring: Scoring, block: Block, keys: slice) -> Array:
    """Say which weights of a block of queries against a run of keys are kept."""
    xp, (first_head, first_query, first_key) = space.xp, scoring.origin

    def numbered(run: slice, first: int) -> Array:
        steps = xp.astype(space.arange(slice(0, run.stop - run.start)), xp.int32)
        return steps + _signed(first + run.start)

    first, skipped = divmod(first_key + keys.start, DRAWS)
    count = keys.stop - keys.start
    groups = (skipped + count + DRAWS - 1) // DRAWS
    counter = (
        numbered(slice(0, groups), first),
        numbered(block.queries, first_query)[:, None],
        numbered(block.heads, first_head)[:, None, None],
        _by_row(xp, take(scoring.batch_rows, block.rows)),
    )
    words = _philox(counter, _key(space, scoring, block.rows))
    draws = xp.stack([half for x in words for half in (x & _HALF, _high(x))], axis=-1)
    draws = xp.reshape(draws, (*draws.shape[:3], groups * DRAWS))
    return draws[..., skipped : skipped + count] >= threshold(scoring.dropout or 0.0)


def _key(space: Workspace, scoring: Scoring, rows: slice) -> list[Array]:
    xp, seed, seeds = space.xp, scoring.seed, take(scoring.seeds, rows)
    if seed is not None:
        return [space.full((1,), _signed(x), xp.int32) for x in (seed, seed >> 32)]
    high = seeds >> 32 if dtype_name(seeds) == "int64" else seeds * 0
    return [_by_row(xp, seeds), _by_row(xp, high)]


def _by_row(xp: Any, numbers: Array) -> Array:
    return xp.astype(numbers, xp.int32)[:, None, None, None]


def _philox(words: tuple[Array, ...], key: list[Array]) -> tuple[Array, ...]:
    for _ in range(ROUNDS):
        high0, low0 = _multiply(words[0], MULTIPLIERS[0])
        high2, low2 = _multiply(words[2], MULTIPLIERS[1])
        words = high2 ^ words[1] ^ key[0], low2, high0 ^ words[3] ^ key[1], low0
        key = [x + _signed(step) for x, step in zip(key, KEY_STEPS, strict=True)]
    return words


def _multiply(word: Array, factor: int) -> tuple[Array, Array]:
    """Return the high and the low word of a product, by long multiplication."""
    low, high = word & _HALF, _high(word)
    first = high * (factor & _HALF) + _high(low * (factor & _HALF))
    second = low * (factor >> 16) + (first & _HALF)
    return high * (factor >> 16) + _high(first) + _high(second), word * _signed(factor)


def _high(word: Array) -> Array:
    return (word >> 16) & _HALF


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
