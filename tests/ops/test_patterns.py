"""Sparse attention's shared lists, blocks, ranges and biases, forward and backward."""

import numpy as np
import pytest

import portakern as pk
from tests.support import cases
from tests.support.accuracy import (
    GRADIENT_FACTOR,
    assert_rows_close,
    assert_same,
    tolerance,
)
from tests.support.cases import SMALL, Shape, backward_inputs, key_lists, normal
from tests.support.checks import check_backward, check_sparse, gradients
from tests.support.targets import DTYPES

# Back ends choose a kernel by how many rows share a list.
SHARINGS = {
    "one-row": (Shape((2,), 2, 2), (1, 1)),
    "group": (Shape((1,), 64, 1, 9), (1, 1)),
    "key-blocks": (SMALL, (1, 8)),
    "blocks": (SMALL, (16, 16)),
}
sharings = pytest.mark.parametrize(
    ("shape", "block_size"), SHARINGS.values(), ids=SHARINGS
)


def pattern(rng, shape=SMALL, block_size=(1, 1), slots=None, **options):
    """Return dout, q, k, v and indices."""
    slots = slots or (19 if block_size[1] == 1 else 3)
    indices = key_lists(rng, shape, slots, block_size=block_size)
    return *backward_inputs(rng, shape, **options), indices


def check_both(target, dout, *inputs, dlse=None, **options):
    results = check_sparse(target, *inputs, **options)
    return *results, *check_backward(target, dout, *inputs, dlse=dlse, **options)


@pytest.mark.frameworks
@pytest.mark.parametrize("dtype", DTYPES)
@sharings
def test_dtype(target, rng, dtype, shape, block_size):
    layout = "bshd" if dtype in ("float64", "bfloat16") else "bhsd"
    inputs = pattern(rng, shape, block_size, dtype=dtype, layout=layout)
    check_both(target, *inputs, block_size=block_size, layout=layout)


@sharings
def test_sinks_scale_and_a_gradient_of_lse(target, rng, shape, block_size):
    inputs = pattern(rng, shape, block_size, kv_dtype="float64")
    options = {"sinks": normal(rng, shape.q_heads), "dlse": normal(rng, shape.lse)}
    check_both(target, *inputs, block_size=block_size, scale=-0.3, **options)


@pytest.mark.parametrize(
    ("shape", "block_size", "slots"),
    [
        (Shape((1,), 1, 1, 1, 1), (1, 1), 1),
        (Shape((1,), 3, 3, 300, 70, 7), (1, 1), 33),
        (Shape((1,), 6, 2, 40, 19, 20, 77), (1, 1), 5),
        (Shape((1,), 1, 1, 17, 3000, 16), (1, 1), 1100),
        (Shape((1,), 33, 1, 2, 900, 72), (1, 1), 257),
        (Shape((1,), 2, 2, 40, 500, 112, 48), (1, 1), 300),
        (Shape((2, 1, 3), 2, 1, 9, 11), (1, 1), 4),
        (Shape((1,), 2, 2, 200, 300, 64), (64, 64), 3),
        (Shape((1,), 2, 1, 300, 400, 40, 24), (128, 200), 2),
        (Shape((1,), 1, 1, 530, 90), (500, 1), 70),
        (Shape((1,), 3, 3, 50, 50), (3, 7), 4),
        (Shape((1,), 8, 2, 1, 700), (1, 64), 5),
        (Shape((), 2, 2, 20, 30), (2**50, 2**50), 2),
    ],
    ids=str,
)
def test_shape(target, rng, shape, block_size, slots):
    inputs = pattern(rng, shape, block_size, slots)
    check_both(target, *inputs, block_size=block_size)


@pytest.mark.frameworks
@pytest.mark.parametrize("outer", [(), (1, 1, 1), (1, 1, 2), (2, 1, 1), (1, 3, 2)])
def test_lists_broadcast(target, rng, outer):
    shape = Shape((2, 3), 4, 2, 20, 30)
    indices = rng.integers(-2, 30, (*outer, 20, 7))
    check_both(target, *backward_inputs(rng, shape), indices)


@pytest.mark.parametrize(
    "name", ["causal", "negative-offset", "query-offsets", "left-padding", "no-keys"]
)
@sharings
def test_ranges_hide_listed_keys(target, rng, name, shape, block_size):
    options = cases.range_options(rng, shape)[name] | {"block_size": block_size}
    check_both(target, *pattern(rng, shape, block_size), **options)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "sizes",
    [(2, 4, 37, 19), (4, 1, 19), (37, 19), (19,), (2, 1, 1, 19), (1, 4, 37, 1)],
    ids=str,
)
def test_a_bias_for_each_slot(target, rng, sizes):
    dlse = normal(rng, SMALL.lse)
    check_both(target, *pattern(rng), bias=cases.bias(rng, sizes), dlse=dlse)


@pytest.mark.parametrize(
    ("shape", "slots", "dtype"),
    [
        (Shape((1,), 16, 1), 19, "float16"),
        (Shape((1,), 2, 1, 1, 3000, 16), 1100, "float64"),
        (Shape((2, 2), 1, 1, 300, 40), 9, "float32"),
    ],
    ids=str,
)
def test_a_bias_beside_other_options(target, rng, shape, slots, dtype):
    target.require(pk.sparse_attention, dtype)
    bias = cases.bias(rng, (shape.q_heads, 1, slots), dtype)
    options = {"bias": bias, "causal": True, "sinks": normal(rng, shape.q_heads)}
    check_both(target, *pattern(rng, shape, slots=slots), **options)


@pytest.mark.parametrize("periodic", [False, (False, True)])
def test_a_grid(target, rng, periodic):
    indices = pk.neighborhood_indices((14, 23), (5, 7), periodic=periodic)
    inputs = backward_inputs(rng, Shape((1,), 2, 2, 14 * 23, 14 * 23))
    check_both(target, *inputs, indices, bias=normal(rng, (2, 1, 35)))


@sharings
def test_one_key_in_every_slot(target, rng, shape, block_size):
    *inputs, indices = pattern(rng, shape._replace(q_len=150), block_size)
    indices[..., 1:] = 2
    check_both(target, *inputs, indices, block_size=block_size)


@sharings
def test_what_takes_no_part_may_hold_nan(target, rng, shape, block_size):
    """Keys are unlisted or out of range, and one list is empty."""
    dout, q, k, v, indices = pattern(rng, shape, block_size)
    indices[indices == 1] = indices[:, :, 1] = -1
    options = {"block_size": block_size, "key_range": (None, 45)}
    expected = check_both(target, dout, q, k, v, indices, **options)
    idle, unlisted = (slice(size, 2 * size) for size in block_size)
    dout[:, :, idle] = q[:, :, idle] = k[:, :, unlisted] = v[:, :, unlisted] = np.nan
    k[:, :, 45:] = v[:, :, 45:] = np.nan
    inputs = q, k, v, indices
    results = target.run(pk.sparse_attention, *inputs, return_lse=True, **options)
    results += gradients(target, dout, *inputs, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("block_size", [(16, 1), (40, 3), (64, 64)], ids=str)
def test_ranges_that_differ_among_the_queries_of_a_list(target, rng, block_size):
    """Long lists with repeats, whose order then matters to a kernel."""
    shape = Shape((1,), 2, 1, 100, 700, 16)
    inputs = pattern(rng, shape, block_size, 400 // block_size[1])
    starts = rng.integers(0, 500, (1, 100))
    options = {"block_size": block_size, "q_offset": 0}
    check_both(target, *inputs, key_range=(starts, starts + 300), **options)


def test_what_a_bias_hides_may_hold_nan(target, rng):
    dout, q, k, v, indices = pattern(rng)
    bias = normal(rng, (*SMALL.lse, 19))
    bias[np.repeat(indices, 2, 1) % 5 == 0] = bias[:, :, 3] = -np.inf
    expected = check_both(target, dout, q, k, v, indices, bias=bias)
    dout[:, :, 3] = q[:, :, 3] = k[:, :, ::5] = v[:, :, ::5] = np.nan
    bias[np.repeat(indices, 2, 1) < 0] = np.nan
    inputs = q, k, v, indices
    results = target.run(pk.sparse_attention, *inputs, bias=bias, return_lse=True)
    results += gradients(target, dout, *inputs, bias=bias, return_dbias=True)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


def test_a_bias_too_large_for_lse(target, rng):
    dout, q, k, v, indices = pattern(rng)
    bias = np.zeros((37, 1), np.float32)
    bias[::2] = -(2.0**30)
    expected = gradients(target, dout, 0 * q, k, v, indices)
    results = gradients(target, dout, 0 * q, k, v, indices, bias=bias)
    for actual, wanted in zip(results, expected, strict=True):
        assert_rows_close(actual, wanted, GRADIENT_FACTOR * tolerance(target, q.dtype))


@sharings
def test_scores_too_large_for_lse(target, rng, shape, block_size):
    dout, q, k, v, indices = pattern(rng, shape, block_size)
    q[...], k[..., 0], q[..., 0] = 0, 2048, 4096
    check_backward(target, dout, q, k, v, indices, block_size=block_size, scale=1.0)


@pytest.mark.parametrize("bad", [0, 2**31 - 1, 2**62])
@sharings
def test_an_index_past_the_keys(target, rng, shape, block_size, bad):
    """It is refused, or where reading it would stall a device, gives NaN."""
    dout, *inputs, indices = pattern(rng, shape, block_size)
    options = {"block_size": block_size, "causal": True}
    out, lse, dq, *_ = check_both(target, dout, *inputs, indices, **options)
    indices = indices.astype(np.int64)
    indices[0, 0, 1, 2] = bad or -(-shape.kv_len // block_size[1])
    forward = pk.sparse_attention, *inputs, indices
    backward = pk.sparse_attention_backward, dout, *inputs, indices, out, lse
    group, size = shape.q_heads // shape.kv_heads, block_size[0]
    for call, expected in (forward, out.copy()), (backward, dq.copy()):
        if target.in_host_memory:
            with pytest.raises(ValueError, match="indices must be below"):
                target.run(*call, **options)
            continue
        result = target.run(*call, **options)
        expected[0, :group, size : 2 * size] = np.nan
        assert_same(result[0] if call is backward else result, expected)


@pytest.mark.parametrize("empty", ["q_len", "kv_len", "slots", "batch"])
@pytest.mark.parametrize("block_size", [(1, 1), (4, 4)])
def test_empty_sizes(target, rng, empty, block_size):
    changes = {"slots": {}, "batch": {"batch": (0,)}}.get(empty, {empty: 0})
    shape = SMALL._replace(**changes)
    indices = key_lists(rng, shape, 3 * (empty != "slots"), block_size=block_size)
    check_both(target, *backward_inputs(rng, shape), indices, block_size=block_size)
