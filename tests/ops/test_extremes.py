"""Extreme option values give the right result or a clear error."""

import numpy as np
import pytest

import portakern as pk
from tests.support import cases
from tests.support.cases import Shape, normal, qkv, tables
from tests.support.checks import (
    check_attention,
    check_backward,
    check_indexer,
    check_rope,
)

SHAPE = Shape((2,), 2, 1, 5, 9)
LEAST, GREATEST = -(2**63), 2**63 - 1
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

OPTIONS = {
    "far-ahead": {"causal": True, "q_offset": GREATEST},
    "far-behind": {"causal": True, "q_offset": LEAST},
    "beyond-64-bits": {"causal": True, "q_offset": 10**30},
    "numpy-scalars": {"causal": True, "q_offset": np.uint64(2**64 - 1)},
    "offset-array": {"causal": True, "q_offset": np.array([LEAST, GREATEST])},
    "zero-axes": {
        "causal": True,
        "q_offset": np.array(2),
        "key_range": (np.array(1), 9),
    },
    "wide-range": {"key_range": (LEAST, GREATEST)},
    "backward-range": {"key_range": (GREATEST, LEAST)},
    "range-arrays": {"key_range": (np.array([[LEAST], [2**32 + 1]]), [[2**32 + 1]])},
    "wide-window": {"window": (GREATEST, np.int64(GREATEST))},
    "window-reaches-back": {"window": (GREATEST - 3, 0), "q_offset": GREATEST},
    "window-reaches-ahead": {"window": (0, GREATEST), "q_offset": np.array([LEAST, 0])},
    "unsigned-reaches-back": {
        "window": (2**64 - 4, None),
        "q_offset": np.array([2**64 - 1, 2**63], np.uint64),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_offsets_windows_and_ranges(target, rng, name):
    options = OPTIONS[name]
    check_attention(target, *qkv(rng, SHAPE), **options)
    check_attention(target, *qkv(rng, SHAPE._replace(q_len=1)), **options)
    check_backward(target, *cases.backward_inputs(rng, SHAPE), **options)
    if "window" not in options:
        check_indexer(target, *cases.indexer_inputs(rng, SHAPE), 4, **options)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_index_arrays_of_any_integer_dtype(target, rng, dtype):
    """Their own arithmetic would wrap: 127 + 1 in int8, 0 - 2 in uint8."""
    limits = np.iinfo(dtype)
    inputs = qkv(rng, SHAPE._replace(kv_len=300))
    ends = np.array([limits.min, limits.max], dtype)
    check_attention(target, *inputs, window=(2, 1), q_offset=ends)
    check_attention(target, *inputs, key_range=(ends[:1, None], ends[1:, None]))
    x, rows = normal(rng, (2, 1, 5, 32)), tables(rng, (300, 16))
    check_rope(target, x, *rows, offset=np.array([0, min(limits.max, 255)], dtype))


@pytest.mark.parametrize(
    "option",
    [
        {"offset": GREATEST},
        {"offset": LEAST},
        {"offset": np.array([GREATEST])},
        {"offset": np.array([2**64 - 1], np.uint64)},
        {"positions": np.array([0, 2**32])},
        {"positions": np.array([0, 2**64 - 1], np.uint64)},
    ],
    ids=str,
)
def test_positions_do_not_wrap_into_the_table(target, rng, option):
    inputs = normal(rng, (1, 1, 2, 32)), *tables(rng, (9, 16))
    (value,) = option.values()
    if target.in_host_memory or isinstance(value, int):
        with pytest.raises(ValueError, match="within the 9 rows"):
            target.run(pk.rope, *inputs, **option)
    else:
        assert np.isnan(target.run(pk.rope, *inputs, **option)[0, 0, 1]).all()


@pytest.mark.parametrize("option", [{"scale": 1e-30}, {"softcap": 1e-30}], ids=str)
def test_tiny_scale_and_cap(target, rng, option):
    check_attention(target, *qkv(rng, SHAPE), **option)


@pytest.mark.parametrize("softcap", [1e4, 1e30])
def test_a_huge_cap_changes_nothing(target, rng, softcap):
    check_attention(target, *qkv(rng, SHAPE), softcap=softcap)


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_huge_scale_picks_the_best_key(target, rng, q_len):
    check_attention(target, *qkv(rng, SHAPE._replace(q_len=q_len)), scale=1e20)


@pytest.mark.parametrize("bias", [-3.3e38, 3.3e38])
def test_a_huge_bias_is_still_a_number(target, rng, bias):
    q, k, v = qkv(rng, SHAPE)
    mask = np.full(SHAPE.kv_len, -np.inf, np.float32)
    mask[4] = bias
    out = target.run(pk.attention, q, k, v, mask=mask)
    np.testing.assert_allclose(out, np.broadcast_to(v[:, :, 4:5], out.shape), 1e-5)


@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_a_request_too_large_to_allocate_fails_promptly(backend):
    """Working through any of these before failing would take years."""
    x = np.broadcast_to(np.float32(0), (2**20, 1, 2**28, 8))
    few, rows = x[:, :, :4], x[0, 0, :, :4]
    on = {"backend": backend}
    for call in [
        lambda: pk.rope(x, rows, rows, **on),
        lambda: pk.qk_norm_rope(x, x, [1] * 8, [1] * 8, rows, rows, **on),
        lambda: pk.attention(x, few, few, **on),
        lambda: pk.attention_backward(few, few, x, x, few, few[..., 0], **on),
        lambda: pk.lightning_indexer(few, few, few[..., 0], 2**31 - 1, **on),
        lambda: pk.sparse_attention(x, few, few, x[..., :1].view(np.int32), **on),
    ]:
        with pytest.raises(MemoryError):
            call()
