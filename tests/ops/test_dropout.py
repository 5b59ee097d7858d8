"""Dropout's pattern is a promise, and must look random."""

import numpy as np
import pytest

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape, backward_inputs, qkv
from tests.support.checks import check_attention, check_backward, gradients

# Batch row 1, head 2, with dropout=0.5 and seed=2**40 + 7. Never change these.
PINNED = ["x......xx.xx.xx.xx..", "x.........x....xx.xx", "..x.x...x......x...x"]


def kept(target, shape, dtype="float32", **options):
    """Read the forward pass's pattern: each value is a row of the identity."""
    *rows, kv_len = shape
    q, k = np.zeros((*rows, 8), dtype), np.zeros((*rows[:-1], kv_len, 8), dtype)
    v = np.broadcast_to(np.eye(kv_len, dtype=dtype), (*k.shape[:-1], kv_len)).copy()
    return target.run(pk.attention, q, k, v, **options) != 0


@pytest.mark.frameworks
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("sizes", [(2, 3, 3, 20), (3, 4, 40, 33)], ids=str)
def test_the_pattern_is_pinned(target, dtype, sizes):
    pattern = kept(target, sizes, dtype, dropout=0.5, seed=2**40 + 7)[1, 2, :3, :20]
    assert ["".join(".x"[int(x)] for x in row) for row in pattern] == PINNED


def test_the_backward_pass_has_the_same_pattern(target, rng):
    options, (_, q, k, v) = {"dropout": 0.4, "seed": 9}, backward_inputs(rng)
    q, k, v = q[:, :2, :32], k * 0, v
    dout = np.broadcast_to(np.eye(32, dtype=np.float32), q.shape).copy()
    *_, dv = gradients(target, dout, q, k, v, **options)
    assert_same(dv.mT != 0, kept(target, (2, 2, 32, 53), **options))


@pytest.mark.parametrize("batch", [(), (2, 3), (3, 1, 2)], ids=str)
def test_batch_rows_count_in_their_flattened_order(target, rng, batch):
    """Even where a mask keeps the batch axes from folding into one."""
    shape = Shape(batch, 2, 1, 5, 9, 8)
    mask = rng.random((*batch[:1], *[1] * len(batch[1:]), 1, 1, 9)) < 0.8
    check_backward(target, *backward_inputs(rng, shape), mask=mask, dropout=0.5, seed=4)


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("start", [3, 13, 1000])
def test_keys_count_from_the_first_whatever_the_range(target, rng, q_len, start):
    inputs = backward_inputs(rng, Shape((1,), 2, 1, q_len, 2100, 8))
    options = {"key_range": (start, 2095), "dropout": 0.5, "seed": 4}
    check_attention(target, *inputs[1:], **options)
    check_backward(target, *inputs, **options)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "seed",
    [
        np.array(5, np.int8),
        np.array([[2**31 - 1]], np.int32),
        np.array([2**32 - 2], np.uint32),
        np.array([2**63 - 1]),
        np.array([2**62 + 3], np.uint64),
    ],
    ids=lambda seed: seed.dtype.name,
)
def test_a_seed_in_an_array_is_that_number(target, rng, seed):
    if target.name == "jax" and seed.itemsize == 8:
        seed = seed.tolist()  # JAX would keep only 32 bits of it.
    options = {"dropout": 0.5, "seed": int(np.ravel(seed)[0])}
    expected = kept(target, (2, 2, 3, 9), **options)
    assert_same(kept(target, (2, 2, 3, 9), **options | {"seed": seed}), expected)


def test_it_leaves_lse_alone(target, rng):
    inputs = qkv(rng)
    _, lse = check_attention(target, *inputs, dropout=0.9, seed=1)
    np.testing.assert_allclose(lse, check_attention(target, *inputs)[1], 1e-6)


def test_no_dropout_ignores_the_seed(target, rng):
    inputs = qkv(rng, SMALL)
    plain = target.run(pk.attention, *inputs)
    assert_same(target.run(pk.attention, *inputs, dropout=0.0, seed=3), plain)


class TestStatistics:
    """Back ends equal the oracle bit for bit, so its pattern stands for theirs."""

    SHAPE = 4, 8, 128, 256

    def pattern(self, dropout, seed):
        return oracle.dropout_factors(self.SHAPE, dropout, seed) > 0

    def assert_share(self, events, share):
        deviation = np.sqrt(share * (1 - share) / events.size)
        assert abs(events.mean() - share) < 4.5 * deviation

    @pytest.mark.parametrize("dropout", [2**-12, 0.1, 0.5, 0.999])
    def test_the_kept_share(self, dropout):
        pattern = self.pattern(dropout, 0)
        self.assert_share(pattern, 1 - dropout)
        if 0.1 <= dropout <= 0.5:
            for axis in range(4):
                for part in np.moveaxis(pattern, axis, 0):
                    self.assert_share(part, 1 - dropout)

    @pytest.mark.parametrize("axis", range(4))
    def test_neighbours_are_independent(self, axis):
        pattern = np.moveaxis(self.pattern(0.3, 1), axis, 0)
        for gap in {1, 2, 3, 8, 16, 64} & {*range(len(pattern))}:
            self.assert_share(pattern[gap:] & pattern[:-gap], 0.49)

    @pytest.mark.parametrize("step", [1, 2, 2**31, 2**32, 2**62])
    def test_neighbouring_seeds_are_independent(self, step):
        first, second = self.pattern(0.5, 10), self.pattern(0.5, 10 + step)
        self.assert_share(first == second, 0.5)
        for axis in range(4):  # Nor is one a shifted copy of the other.
            self.assert_share(first == np.roll(second, 1, axis), 0.5)
