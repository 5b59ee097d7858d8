import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import SMALL, Shape, normal, qkv
from tests.support.checks import check_attention, check_backward
from tests.support.targets import DTYPES

DECODE = Shape(q_len=1, kv_len=301)
TILES = Shape((1,), 2, 1, q_len=300, kv_len=1100)


@pytest.mark.parametrize("shape", [SMALL, DECODE], ids=str)
@pytest.mark.parametrize("name", cases.ATTENTION_OPTIONS)
def test_option(target, rng, name, shape):
    options = cases.attention_options(rng, shape)[name]
    check_attention(target, *qkv(rng, shape), **options)


@pytest.mark.parametrize(
    "name",
    ["plain", "causal", "two-sided-window", "query-ranges", "key-mask", "everything"],
)
def test_option_over_several_tiles(target, rng, name):
    options = cases.attention_options(rng, TILES)[name]
    check_attention(target, *qkv(rng, TILES), **options)


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [Shape(q_len=150, kv_len=270), DECODE], ids=str)
def test_dtype(target, rng, shape, dtype, layout):
    inputs = qkv(rng, shape, dtype, layout=layout)
    check_attention(target, *inputs, causal=True, layout=layout)
    options = cases.attention_options(rng, shape)["everything"]
    check_attention(target, *inputs, **options, layout=layout)


@pytest.mark.parametrize("shape", [SMALL, DECODE], ids=str)
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("float32", "float64"),
        ("float64", "float32"),
        ("bfloat16", "float32"),
        ("float16", "bfloat16"),
    ],
)
def test_cache_of_another_dtype(target, rng, shape, dtype, kv_dtype):
    check_attention(target, *qkv(rng, shape, dtype, kv_dtype), causal=True)


@pytest.mark.parametrize("mask_dtype", DTYPES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mask_and_sinks_of_any_float_dtype(target, rng, dtype, mask_dtype):
    mask = cases.float_mask(rng, (SMALL.q_len, SMALL.kv_len), mask_dtype)
    mask[3] = mask[np.isfinite(mask)].min()
    sinks = normal(rng, SMALL.q_heads, mask_dtype)
    check_attention(target, *qkv(rng, SMALL, dtype), mask=mask)
    check_attention(target, *qkv(rng, SMALL, dtype), sinks=sinks)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("axes", [(1, 1), (2, 1), (1, 40), (2, 40)], ids=str)
def test_a_mask_that_leaves_whole_tiles_alone(target, rng, axes, kv_heads):
    """Only its last row has a bias. Then come plain tiles, and hidden ones."""
    inputs = cases.backward_inputs(rng, Shape((1,), 2, kv_heads, 40, 491))
    mask = np.zeros((1, *axes, 491), np.float32)
    mask[0, -1, -1, 95], mask[..., 290:490] = 3, -np.inf
    check_attention(target, *inputs[1:], mask=mask)
    check_backward(target, *inputs, mask=mask)


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1,), 1, 1, 1, 1),
        Shape((1,), 3, 3, 128, 128, 64),
        Shape((1,), 1, 1, 129, 257, 64),
        Shape((1,), 7, 1, 65, 97, 24),
        Shape((1,), 33, 1, 5, 130),
        Shape((1,), 2, 1, 270, 19),
        Shape((1,), 2, 2, 40, 70, 192, 128),
        Shape((1,), 2, 1, 40, 70, 20, 77),
        Shape((1,), 2, 1, 1, 70, 20, 77),
        Shape((1,), 1, 1, 33, 140, 256),
        Shape((), 6, 2, 9, 11),
        Shape((2, 1, 3), 2, 1, 9, 11),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_shape(target, rng, shape, causal):
    check_attention(target, *qkv(rng, shape), causal=causal)


@pytest.mark.parametrize("q_len", [1, 2, 3, 4, 5, 8, 9, 16, 17])
@pytest.mark.parametrize("group", [1, 3, 8])
def test_few_queries(target, rng, q_len, group):
    """Back ends switch from a decoding loop to tiles somewhere in here."""
    shape = Shape((1,), group, 1, q_len, 333)
    check_attention(target, *qkv(rng, shape), causal=True, window=(300, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["plain", "ragged-cache", "sliding-window", "padding-mask", "sinks-alone"]
)
def test_decoding_from_a_long_cache(target, rng, name, dtype):
    shape = Shape((2,), 4, 1, 1, 2500 if target.slow else 9001, 64)
    options = cases.attention_options(rng, shape)[name]
    check_attention(target, *qkv(rng, shape, dtype), **options)


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_long_sum_keeps_its_accuracy(target, rng, q_len):
    target.require_speed()
    check_attention(target, *qkv(rng, Shape((), 1, 1, q_len, 70_001, 16)))


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_scores_that_climb_or_fall_across_tiles(target, rng, q_len, direction):
    q, k, v = qkv(rng, Shape((), 1, 1, q_len, 1200))
    ramp = np.linspace(-150, 10, 1200, dtype=np.float32)[::direction]
    check_attention(target, q, k, v, mask=ramp.copy())


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_two_axes_are_one_head(target, rng, layout):
    q, k, v = normal(rng, (5, 32)), normal(rng, (9, 32)), normal(rng, (9, 8))
    options = {"mask": rng.random((5, 9)) < 0.7, "key_range": (np.arange(5), None)}
    out, lse = check_attention(target, q, k, v, sinks=[0.5], layout=layout, **options)
    assert (out.shape, lse.shape) == ((5, 8), (5,))


@pytest.mark.frameworks
def test_the_result_is_the_same_without_lse(target, rng):
    for shape in (SMALL, DECODE):
        inputs = qkv(rng, shape)
        out, _ = check_attention(target, *inputs, causal=True)
        assert_same(target.run(pk.attention, *inputs, causal=True), out)


@pytest.mark.frameworks
def test_small_arguments_may_be_lists_or_numpy_arrays(target, rng):
    q, k, v = qkv(rng, Shape(q_len=3, kv_len=4))
    options = {
        "causal": True,
        "q_offset": [1, 0],
        "key_range": [[[0], [1]], [[4, 2, 3]]],
        "mask": [0.5, -np.inf, 0, 1],
        "sinks": [0, 1, 2, 3],
    }
    out, _ = check_attention(target, q, k, v, **options)
    arrays = {name: np.array(options[name]) for name in ("q_offset", "mask")}
    mains = target.put_all((q, k, v))
    again = pk.attention(*mains, **options | arrays, backend=target.backend)
    assert_same(target.get(again), out)


@pytest.mark.frameworks
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3, 1)}], ids=str)
def test_packed_sequences_equal_separate_calls(target, rng, options):
    q_ends, k_ends = np.cumsum([[0, 5, 0, 1, 40, 3, 6], [0, 5, 2, 30, 45, 0, 4]], 1)
    shape = Shape((), 4, 2, q_ends[-1], k_ends[-1])
    q, k, v = qkv(rng, shape, layout="bshd")
    ranges = pk.packed_key_range(target.put(q_ends), target.put(k_ends), **options)
    out = target.run(pk.attention, q, k, v, key_range=ranges, layout="bshd")
    parts = zip(
        np.split(q, q_ends[1:-1]),
        np.split(k, k_ends[1:-1]),
        np.split(v, k_ends[1:-1]),
        strict=True,
    )
    expected = [oracle.attention(*x, layout="bshd", **options)[0] for x in parts]
    assert_rows_close(out, np.concat(expected), tolerance(target, "float32"))


def test_a_sink_of_minus_infinity_is_no_sink(target, rng):
    sinks = np.array([-np.inf, 200, -200, 0], np.float32)
    check_attention(target, *qkv(rng), sinks=sinks, causal=True, q_offset=-3)
