"""Rows that are read where they lie give the same results as staged ones."""

import numpy as np
import pytest

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_same
from tests.support.cases import normal


def spread(x, stride):
    """Copy an array to memory in which its rows are this many bytes apart."""
    room = np.full((*x.shape[:-1], stride // x.itemsize), np.nan, x.dtype)
    room[..., : x.shape[-1]] = x
    return room[..., : x.shape[-1]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_distance_between_rows_changes_no_bit(rng, dtype):
    q, dout = normal(rng, (2, 4, 300, 32), dtype)
    k, v = normal(rng, (2, 2, 250, 32), dtype)
    results = []
    for stride in 256, 1024, 4096:
        qkv = q, spread(k, stride), spread(v, stride)
        out, lse = pk.attention(*qkv, causal=True, return_lse=True, backend="numba")
        gradients = pk.attention_backward(
            dout, *qkv, out, lse, causal=True, backend="numba"
        )
        results.append([out, *gradients])
    for close, *farther in zip(*results, strict=True):
        for far in farther:
            assert_same(far, close)


@pytest.mark.parametrize("dim", [17, 24, 31, 72])
def test_a_step_counts_each_channel_of_a_ragged_head_once(rng, dim):
    """Its last vector overlaps another, where an infinity must not meet a zero."""
    q, (k, v) = abs(normal(rng, (2, 1, dim))), normal(rng, (2, 1, 2 * dim, dim))
    k[0, range(dim), range(dim)] = -np.inf
    expected = oracle.attention(q, k[:, dim:], v[:, dim:])[0]
    out = pk.attention(q, spread(k, 512), spread(v, 512), backend="numba")
    np.testing.assert_allclose(out, expected, atol=1e-5)
