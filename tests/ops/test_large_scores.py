"""Scores so large that ``lse`` cannot hold their softmax's sum."""

import numpy as np
import pytest

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import Shape, backward_inputs, normal
from tests.support.checks import (
    check_attention,
    check_backward,
    check_weights,
    gradients,
)

SHAPES = [Shape((2,), 2, 1, 1, 4, 16), Shape((1,), 4, 2, 70, 230, 16)]
LONG = Shape((1,), 1, 1, 2, 5000, 16)


def level_inputs(rng, shape, dtype="float32", score=0.0):
    """Make every product `score` exactly, and leave the gradients something to be."""
    dout, q, k, v = backward_inputs(rng, shape, dtype)
    q[..., 8:] = k[..., :8] = 0
    if score:
        q[..., 0], k[..., 0] = 2048, score / 2048
    return dout, q, k, v


@pytest.mark.frameworks
def test_four_keys_filled_with_minus_a_billion(target):
    q, k, dout = (np.ones((n, 8), np.float32) for n in (1, 4, 1))
    mask = np.full(4, -1e9, np.float32)
    *_, dv = check_backward(target, dout, q * 0, k, k, mask=mask)
    np.testing.assert_allclose(dv, 0.25, target.float32_tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("score", [8e6, -8e6, 4096.0])
def test_equal_scores(target, rng, shape, score):
    dout, q, k, v = level_inputs(rng, shape, score=score)
    options = {"scale": 1.0, "causal": True}
    dq, dk, _ = check_backward(target, dout, q, k, v, **options)
    # The two large channels would dwarf any error in the others.
    expected = oracle.attention_backward(dout, q, k, v, **options)
    for actual, wanted in zip((dq, dk), expected, strict=False):
        limit = 3 * tolerance(target, "float32")
        assert_rows_close(actual[..., 1:], wanted[..., 1:], limit, floor=0.1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("float32", -1e9), ("float32", -3e38), ("bfloat16", -1e9), ("float64", -1e300)],
)
def test_filled_rows_among_ordinary_ones(target, rng, shape, name, dtype, fill):
    inputs = level_inputs(rng, shape, dtype)
    added = normal(rng, (*shape.lse, shape.kv_len), dtype)
    added[:, 0, ::3] = fill
    options = {name: added, "causal": True}
    check_backward(target, *inputs, **options, dlse=normal(rng, shape.lse))


@pytest.mark.parametrize("sink", [0.0, -np.inf])
def test_a_sink_keeps_its_share(target, rng, sink):
    """The first outweighs a filled row, and the second is none."""
    inputs, sinks = level_inputs(rng, SHAPES[1]), np.float32([sink] * 4)
    mask = np.where(np.arange(70)[:, None] % 2, -1e9, 0).astype(np.float32)
    check_backward(target, *inputs, mask=mask, sinks=sinks)


def test_some_of_the_keys_get_their_share(target, rng):
    """With the whole call's lse, as when keys lie on several devices."""
    dout, q, k, v = level_inputs(rng, SHAPES[1], score=256.0)
    saved = target.run(pk.attention, q, k, v, scale=1.0, return_lse=True)
    inputs = dout, q, k[:, :, :100], v[:, :, :100], *saved
    *_, dv = target.run(pk.attention_backward, *inputs, scale=1.0)
    *_, expected = oracle.attention_backward(dout, q, k, v, scale=1.0)
    assert_rows_close(dv, expected[:, :, :100], 3 * tolerance(target, "float32"))


def test_keys_that_are_split_among_tasks(target, rng):
    inputs = level_inputs(rng, LONG)
    mask = np.full(5000, -1e9, np.float32)
    mask[(np.arange(5000) % 7 > 0) & (np.arange(5000) < 2000)] = -np.inf
    check_attention(target, *inputs[1:], mask=mask)
    check_backward(target, *inputs, mask=mask)


def test_weights(target, rng):
    _, q, k, _ = level_inputs(rng, SHAPES[1])
    check_weights(target, q, k, bias=np.float32([-1e9]), causal=True)


@pytest.mark.parametrize("q_len", [1, 4, 20])
def test_equal_scores_that_are_not_exact(target, rng, q_len):
    """Each way to sum their products gives another value near 8e6."""
    x = normal(rng, (12 if target.slow else 200, 1, 1, 128)) * 850
    q, k, v = x.repeat(q_len, 2), x.repeat(4, 2), np.ones((len(x), 1, 4, 1), np.float32)
    *_, dv = gradients(target, np.ones_like(q[..., :1]), q, k, v)
    np.testing.assert_allclose(dv, q_len / 4, 3 * tolerance(target, "float32"))


@pytest.mark.parametrize(("level", "share"), [(200, 8e-5), (1e4, 0.004), (1e6, 0.3)])
def test_a_sink_that_lse_does_hold_is_not_refined_away(target, level, share):
    q, k = np.zeros((1, 8), np.float32), np.ones((4, 8), np.float32)
    sinks = np.float32([level + np.log(4 * share / (1 - share))])
    options = {"mask": np.full(4, level, np.float32), "sinks": sinks}
    *_, dv = gradients(target, k[:1], q, k, k, **options)
    *_, expected = oracle.attention_backward(k[:1], q, k, k, **options)
    limit = max(np.spacing(np.float32(level)), tolerance(target, "float32"))
    np.testing.assert_allclose(dv, expected, limit)
