"""Inputs of the kinds that have broken other attention and RoPE libraries."""

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import SMALL, Shape, backward_inputs, normal, qkv, tables
from tests.support.checks import (
    assert_gradients,
    check_attention,
    check_backward,
    check_indexer,
    check_qk_norm_rope,
    check_rope,
    check_sparse,
    gradients,
)

prefill_and_decode = pytest.mark.parametrize(
    "shape", [SMALL._replace(kv_len=150), Shape(q_len=1, kv_len=301)], ids=str
)


def both_passes(target, dout, q, k, v, **options):
    forward = target.run(pk.attention, q, k, v, return_lse=True, **options)
    return *forward, *gradients(target, dout, q, k, v, **options)


def test_one_causal_query_is_the_last_row(target, rng):
    q, k, v = normal(rng, (3, 3, 32))
    whole = target.run(pk.attention, q, k, v, causal=True)
    last = target.run(pk.attention, q[2:], k, v, causal=True)
    assert_rows_close(last, whole[2:], tolerance(target, "float32"))


def test_more_causal_queries_than_keys(target, rng):
    q, k, v = normal(rng, (3, 3, 32))
    out = target.run(pk.attention, q, k[:1], v[:1], causal=True)
    assert not out[:2].any()
    assert_rows_close(out[2:], v[:1], tolerance(target, "float32"))


@pytest.mark.parametrize("kind", ["bool", "float32", "float16", "bfloat16", "float64"])
def test_a_row_that_the_mask_hides(target, rng, kind):
    mask = np.ones((SMALL.q_len, SMALL.kv_len), kind)
    mask[5] = False if kind == "bool" else ml_dtypes.finfo(kind).min
    out, lse, dq, _, _ = both_passes(target, *backward_inputs(rng), mask=mask)
    assert not out[:, :, 5].any()
    assert not dq[:, :, 5].any()
    assert (lse[:, :, 5] == -np.inf).all()
    assert np.isfinite(np.delete(lse, 5, -1)).all()


def ways_to_hide(shape):
    """Name options, each with the (batch, kv_heads, kv_len) keys that nothing sees."""
    key = np.broadcast_to(np.arange(shape.kv_len), (2, 2, shape.kv_len))
    edge = np.array([[[13]], [[111]]])
    holes = key % np.array([[3], [5]]) == 0
    per_head = np.repeat(holes, 2, 1)[:, :, None]
    first = shape.kv_len - shape.q_len - 9
    side = np.arange(shape.q_len)[None] % 2
    return {
        "left-padding": ({"key_range": (edge[:, 0], None)}, key < edge),
        "fixed-range": ({"key_range": (7, 99)}, (key < 7) | (key >= 99)),
        "unfilled-cache": (
            {"causal": True, "q_offset": edge[:, 0, 0] - shape.q_len},
            key >= edge,
        ),
        "window": ({"window": (9, 0)}, key < first),
        "gap-between-ranges": (
            {"key_range": (side * 50, side * 50 + 20)},
            (key >= 20) & (key < 50),
        ),
        "boolean-mask": ({"mask": ~per_head}, holes),
        "float-mask": ({"mask": np.where(per_head, -np.inf, 0).astype("f4")}, holes),
        "range-and-mask": (
            {"key_range": (edge[:, 0], None), "mask": ~per_head, "softcap": 5},
            holes | (key < edge),
        ),
    }


@prefill_and_decode
@pytest.mark.parametrize("way", list(ways_to_hide(SMALL)))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hidden_keys_may_hold_anything(target, rng, shape, way, dtype):
    options, hidden = ways_to_hide(shape)[way]
    dout, q, k, v = backward_inputs(rng, shape, dtype)
    k[hidden] = v[hidden] = 0
    expected = both_passes(target, dout, q, k, v, **options)
    assert all(np.isfinite(x).all() for x in expected[2:])
    for k[hidden], v[hidden] in [(np.nan, 0), (0, np.nan), (np.inf, -np.inf)]:
        results = both_passes(target, dout, q, k, v, **options)
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize("way", ["causal", "range", "mask"])
@pytest.mark.parametrize("sinks", [None, [0.0, 1, 2, 3]])
def test_a_query_that_sees_no_key_may_hold_anything(target, rng, way, sinks):
    blind = np.arange(SMALL.q_len) < 6
    options = {
        "causal": {"causal": True, "q_offset": -6},
        "range": {"key_range": (None, np.where(blind, 0, 40)[None])},
        "mask": {"mask": ~blind[:, None], "softcap": 4},
    }[way] | {"sinks": sinks}
    dout, q, k, v = backward_inputs(rng)
    expected = both_passes(target, dout, q, k, v, **options)
    q[:, :, blind] = dout[:, :, blind] = np.nan
    results = both_passes(target, dout, q, k, v, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@prefill_and_decode
@pytest.mark.parametrize("place", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("softcap", [None, 5])
def test_a_visible_nan_propagates_and_stays_in_its_group(
    target, rng, shape, place, softcap
):
    inputs = dict(zip("qkv", qkv(rng, shape), strict=True))
    inputs["mask"] = normal(rng, (*shape.lse, shape.kv_len))
    inputs[place][1, 0, -1, 3] = np.nan
    *mains, mask = inputs.values()
    out = target.run(pk.attention, *mains, mask=mask, causal=True, softcap=softcap)
    assert np.isnan(out[1, 0, -1, 3])
    assert np.isfinite(out[0]).all()
    assert np.isfinite(out[1, 2:]).all()
    if place != "v":
        assert np.isfinite(out[1, :, :-1]).all()


def test_a_query_that_sees_no_key_is_zero_beside_a_visible_nan(target, rng):
    q, k, v = qkv(rng)
    v[:, :, 0] = np.nan
    out = target.run(pk.attention, q, k, v, causal=True, q_offset=-3)
    assert not out[:, :, :3].any()
    assert np.isnan(out[:, :, 3:]).all()


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("score", [-1e5, 1.5e5])
def test_one_key_with_a_huge_score(target, rng, score, q_len):
    dout, q, k, v = backward_inputs(rng, Shape((), 1, 1, q_len, 1))
    q[...], k[...] = 100, score / 3200
    out, lse, dq, dk, dv = both_passes(target, dout, q, k, v, scale=1)
    limit = tolerance(target, "float32")
    assert_rows_close(out, np.broadcast_to(v, out.shape), limit)
    np.testing.assert_allclose(lse, score, limit)
    assert all(np.isfinite(x).all() for x in (dq, dk, dv))


def test_softcap_does_not_revive_a_hidden_key(target, rng):
    q, k, v = normal(rng, (3, 2, 32))
    v[1] = 1000
    out, _ = check_attention(target, q, k, v, softcap=1, mask=np.float32([0, -np.inf]))
    assert_rows_close(out, v[[0, 0]], tolerance(target, "float32"))


def test_window_ends_are_inclusive(target):
    zeros = np.zeros((4, 32), np.float32)
    _, lse = check_attention(target, zeros, zeros, zeros, causal=True, window=(1, 0))
    assert np.exp(lse).round(3).tolist() == [1, 2, 2, 2]


def test_lse_is_a_natural_log_whole_and_merged(target):
    zeros = np.zeros((4, 32), np.float32)
    whole, *parts = (
        check_attention(target, zeros[:1], zeros[keys], zeros[keys])
        for keys in (slice(4), slice(3), slice(3, 4), slice(0))
    )
    _, lse = pk.merge_attention(*zip(*parts, strict=True))
    limit = tolerance(target, "float32")
    np.testing.assert_allclose([whole[1], lse], np.log(4), limit)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("dim", [1, 7, 72, 80, 96, 192, 576])
def test_signal_only_in_the_last_channel(target, rng, dim, dtype):
    shape = Shape((1,), 8, 2, 20, 30, dim)
    dout, q, k, v = backward_inputs(rng, shape, dtype)
    for x in (dout, q, k, v):
        x[..., :-1] = 0
    check_attention(target, q, k, v, scale=1)
    check_attention(target, q[:, :, :1], k, v, scale=1)
    # With one live channel, nothing averages out the rounding of a half result.
    saved = (x.astype(np.float32) for x in oracle.attention(q, k, v, scale=1))
    results = target.run(pk.attention_backward, dout, q, k, v, *saved, scale=1)
    assert_gradients(target, results, dout, q, k, v, scale=1)
    check_indexer(target, q.round(), k.round(), np.ones(shape.lse, dtype), 9)
    if "sparse_attention" in target.operations:
        check_sparse(target, q, k, v, cases.key_lists(rng, shape), scale=1)


@pytest.mark.parametrize(
    "leading", [(65_536, 1, 1), (1, 65_536, 1), (1, 1, 65_536)], ids=str
)
def test_one_very_long_axis(target, rng, leading):
    target.require_speed()
    batch, heads, seq = leading
    shape = Shape((batch,), heads, heads, seq, 2, 4)
    dout, q, k, v = backward_inputs(rng, shape)
    check_attention(target, q, k, v)
    check_backward(target, dout, q, k, v)
    check_qk_norm_rope(target, q, q, *normal(rng, (2, 4)), *tables(rng, (seq, 2)))
    indices = target.run(pk.lightning_indexer, q, k, normal(rng, leading), 2)
    assert (indices.sum(-1) == 1).all()
    out = target.run(pk.sparse_attention, q, k, v, indices[..., :1])
    expected = np.take_along_axis(v, indices[..., :1], 2)
    assert_rows_close(out, expected, tolerance(target, "float32"))


def test_rope_on_a_very_large_batch(target, rng):
    check_rope(target, normal(rng, (65_536, 1, 1, 4)), *tables(rng, (1, 2)))


def test_rope_gives_every_batch_row_the_offset(target, rng):
    check_rope(target, normal(rng, (2, 1, 1, 32)), *tables(rng, (6, 16)), offset=5)


def test_rope_tells_apart_positions_that_bfloat16_cannot(target, rng):
    x = np.repeat(normal(rng, (1, 8), "bfloat16"), 4, 0)
    positions = np.array([256, 257, 65536, 65537])
    out = check_rope(target, x, *tables(rng, (65538, 4)), positions=positions)
    assert len(np.unique(out.astype(np.float32), axis=0)) == 4


@pytest.mark.parametrize("seq", [858, 2574, 4290])
def test_rope_on_many_tiles(target, rng, seq):
    x = normal(rng, (1, 2, seq, 32), target.dtypes[-1])
    check_rope(target, x, *tables(rng, (seq, 16)), interleaved=True)


@pytest.mark.parametrize(
    ("cos", "sin"), [((4, 4), (3, 4)), ((4, 4), (4, 3)), ((4, 8), (4, 8))], ids=str
)
def test_tables_of_the_wrong_size(target, rng, cos, sin):
    with pytest.raises(ValueError, match="sin must have"):
        target.run(pk.rope, *(normal(rng, shape) for shape in ((4, 8), cos, sin)))


def test_fewer_keys_than_values(target, rng):
    with pytest.raises(ValueError, match="v must match the shape of k"):
        target.run(pk.attention, *(normal(rng, (n, 32)) for n in (4, 6, 8)))


def test_the_indexer_fills_up_with_the_first_zeros(target, rng):
    k = -np.ones((1, 8320, 32), np.float32)
    positive = rng.choice(8320, 100, replace=False)
    k[0, positive] = np.arange(100, 0, -1)[:, None]
    q, weights = np.ones((1, 1, 32), np.float32), np.ones((1, 1), np.float32)
    indices = target.run(pk.lightning_indexer, q, k, weights, 2048)
    zeros = np.setdiff1d(np.arange(8320), positive)
    assert indices.ravel().tolist() == [*positive, *zeros[:1948]]


def test_the_indexer_pads_short_rows(target, rng):
    shape = Shape((), 2, 1, 1, 20)
    inputs = cases.indexer_inputs(rng, shape)
    indices, _ = check_indexer(target, *inputs, 8, causal=True, q_offset=2)
    assert sorted(indices[0, 0, :3]) == [0, 1, 2]
    assert indices[0, 0, 3:].tolist() == [-1] * 5
    check_sparse(target, *qkv(rng, shape), indices)
