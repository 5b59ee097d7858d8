"""A hint, once followed, gives a call that is accepted and means what was meant."""

import re

import numpy as np
import pytest

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import Shape, normal, qkv, tables

SHAPE = Shape((2,), 6, 3, 5, 7, 8)


def refusal(function, *arguments, **options):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(*arguments, **options)
    return str(caught.value)


def cures(inputs, mask, **options):
    """Follow each hint about a mask, and name the result by what it was taken for."""
    message = refusal(pk.attention, *inputs, mask=mask, **options)
    hints = re.findall(r"; if it is (.*?), pass ([^;]*)", message)
    return {name: eval(code, {"mask": mask, "numpy": np}) for name, code in hints}


def assert_means(inputs, mask, meant, **options):
    out = pk.attention(*inputs, mask=mask, **options)
    expected, _ = oracle.attention(*inputs, mask=meant, **options)
    assert_rows_close(out, expected, tolerance(None, out.dtype))


# The axes that a mask has, as in einsum, and those that it must be given.
@pytest.mark.parametrize("kind", [np.asarray, np.ndarray.tolist], ids=["array", "list"])
@pytest.mark.parametrize(
    ("batch", "given"),
    [
        *(("b", x) for x in ("bk", "bqk", "hqk", "bhk", "hk", "bqhk", "bhkq", "kq")),
        *(("ab", x) for x in ("abk", "abqk", "hqk")),
        *(("", x) for x in ("hk", "qhk")),
    ],
)
def test_a_mask_with_other_axes(rng, batch, given, kind):
    sizes = {"a": 4, "b": 2, "h": 6, "q": 5, "k": 7}
    inputs = qkv(rng, SHAPE._replace(batch=tuple(sizes[x] for x in batch)))
    mask, full = normal(rng, [sizes[x] for x in given]), f"{batch}hqk"
    ones = np.ones([sizes[x] for x in full], np.float32)
    (cured,) = cures(inputs, kind(mask)).values()
    assert_means(inputs, cured, np.einsum(f"{given},{full}->{full}", mask, ones))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_mask_with_merged_grouped_or_extra_axes(rng, layout):
    inputs, full = qkv(rng, SHAPE, layout=layout), normal(rng, (2, 6, 5, 7))
    for mask, meant in [
        (full.reshape(12, 5, 7), full),
        (full[:, :3], np.repeat(full[:, :3], 2, axis=1)),
        (full[None, None], full),
    ]:
        (cured,) = cures(inputs, mask, layout=layout).values()
        assert_means(inputs, cured, meant, layout=layout)


def test_a_mask_with_a_batch_axis_for_a_single_head(rng):
    inputs, mask = [x[0, 0] for x in qkv(rng, SHAPE)], normal(rng, (5, 7))
    (cured,) = cures(inputs, mask[None]).values()
    assert_means(inputs, cured, mask)


def test_an_ambiguous_mask_gets_both_readings(rng):
    inputs, mask = qkv(rng, SHAPE._replace(batch=(6,))), normal(rng, (6, 5, 7))
    cured = cures(inputs, mask)
    assert_means(inputs, cured.pop("(batch, q_len, kv_len)"), mask[:, None])
    assert_means(inputs, cured.pop("(q_heads, q_len, kv_len)"), mask[None])
    assert not cured


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((8,), "axis -1 is 8, but kv_len is 7"),
        ((2, 8), "axis -1 is 8, but kv_len is 7"),
        ((2, 5, 6), "axis -1 is 6, but kv_len is 7"),
        ((4, 7), "axis -2 is 4, but q_len is 5"),
        ((2, 4, 7), "axis -2 is 4, but q_len is 5"),
        ((2, 1, 4, 7), "axis -2 is 4, but q_len is 5"),
        ((2, 4, 5, 7), "axis -3 is 4, but q_heads is 6"),
        ((3, 1, 1, 7), "axis -4 is 3, but batch is 2"),
    ],
)
def test_a_wrong_length_is_named_and_no_axes_are_suggested(rng, shape, words):
    message = refusal(pk.attention, *qkv(rng, SHAPE), mask=np.ones(shape, bool))
    assert message.endswith(words)
    assert "pass" not in message


def test_every_hint_for_any_shape_is_accepted(rng):
    followed = 0
    for _ in range(300):
        inputs = qkv(rng, Shape(tuple(rng.integers(1, 3, rng.integers(3))), 2, 2, 3, 4))
        mask = np.ones(rng.integers(1, 5, rng.integers(2, 6)), bool)
        try:
            pk.attention(*inputs, mask=mask)
        except ValueError:
            for cured in cures(inputs, mask).values():
                assert_means(inputs, cured, None)
                followed += 1
    assert followed > 10


@pytest.mark.parametrize("mask", [[1, 0] * 3 + [1], np.arange(7) % 2])
def test_a_mask_of_ones_and_zeros(rng, mask):
    inputs = qkv(rng, SHAPE)
    code = refusal(pk.attention, *inputs, mask=mask).rpartition("pass ")[2]
    assert_means(inputs, eval(code, {"mask": mask, "numpy": np}), np.equal(mask, 1))


def ones(*shape):
    return np.ones(shape, np.float32)


X, COS, WEIGHT = ones(1, 6, 4, 8), ones(6, 4), ones(8)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "helps"),
    [
        (pk.attention, (X, *[ones(1, 5, 2, 8)] * 2), {}, True),
        (pk.attention, (X, *[ones(1, 5, 3, 8)] * 2), {}, False),
        (pk.attention, (X, X, X), {"mask": ones(6, 6)}, True),
        (pk.attention, (X, X, X), {"mask": ones(5, 5)}, False),
        (pk.rope, (X, COS, COS), {"positions": [0] * 6}, True),
        (pk.rope, (X, COS, COS), {"positions": [0] * 5}, False),
        (pk.rope, (X, COS, COS), {"positions": [9] * 4}, False),
        (pk.rope, (X, *[ones(1, 6, 4)] * 2), {}, True),
        (pk.rope, (X, *[ones(1, 5, 4)] * 2), {}, False),
        (pk.rope, (ones(1, 6, 9, 8), COS, COS), {}, True),
        (pk.rope, (ones(1, 6, 9, 8), COS, COS), {"offset": [1]}, False),
        (pk.qk_norm_rope, (X, X[:, :, :2], WEIGHT, WEIGHT, COS, COS), {}, True),
        (pk.qk_norm_rope, (X, X[:, :2, :2], WEIGHT, WEIGHT, COS, COS), {}, False),
        (pk.qk_norm_rope, (X, X[..., :4], WEIGHT, WEIGHT, COS, COS), {}, False),
    ],
)
def test_the_other_layout_is_suggested_if_it_helps(function, arguments, options, helps):
    assert ("layout='bshd'" in refusal(function, *arguments, **options)) == helps
    if helps:
        function(*arguments, **options, layout="bshd")
    else:
        refusal(function, *arguments, **options, layout="bshd")


@pytest.mark.parametrize(
    ("double", "words"),
    [
        (lambda x: np.tile(x, 2), r"(cos\[[^]]*\]) if their halves are equal"),
        (lambda x: np.repeat(x, 2, -1), r"(cos\[[^]]*\]) if neighbours are"),
    ],
)
def test_doubled_tables(rng, double, words):
    cos, _ = tables(rng, (6, 4))
    code = re.search(words, refusal(pk.rope, X, double(cos), double(cos)))[1]
    np.testing.assert_array_equal(eval(code, {"cos": double(cos)}), cos)


def test_narrow_tables_may_be_doubled_too():
    x, cos = ones(6, 16), ones(6, 4)
    plain, halved = re.findall(r"rotary_dim=(\d+)", refusal(pk.rope, x, cos, cos))
    pk.rope(x, cos, cos, rotary_dim=int(plain))
    pk.rope(x, cos[:, :2], cos[:, :2], rotary_dim=int(halved))
