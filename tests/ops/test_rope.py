import numpy as np
import pytest

import portakern as pk
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import in_layout, normal, tables
from tests.support.checks import check_qk_norm_rope, check_rope
from tests.support.targets import DTYPES

BATCH, SEQ, ROWS = 2, 19, 40

pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["split", "pairs"])
layouts = pytest.mark.parametrize("layout", ["bhsd", "bshd"])


def row_choices(rng):
    """Name each way to give tokens their rows: the tables' leading axes, options."""
    positions = rng.integers(0, ROWS, (BATCH, SEQ))
    return {
        "first-rows": ((ROWS,), {}),
        "last-rows": ((ROWS,), {"offset": ROWS - SEQ}),
        "offsets": ((ROWS,), {"offset": np.array([ROWS - SEQ, 3])}),
        "shared-offset": ((ROWS,), {"offset": np.array([4])}),
        "offset-list": ((ROWS,), {"offset": [0, 7]}),
        "positions": ((ROWS,), {"positions": positions}),
        "positions-1d": ((ROWS,), {"positions": positions[0].astype(np.int32)}),
        "shared-positions": ((ROWS,), {"positions": positions[:1].astype(np.uint8)}),
        "position-list": ((ROWS,), {"positions": positions.tolist()}),
        "own-rows": ((BATCH, SEQ), {}),
        "shared-own-rows": ((1, SEQ), {}),
    }


@pytest.mark.frameworks
@layouts
@pytest.mark.parametrize("name", list(row_choices(np.random.default_rng(0))))
def test_choice_of_rows(target, rng, name, layout):
    leading, options = row_choices(rng)[name]
    q, k = (in_layout(normal(rng, (BATCH, n, SEQ, 32)), layout) for n in (3, 1))
    cos, sin = tables(rng, (*leading, 16))
    check_rope(target, q, cos, sin, layout=layout, **options)
    weights = normal(rng, (2, 32))
    check_qk_norm_rope(target, q, k, *weights, cos, sin, layout=layout, **options)


@pytest.mark.frameworks
@pairings
@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype(target, rng, dtype, layout, interleaved):
    q, k = (in_layout(normal(rng, (2, n, 131, 64), dtype), layout) for n in (4, 2))
    cos, sin = tables(rng, (131, 32))
    options = {"interleaved": interleaved, "layout": layout}
    check_rope(target, q, cos, sin, **options)
    check_rope(target, q, cos, sin, inverse=True, **options)
    weights = normal(rng, 64, dtype), normal(rng, 2 * 64, dtype)
    check_qk_norm_rope(target, q, k, *weights, cos, sin, **options)


@pytest.mark.parametrize("small_dtype", DTYPES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_tables_and_weights_of_any_float_dtype(target, rng, dtype, small_dtype):
    x = normal(rng, (2, 3, 5, 32), dtype)
    cos, sin = tables(rng, (5, 16), small_dtype)
    check_rope(target, x, cos, sin)
    check_qk_norm_rope(target, x, x, *normal(rng, (2, 32), small_dtype), cos, sin)


def test_every_array_may_have_its_own_dtype(target, rng):
    q, k = normal(rng, (3, 5, 32), "bfloat16"), normal(rng, (1, 5, 32), "float32")
    weights = normal(rng, 32, "float16"), normal(rng, 32, "float64")
    cos, sin = tables(rng, (5, 16))
    check_qk_norm_rope(target, q, k, *weights, cos, sin.astype("float16"))


@pairings
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("dim", "rotary_dim"),
    [(2, 2), (7, 6), (7, 0), (72, 72), (80, 20), (96, 34), (128, 64), (576, 576)],
)
def test_head_size(target, rng, dim, rotary_dim, dtype, interleaved):
    x = normal(rng, (2, 3, 5, dim), dtype)
    cos, sin = tables(rng, (5, rotary_dim // 2))
    options = {"rotary_dim": rotary_dim, "interleaved": interleaved}
    out = check_rope(target, x, cos, sin, **options)
    assert_same(out[..., rotary_dim:], x[..., rotary_dim:])
    weights = normal(rng, 3 * dim), normal(rng, dim)
    check_qk_norm_rope(target, x, x[:, :2], *weights, cos, sin, **options)


@layouts
@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3, 2)], ids=str)
def test_any_number_of_leading_axes(target, rng, leading, layout):
    x = normal(rng, (*leading, 6, 32))
    x = in_layout(x, layout) if leading else x
    cos, sin = tables(rng, (9, 16))
    positions = rng.integers(0, 9, (*leading[:-1], 6))
    options = {"positions": positions, "layout": layout}
    check_rope(target, x, cos, sin, **options)
    check_qk_norm_rope(target, x, x, *normal(rng, (2, 32)), cos, sin, **options)


def test_batch_axes_of_size_one_broadcast(target, rng):
    x = normal(rng, (2, 3, 2, 6, 32))
    check_rope(target, x, *tables(rng, (1, 3, 6, 16)))
    check_rope(target, x, *tables(rng, (9, 16)), offset=np.array([[1], [3]]))


def test_tables_as_views_of_packed_and_signed_forms(target, rng):
    x = normal(rng, (2, 6, 32))
    cos, sin = tables(rng, (6, 16))
    expected = check_rope(target, x, cos, sin, interleaved=True)
    packed = target.put(np.concat([cos, sin], -1))
    signed = np.stack([-sin, sin], -1).reshape(6, 32)
    doubled = target.put(np.concat([np.repeat(cos, 2, -1), signed], -1))
    for views in [
        (packed[:, :16], packed[:, 16:]),
        (doubled[:, 0:32:2], doubled[:, 33::2]),
    ]:
        out = pk.rope(target.put(x), *views, interleaved=True, backend=target.backend)
        assert_rows_close(target.get(out), expected, tolerance(target, "float32"))


def test_tables_hold_any_numbers(target, rng):
    check_rope(target, normal(rng, (2, 6, 32)), *normal(rng, (2, 6, 16)) * 5)


@pairings
def test_the_inverse_undoes_the_rotation(target, rng, interleaved):
    x, (cos, sin) = normal(rng, (2, 6, 32)), tables(rng, (6, 16))
    out = target.run(pk.rope, x, cos, sin, interleaved=interleaved)
    back = target.run(pk.rope, out, cos, sin, interleaved=interleaved, inverse=True)
    assert_rows_close(back, x, tolerance(target, "float32"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_result_is_rounded_once(target, rng, dtype):
    x, weights = normal(rng, (4, 64, 64), dtype), normal(rng, (2, 64))
    others = *weights, *tables(rng, (64, 32))
    out, _ = target.run(pk.qk_norm_rope, x, x, *others)
    exact, _ = target.run(pk.qk_norm_rope, *[x.astype("float32")] * 2, *others)
    assert np.mean(out == exact.astype(dtype)) > 0.99


@pytest.mark.parametrize("eps", [0, 1e-6, 0.5])
def test_eps(target, rng, eps):
    x = normal(rng, (2, 6, 32)) * np.float32(1e-3)
    others = *normal(rng, (2, 32)), *tables(rng, (6, 16))
    check_qk_norm_rope(target, x, x, *others, eps=eps)


def test_squares_may_exceed_float16(target, rng):
    x = normal(rng, (2, 6, 32), "float16") * np.float16(3000)
    x[0, 0] = 0
    check_qk_norm_rope(target, x, x, *normal(rng, (2, 32)), *tables(rng, (6, 16)))


@pytest.mark.frameworks
@pytest.mark.parametrize("bad", [-1, 9, 2**31 - 1])
@pytest.mark.parametrize("name", ["positions", "offset"])
def test_a_position_outside_the_table(target, rng, name, bad):
    """It is refused, or where reading it would stall a device, gives NaN."""
    x, (cos, sin) = normal(rng, (2, 3, 1, 32)), tables(rng, (9, 8))
    rows = np.array([bad, 4])
    option = {name: rows if name == "offset" else rows[:, None]}
    if target.in_host_memory:
        with pytest.raises(ValueError, match=f"{name} must keep every token within"):
            target.run(pk.rope, x, cos, sin, rotary_dim=16, **option)
        return
    out = target.run(pk.rope, x, cos, sin, rotary_dim=16, **option)
    assert np.isnan(out[0, ..., :16]).all()
    assert_same(out[0, ..., 16:], x[0, ..., 16:])
    assert_same(out[1], check_rope(target, x, cos, sin, rotary_dim=16, offset=4)[1])
