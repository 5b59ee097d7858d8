"""Axes past 65,535, where the emulator has time for only the ends of a grid."""

import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.emulator import emulate
from tests.support import cases, oracle
from tests.support.accuracy import GRADIENT_FACTOR, assert_rows_close, tolerance
from tests.support.targets import Target

LENGTH, TAIL = 2**16 + 8, 16
WINDOW = (3, 0)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "tokens"])
def test_the_last_rows_are_right(rng, axis):
    def tail(x, count=TAIL):
        return np.asarray(x).take(range(-count, 0), axis)

    def assert_tail_close(actual, expected, factor=1):
        count = TAIL - WINDOW[0]  # The earlier queries see keys before the tail.
        limit = factor * tolerance(target, "float16")
        assert_rows_close(tail(actual, count), tail(expected, count), limit)

    shape = [1, 1, 2, 32]
    shape[axis] = LENGTH
    with emulate() as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        machine.ends = 2 * TAIL
        held = [machine.untouched(shape, np.float16) for _ in range(4)]
        for x in held:
            ends = np.moveaxis(np.asarray(x), axis, 0)[-TAIL:]
            ends[...] = rng.integers(-2, 3, ends.shape) / 2  # Scores are exact.
        dout, q, k, v = held
        tails = [tail(x) for x in held]

        out, lse = pk.attention(q, k, v, window=WINDOW, return_lse=True)
        assert_tail_close(out, oracle.attention(*tails[1:], window=WINDOW)[0])
        actual = pk.attention_backward(*held, out, lse, window=WINDOW)
        expected = oracle.attention_backward(*tails, window=WINDOW)
        for pair in zip(actual, expected, strict=True):
            assert_tail_close(*pair, GRADIENT_FACTOR)

        k, v, few_k, few_v = (x[:, :, -2:] for x in (k, v, *tails[2:]))
        indices = pk.lightning_indexer(q, k, dout[..., 0], 2)
        best, _ = oracle.lightning_indexer(tails[1], few_k, tails[0][..., 0], 2)
        np.testing.assert_array_equal(tail(indices), best)
        gathered, _ = oracle.sparse_attention(tails[1], few_k, few_v, best)
        assert_tail_close(pk.sparse_attention(q, k, v, indices), gathered)
        first = machine.put(np.zeros((shape[2], 1), np.int32))
        gathered, _ = oracle.attention(tails[1], few_k, few_v)
        assert_tail_close(
            pk.sparse_attention(q, k, v, first, block_size=(1, 2)), gathered
        )
        assert machine.launches[-1].blocks > 2**16

        machine.ends = 300  # RoPE's order is token by token, so all of a token's heads.
        tables = cases.tables(rng, (shape[2], 16))
        rotated = oracle.rope(tails[1], *(x[-TAIL:] for x in tables))
        assert_tail_close(pk.rope(q, *tables), rotated)
