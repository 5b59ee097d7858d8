"""RoPE where the tiling shows: many tiles, wide tiles, joined batches."""

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import RopeCall
from portakern._dispatch import Route
from tests.support import oracle
from tests.support.accuracy import assert_rows_close
from tests.support.cases import in_layout, normal, tables
from tests.support.checks import check_rope


@pytest.mark.parametrize("seq", [858, 2574, 4290])
def test_video_shapes_are_right_in_every_tile(nki, rng, seq):
    x, (cos, sin) = normal(rng, (seq, 12, 128), "bfloat16"), tables(rng, (seq, 64))
    signed = np.stack([-sin, sin], -1).reshape(seq, 128)
    table = np.concatenate([cos.repeat(2, -1), signed], -1)
    options = {"interleaved": True, "layout": "bshd"}
    result = nki.run(pk.rope, x, table[:, 0:128:2], table[:, 129::2], **options)
    assert result.dtype == x.dtype
    expected = oracle.rope(x, cos, sin, **options)
    np.testing.assert_allclose(oracle.wide(result), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("seq", [1, 50, 130])
def test_batches_keep_their_own_rows_and_layout(nki, rng, layout, seq):
    x = in_layout(normal(rng, (3, 2, seq, 8)), layout)
    for shape, offset in ((3, seq, 4), 0), ((200, 4), 9), ((200, 4), [5, 0, 70]):
        result = check_rope(nki, x, *tables(rng, shape), offset=offset, layout=layout)
        assert result.flags.c_contiguous


@pytest.mark.parametrize("leading", [(65_536, 1, 1), (1, 65_536, 1), (1, 1, 65_536)])
def test_one_very_long_axis(nki, rng, leading):
    check_rope(nki, normal(rng, (*leading, 4)), *tables(rng, (leading[2], 2)))


@pytest.mark.parametrize(
    ("heads", "dim", "width"),
    [(70, 128, 128), (3, 4096, 4096), (4, 3584, 14336), (7168, 2, 14336)],
)
def test_widest_norms_fit_and_use_the_accurate_rsqrt(nki, rng, heads, dim, width):
    arrays = *normal(rng, (2, heads, 3, dim)), *normal(rng, (2, width))
    arrays += tables(rng, (3, dim // 2))
    results = nki.run(pk.qk_norm_rope, *arrays)
    for result, expected in zip(results, oracle.qk_norm_rope(*arrays), strict=True):
        assert_rows_close(result, expected, 1e-5)


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 3, -(2**40)])
def test_a_bad_position_makes_only_its_rotated_channels_nan(nki, rng, bad):
    x, positions = normal(rng, (2, 2, 3, 6)), np.array([[0, bad, 9], [1, 2, 3]])
    call = RopeCall(x, *tables(rng, (1, 10, 2)), 0, positions=positions)
    [result] = Route("nki").dispatch(call)
    spoilt = np.zeros(x.shape, bool)
    spoilt[0, :, 1, :4] = True
    np.testing.assert_array_equal(np.isnan(result), spoilt)
    np.testing.assert_array_equal(result[..., 4:], x[..., 4:])


@pytest.mark.parametrize(
    ("offset", "spoilt"),
    [(-3, [0]), (6, [2]), (2**63 - 1, [0, 1, 2]), (-(2**63), [0, 1, 2])],
)
def test_offsets_spoil_only_the_tokens_outside_the_table(nki, rng, offset, spoilt):
    x, (cos, sin) = normal(rng, (2, 2, 3, 4)), tables(rng, (10, 2))
    call = RopeCall(x, cos[None], sin[None], 2, offsets=np.array([offset, 4]))
    [result] = Route("nki").dispatch(call)
    assert np.isnan(result[0]).all((0, 2)).tolist() == [t in spoilt for t in range(3)]
    assert np.isnan(result).sum() == len(spoilt) * 8
    assert_rows_close(result[1], oracle.rope(x[1], cos, sin, offset=6), 1e-5)


def test_one_array_may_be_normalised_alone(nki, rng):
    x, weight = normal(rng, (1, 2, 3, 4)), normal(rng, 8)
    cos, sin = tables(rng, (1, 3, 2))
    call = RopeCall(x, cos, sin, 0, q_weight=weight, eps=1e-6)
    [result] = Route("nki").dispatch(call)
    expected, _ = oracle.qk_norm_rope(x, x, weight, weight, cos, sin)
    assert_rows_close(result, expected, 1e-5)


def test_a_new_offset_compiles_nothing(chip, rng):
    x, weight, rows = normal(rng, (2, 4, 1, 8)), normal(rng, 8), tables(rng, (100, 4))
    for offset in 0, 1, 17, 99:
        pk.rope(x, *rows, offset=offset, backend="nki")
        pk.qk_norm_rope(x, x, weight, weight, *rows, offset=offset, backend="nki")
    assert chip.launches == ["rope", "qk_norm_rope"] * 4
    assert len(chip.programs) == 2
