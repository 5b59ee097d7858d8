"""Attention and its gradients where the tiling and the engines' errors show."""

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import AttentionCall
from portakern._contract.fields import build
from portakern._dispatch import Route
from tests.backends.nki.model import operators
from tests.backends.nki.targets import TARGET
from tests.support import oracle
from tests.support.accuracy import assert_rows_close, assert_same
from tests.support.cases import Shape, alibi_slopes, backward_inputs, normal, qkv
from tests.support.checks import check_attention, check_backward, gradients

RANDOM = np.random.default_rng(4)
SINKS, SLOPES = np.arange(4.0), alibi_slopes(4)
PLACES = np.arange(140) * 37 % 700 - 150


def check_both_passes(nki, inputs, **options):
    forward = check_attention(nki, *inputs[1:], **options)
    dlse = normal(np.random.default_rng(1), forward[1].shape)
    return *forward, *check_backward(nki, *inputs, dlse=dlse, **options)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options"),
    [
        (650, 650, {"causal": True, "sinks": SINKS}),
        (700, 600, {"window": (40, 3), "q_offset": -140}),
        (130, 1100, {"causal": True, "softcap": 2.0}),
        (130, 1100, {"causal": True, "q_offset": 1000}),
        (130, 1100, {"window": (300, 0), "q_offset": np.array(600)}),
        (140, 600, {"key_range": tuple(RANDOM.integers(0, 600, (2, 140)))}),
        (140, 600, {"mask": RANDOM.random((4, 140, 600)) < 0.01}),
        (140, 600, {"mask": RANDOM.standard_normal((140, 1))}),
        (70, 520, {"causal": True, "sinks": SINKS}),
        (140, 600, {"alibi_slopes": SLOPES, "q_offset": PLACES, "window": (90, 400)}),
        (70, 520, {"alibi_slopes": SLOPES, "q_offset": PLACES[:70], "sinks": SINKS}),
    ],
)
def test_options_across_tiles(nki, rng, q_len, kv_len, options):
    inputs = backward_inputs(rng, Shape((), 4, 2, q_len, kv_len, 16, 8))
    check_both_passes(nki, inputs, **options)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (1, 3), (4, 3)])
def test_short_calls_fold_their_heads_with_any_mask(nki, rng, layout, shape):
    inputs = backward_inputs(rng, Shape((2,), 4, 2, 3, 20), "bfloat16", layout=layout)
    mask = rng.random((2, *shape, 20)) < 0.7
    options = {"causal": True, "q_offset": np.array([4, 17]), "layout": layout}
    results = check_both_passes(nki, inputs, mask=mask, sinks=SINKS, **options)
    assert all(result.flags.c_contiguous for result in results)


def test_largest_heads_fit_the_chip(nki, rng):
    inputs = backward_inputs(rng, Shape((), 8, 1, 128, 520, 1024))
    zeros = np.zeros(520, np.float32)
    added = {"mask": zeros, "bias": zeros, "alibi_slopes": alibi_slopes(8)}
    check_both_passes(nki, inputs, softcap=30.0, **added)


def test_error_does_not_grow_with_the_number_of_key_tiles(nki, rng):
    q, k, v = qkv(rng, Shape((), 1, 1, 1, 70_001, 16))
    # The first key sets the row maximum for good, and has about half of the weight.
    k[..., 0, :] = q[..., 0, :] * 48 / (q * q).sum()
    check_attention(nki, q, k, v)


def test_only_exp_makes_a_cancelled_result_miss_the_bound(chip, rng, monkeypatch):
    """With one channel, a row's norm is a single sum, which may be nearly zero."""
    q, k, v = qkv(rng, Shape((), 1, 1, 1, 100, 8, 1))
    v -= 0.999 * oracle.attention(q, k, v)[0].astype(v.dtype)
    exact, size = (oracle.attention(q, k, x)[0].item() for x in (v, abs(v)))

    def error():
        return abs(pk.attention(q, k, v, backend="nki").item() - exact)

    assert TARGET.float32_tolerance * abs(exact) < error() < 1e-4 * size
    monkeypatch.setitem(
        operators.ACTIVATIONS, operators.Operator.exp, (np.exp, None, 0)
    )
    assert error() < 1e-7 * size


def test_a_large_softcap_does_not_magnify_the_error_of_tanh(nki):
    scores = np.concatenate([np.linspace(-800, 800, 125), [np.inf, -np.inf, 0]])
    q, one = scores.astype(np.float32)[:, None], np.ones((1, 1), np.float32)
    _, lse = nki.run(pk.attention, q, one, one, softcap=50, return_lse=True)
    logits = lse - lse[-1]  # Every lse holds the same error, that of exp(0).
    np.testing.assert_allclose(logits, 50 * np.tanh(scores / 50), rtol=0, atol=3e-5)


def test_score_gradients_may_exceed_the_range_of_float16(nki, rng):
    dout, q, k, v = backward_inputs(rng, Shape((), 1, 1, 5, 6), "float16")
    check_backward(nki, dout * 1000, q, k, v * 1000, scale=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("by", ["band", "range", "mask"])
def test_padding_across_tiles_may_hold_anything(nki, rng, dtype, by):
    queries, keys = np.arange(140), np.arange(1100)
    visible = (keys >= 500) & (keys < 600) & (keys <= queries[:, None] + 490)
    options = {
        "band": {"causal": True, "q_offset": 490, "key_range": (500, 600)},
        "range": {"key_range": (500, np.minimum(queries + 491, 600))},
        "mask": {"mask": visible},
    }[by] | {"softcap": 9.0, "sinks": SINKS[:2]}
    dout, q, k, v = backward_inputs(rng, Shape((), 2, 1, 140, 1100), dtype)

    def results():
        forward = nki.run(pk.attention, q, k, v, return_lse=True, **options)
        return *forward, *gradients(nki, dout, q, k, v, **options)

    clean = results()
    q[:, ~visible.any(1)] = dout[:, ~visible.any(1)] = np.nan
    k[:, ~visible.any(0)], v[:, ~visible.any(0)] = np.nan, np.inf
    for dirty, expected in zip(results(), clean, strict=True):
        assert np.isfinite(dirty).all()
        assert_same(dirty, expected)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_visible_nan_outlasts_later_tiles(nki, rng, softcap):
    q, k, v = qkv(rng, Shape((), 1, 1, 2, 1100, 8))
    k[0, 3, 0] = np.nan
    options = {"key_range": (np.array([0, 4]), None), "softcap": softcap}
    out, lse = nki.run(pk.attention, q, k, v, **options, return_lse=True)
    assert np.isnan(out[0]).tolist() == [[True] * 8, [False] * 8]
    assert np.isnan(lse[0]).tolist() == [True, False]


def test_a_float64_mask_hides_only_at_its_own_lowest_value(nki, rng):
    q, k, v = qkv(rng, Shape((), 1, 1, 3, 1))
    mask = np.array([[-1e300], [np.finfo(np.float64).min], [-np.inf]])
    out = nki.run(pk.attention, q, k, v, mask=mask)
    assert_rows_close(out, v * np.array([[1.0], [0], [0]]), 1e-5)


@pytest.mark.parametrize("q_len", [1, 4, 130])
@pytest.mark.parametrize("kind", [int, np.array])
def test_a_new_decode_position_compiles_nothing(chip, rng, q_len, kind):
    arrays, counts = qkv(rng, Shape((), 2, 1, q_len, 1100)), []
    options = {"window": (600, 0), "alibi_slopes": SLOPES[:2]}
    for offset in 0, 1, 511, 512, 1100 - q_len:
        check_attention(TARGET, *arrays, **options, q_offset=kind(offset))
        counts.append(len(chip.programs))
    assert counts == [1 if kind is int else 2] * 5
    assert chip.launches.count("attention") == 5


@pytest.mark.parametrize("kind", ["q_offset", "q_offsets"])
def test_a_part_of_a_call_counts_from_its_origin(nki, rng, kind):
    q, k, v = qkv(rng, Shape((1,), 4, 2, 9, 20))
    options = {"window": (4, 1), "q_offset": 6, "key_range": (7, 14)}
    expected = oracle.attention(q, k, v, alibi_slopes=SLOPES, **options)
    fields = {"q": q[:, 2:, 3:], "k": k[:, 1:, 5:], "v": v[:, 1:, 5:]}
    fields |= {"first_head": 2, "first_query": 3, "first_key": 5}
    fields["alibi_slopes"] = SLOPES[2:]
    fields |= {"behind": 4, "ahead": 1, "start": 7, "stops": np.array([[14]])}
    fields[kind] = 6 if kind == "q_offset" else np.array([[6]])
    call = build(AttentionCall, fields | {"scale": q.shape[3] ** -0.5})
    out, _ = Route("nki").dispatch(call)
    assert_rows_close(out, expected[0][:, 2:, 3:], nki.float32_tolerance)


def test_tiles_outside_the_band_are_left_out(chip, rng):
    arrays, costs = qkv(rng, Shape((), 1, 1, 2048, 2048)), []
    for options in {}, {"causal": True}, {"window": (64, 0)}:
        chip.instructions = 0
        pk.attention(*arrays, **options, backend="nki")
        costs.append(chip.instructions)
    assert costs[1] < 0.75 * costs[0]
    assert costs[2] < 0.5 * costs[0]


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_broadcast_view_is_not_expanded(chip, rng, name):
    arrays, row = qkv(rng, Shape((1,), 4, 2, 5, 9)), normal(rng, 9)
    pk.attention(*arrays, **{name: row}, backend="nki")
    programs = set(chip.programs)
    pk.attention(*arrays, **{name: np.broadcast_to(row, (1, 4, 5, 9))}, backend="nki")
    assert chip.programs == programs
