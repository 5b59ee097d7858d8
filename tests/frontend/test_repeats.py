"""A repeated call reuses its plan, and nobody can tell."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_same
from tests.support.cases import VIEWS, Shape, normal, qkv
from tests.support.checks import assert_attended
from tests.support.spies import forget_plans, no_new_plans, planning_anew


@pytest.fixture(autouse=True)
def _nothing_remembered():
    forget_plans()


def assert_as_if_new(*inputs, **options):
    results = pk.attention(*inputs, return_lse=True, **options)
    with planning_anew():
        expected = pk.attention(*inputs, return_lse=True, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("leading", [(), (2,), (3, 2)], ids=str)
@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_repeat_reuses_its_plan(rng, leading, length, layout, return_lse):
    first, second = normal(rng, (2, 3, *leading, length, 32))
    options = {"window": (9, None), "layout": layout, "return_lse": return_lse}
    with planning_anew():
        expected = pk.attention(*second, **options)
    kept = pk.attention(*first, **options)
    with no_new_plans():
        results = pk.attention(*second, **options)
    np.testing.assert_equal(results, expected)
    with planning_anew():
        np.testing.assert_equal(kept, pk.attention(*first, **options))


@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize("position", [0, 1, 2], ids=list("qkv"))
def test_equal_shapes_in_other_memory(rng, position, q_len):
    views = [*VIEWS.values(), lambda x: x.astype(">f4")]
    for view in views * 2:
        inputs = list(qkv(rng, Shape(q_len=q_len)))
        inputs[position] = view(inputs[position])
        assert_as_if_new(*inputs, causal=True)


def test_every_option_counts(rng):
    inputs = qkv(rng, Shape(q_heads=2, q_len=2, kv_len=2))
    for options in 2 * [
        {},
        {"causal": True},
        {"causal": True, "q_offset": 1},
        {"window": (0, 1)},
        {"window": (1, 0)},
        {"scale": 0.5},
        {"softcap": 0.5},
        {"layout": "bshd"},
        {"backend": "portable"},
        {"key_range": (1, 2)},
        {"mask": [True, False]},
        {"sinks": [1, 2]},
    ]:
        assert_as_if_new(*inputs, **options)


def test_an_option_that_changes_in_place(rng):
    inputs, offset, window = qkv(rng), np.array(3), [4, 0]
    for _ in range(3):
        assert_as_if_new(*inputs, causal=True, q_offset=offset)
        assert_as_if_new(*inputs, window=window)
        offset += 1
        window[0] += 1


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"q_offset": 1}, {"q_offset": 1.0}),
        ({"q_offset": (1, 0)}, {"q_offset": (1.0, 0.0)}),
        ({"scale": 1}, {"scale": True}),
        ({"window": (1, 0)}, {"window": (1.0, 0)}),
    ],
    ids=str,
)
def test_a_bad_option_that_equals_a_good_one(rng, good, bad):
    inputs = qkv(rng, Shape((2,)))
    pk.attention(*inputs, **good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        pk.attention(*inputs, **bad)


def test_a_masked_array_of_a_known_shape(rng):
    q, k, v = qkv(rng)
    pk.attention(q, k, v)
    with pytest.raises(TypeError, match="masked"):
        pk.attention(q, k, np.ma.array(v))


def rope_inputs(rng, shape=(2, 3, 4, 16)):
    return normal(rng, shape), *normal(rng, (2, 9, shape[-1] // 2))


def assert_rope_as_if_new(*inputs, **options):
    result = pk.rope(*inputs, **options)
    with planning_anew():
        assert_same(result, pk.rope(*inputs, **options))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("leading", [(), (2,), (3, 2)], ids=str)
def test_rope_reuses_its_plan_at_any_offset(rng, leading, layout):
    first, second = (rope_inputs(rng, (*leading, 4, 16)) for _ in range(2))
    pk.rope(*first, offset=1, layout=layout)
    for offset in range(6):
        with no_new_plans():
            result = pk.rope(*second, offset=offset, layout=layout)
        with planning_anew():
            assert_same(result, pk.rope(*second, offset=offset, layout=layout))


@pytest.mark.parametrize("offset", [-1, 6, 2**64])
def test_a_known_rope_call_past_its_tables(rng, offset):
    inputs = rope_inputs(rng)
    pk.rope(*inputs, offset=0)
    with pytest.raises(ValueError, match="offset"):
        pk.rope(*inputs, offset=offset)


@pytest.mark.parametrize("position", [0, 1, 2], ids=["x", "cos", "sin"])
def test_rope_on_equal_shapes_in_other_memory(rng, position):
    for view in [*VIEWS.values(), lambda x: x.astype(">f4")] * 2:
        inputs = list(rope_inputs(rng))
        inputs[position] = view(inputs[position])
        assert_rope_as_if_new(*inputs, offset=2)


def test_every_rope_option_counts(rng):
    x, cos, sin = rope_inputs(rng)
    per_token = normal(rng, (2, 2, 4, 8))
    for _ in range(2):
        assert_rope_as_if_new(x, *per_token)
        assert_rope_as_if_new(x, cos[:, :4], sin[:, :4], rotary_dim=8)
        for options in [
            {},
            {"interleaved": True},
            {"inverse": True},
            {"layout": "bshd"},
            {"backend": "portable"},
            {"positions": [3, 2, 1, 0]},
            {"offset": [1, 2]},
        ]:
            assert_rope_as_if_new(x, cos, sin, **options)


def norm_inputs(rng, leading=(2,), layout="bhsd", dtypes=("float32", "float32")):
    """The weights normalise each head of q, and across the heads of k."""
    axes = [(heads, 4) if layout == "bhsd" else (4, heads) for heads in (3, 2)]
    q, k = (
        normal(rng, (*leading, *x, 16), t) for x, t in zip(axes, dtypes, strict=True)
    )
    return [q, k, normal(rng, 16), normal(rng, 32), *normal(rng, (2, 9, 8))]


def norm_if_new(*inputs, **options):
    with planning_anew():
        return pk.qk_norm_rope(*inputs, **options)


def assert_pairs_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("leading", [(), (2,)], ids=str)
@pytest.mark.parametrize("dtypes", [("float32",) * 2, ("bfloat16", "float64")], ids=str)
@pytest.mark.parametrize("place", ["new", "other", "own"])
def test_qk_norm_rope_reuses_its_plan(rng, leading, layout, dtypes, place):
    for offset in (1, 0, 5):
        inputs = norm_inputs(rng, leading, layout, dtypes)
        expected = norm_if_new(*inputs, offset=offset, layout=layout)
        own = tuple(inputs[:2])
        out = {"new": None, "other": tuple(map(np.zeros_like, own)), "own": own}[place]
        with nullcontext() if offset == 1 else no_new_plans():
            results = pk.qk_norm_rope(*inputs, offset=offset, layout=layout, out=out)
        assert_pairs_same(results, expected)
        assert out is None or (results[0] is out[0] and results[1] is out[1])


@pytest.mark.parametrize("position", range(6))
def test_qk_norm_rope_on_equal_shapes_in_other_memory(rng, position):
    changes = [lambda x: x.astype(">f4"), lambda x: x.astype("f2"), np.flip]
    changes += [lambda x: np.repeat(x, 2, axis=-1)[..., ::2], np.asfortranarray]
    for change in [np.copy, *changes] * 2:
        inputs = norm_inputs(rng)
        inputs[position] = change(inputs[position])
        assert_pairs_same(pk.qk_norm_rope(*inputs), norm_if_new(*inputs))


def test_every_qk_norm_rope_option_counts(rng):
    q, _, weight, _, cos, sin = norm_inputs(rng)
    per_token = normal(rng, (2, 2, 4, 8))
    for rows, options in 2 * [
        ((cos, sin), {}),
        (per_token, {}),
        ((cos[:, :4], sin[:, :4]), {"rotary_dim": 8}),
        ((cos, sin), {"interleaved": True}),
        ((cos, sin), {"eps": 0.5}),
        ((cos, sin), {"layout": "bshd"}),
        ((cos, sin), {"backend": "portable"}),
        ((cos, sin), {"positions": [3, 2, 1, 0]}),
        ((cos, sin), {"offset": [1, 2]}),
    ]:
        inputs = q, -q, weight, -weight, *rows
        expected = norm_if_new(*inputs, **options)
        assert_pairs_same(pk.qk_norm_rope(*inputs, **options), expected)


def test_a_known_qk_norm_rope_call_with_crossed_outs(rng):
    q, _, weight, _, *rows = norm_inputs(rng)
    for cross in (
        lambda q, k: (k, q),
        lambda q, k: (k, np.empty_like(k)),
        lambda q, k: (np.empty_like(q), q),
        lambda q, k: (q[::-1], k[::-1]),
        lambda q, k: [q, k],
    ):
        inputs = q.copy(), q * q, weight, weight, *rows
        expected = pk.qk_norm_rope(*inputs)
        assert_pairs_same(pk.qk_norm_rope(*inputs, out=cross(*inputs[:2])), expected)


def test_a_known_qk_norm_rope_call_with_bad_arguments(rng):
    q, _, weight, _, cos, sin = norm_inputs(rng)
    inputs = {"k": -q, "q_weight": weight, "k_weight": weight, "cos": cos, "sin": sin}
    zeros, spare = np.zeros_like(pk.qk_norm_rope(q, **inputs))
    for change, error in [
        ({"offset": -1}, ValueError),
        ({"offset": 6}, ValueError),
        ({"eps": [1e-6]}, TypeError),
        ({"k_weight": weight[1:]}, ValueError),
        ({"k_weight": np.ma.array(weight)}, TypeError),
        ({"out": (zeros, zeros)}, ValueError),
        ({"out": (zeros, spare[..., 1:])}, ValueError),
        ({"out": (zeros, None)}, TypeError),
        ({"out": (zeros,)}, (TypeError, ValueError)),
    ]:
        with pytest.raises(error, match=next(iter(change))):
            pk.qk_norm_rope(q, **{"out": (zeros, spare), **inputs, **change})
    assert not zeros.any()


both_calls = pytest.mark.parametrize(
    ("function", "make_inputs"), [(pk.attention, qkv), (pk.rope, rope_inputs)]
)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("shape", [(3, 4, 16), (2, 3, 4, 16)], ids=str)
@pytest.mark.parametrize("name", ["attention", "rope"])
def test_a_repeat_writes_a_slice_of_a_cache(rng, name, shape, layout):
    inputs = rope_inputs(rng, shape) if name == "rope" else normal(rng, (3, *shape))
    call = partial(getattr(pk, name), *inputs, layout=layout)
    cache = np.zeros((*shape[:-2], 9, 16), np.float32)
    call(out=cache[..., :4, :])
    with no_new_plans():
        out = cache[..., 5:, :]
        assert call(out=out) is out
    assert_same(out, cache[..., :4, :])
    assert not cache[..., 4, :].any()


@both_calls
def test_a_known_call_with_an_unusual_out(rng, function, make_inputs):
    first, *others = make_inputs(rng)
    expected = function(first, *others)
    for view in [*VIEWS.values(), lambda x: x.astype(">f4")]:
        out = view(np.zeros_like(expected))
        if out.flags.writeable:
            assert function(first, *others, out=out) is out
            np.testing.assert_array_equal(out, expected)
    for shift in (0, 16):  # In place, and overlapping.
        memory = np.concatenate([first.ravel(), np.zeros(shift, first.dtype)])
        moved = memory[: first.size].reshape(first.shape)
        out = memory[shift:].reshape(first.shape) if shift else moved
        assert_same(function(moved, *others, out=out), expected)


@both_calls
def test_a_known_call_with_a_bad_out(rng, function, make_inputs):
    inputs = make_inputs(rng)
    zeros = np.zeros_like(function(*inputs))
    folded = as_strided(zeros, strides=(0,) * (zeros.ndim - 1) + (4,))
    for out, error in [
        (zeros[..., 1:], ValueError),
        (zeros.view(np.int32), TypeError),
        (as_strided(zeros, writeable=False), ValueError),
        (folded, ValueError),
        (np.ma.array(zeros), TypeError),
    ]:
        with pytest.raises(error, match="out"):
            function(*inputs, out=out)
    assert not zeros.any()


@pytest.mark.parametrize(
    "name", ["attention", "attention_backward", "attention_weights"]
)
def test_a_new_seed_costs_no_plan(rng, name):
    q, k, v = qkv(rng, Shape((2,), 2, 1, 3, 40, 8))
    saved = pk.attention(q, k, v, return_lse=True)
    inputs = {"attention": (q, k, v), "attention_weights": (q, k)}
    call = partial(getattr(pk, name), *inputs.get(name, (q, q, k, v, *saved)))
    for kind in int, np.uint64, np.array:
        call(dropout=0.5, seed=kind(1))
        for seed in 0, 2**31, 2**61 + 1, 2**63 - 1:
            with no_new_plans():
                results = call(dropout=0.5, seed=kind(seed))
            with planning_anew():
                np.testing.assert_equal(results, call(dropout=0.5, seed=seed))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("leading", [(), (1,), (1, 2, 1), (2, 1, 3)], ids=str)
def test_a_growing_cache_with_a_bias_costs_no_plan(rng, leading, layout):
    for kv_len in 5, 6, 70:
        inputs = qkv(rng, Shape((2,), 2, 1, 3, kv_len, 8), layout=layout)
        options = {"bias": normal(rng, (*leading, kv_len)), "layout": layout}
        options |= {"alibi_slopes": [0.5, 0.25], "dropout": 0.1, "seed": kv_len}
        with no_new_plans() if kv_len > 5 else nullcontext():
            results = pk.attention(*inputs, **options, return_lse=True)
        assert_attended(None, inputs[0], results, oracle.attention(*inputs, **options))


@pytest.mark.parametrize("name", ["mask", "bias", "alibi_slopes"])
def test_a_known_call_into_memory_that_holds_an_option(rng, name):
    inputs = qkv(rng, Shape((), 2, 1, 300, 64, 64))
    out = normal(rng, inputs[0].shape) / 8
    option = out[0, 0, :2] if name == "alibi_slopes" else out[0]
    expected = pk.attention(*inputs, **{name: option}, out=np.empty_like(out))
    with no_new_plans():
        assert pk.attention(*inputs, **{name: option}, out=out) is out
    assert_same(out, expected)
