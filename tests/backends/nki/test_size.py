"""How many instructions the kernels trace, and the guard against too many."""

import importlib
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import portakern as pk
from tests.backends.nki.targets import TARGET, open_model
from tests.support.accuracy import assert_same
from tests.support.cases import Shape, alibi_slopes, normal, qkv
from tests.support.checks import check_attention


def zeros(*shape, dtype=bfloat16):
    return np.broadcast_to(np.zeros((), dtype), shape)


def floats(*shape):
    return zeros(*shape, dtype=np.float32)


def attend(q_heads, kv_heads, q_len, kv_len, dim=8, **options):
    q, k = zeros(1, q_heads, q_len, dim), zeros(1, kv_heads, kv_len, dim)
    pk.attention(q, k, k, **options, backend="nki")


def differentiate(q_heads, kv_heads, q_len, kv_len, dim=8, lse=0, **options):
    q, k = zeros(1, q_heads, q_len, dim), zeros(1, kv_heads, kv_len, dim)
    lse = floats(1, q_heads, q_len) + lse
    pk.attention_backward(q, q, k, k, q, lse, **options, backend="nki")


def index(heads, q_len, kv_len, top_k, dim=8, **options):
    q, k = zeros(1, heads, q_len, dim), zeros(1, 1, kv_len, dim)
    weights = floats(1, heads, q_len)
    pk.lightning_indexer(q, k, weights, top_k, **options, backend="nki")


def rotate(batch, heads, seq, dim, norm=False):
    x, tables = zeros(batch, heads, seq, dim), [floats(seq, dim // 2)] * 2
    if norm:
        pk.qk_norm_rope(x, x, floats(dim), floats(heads * dim), *tables, backend="nki")
    else:
        pk.rope(x, *tables, backend="nki")


def test_causal_attention_at_4096_tokens(chip):
    """Key heads share nothing, so this is an eighth of a call with 32 and 8 heads."""
    attend(4, 1, 4096, 4096, 128, causal=True)
    assert chip.instructions * 8 == 77_504
    assert max(chip.loads) < 1.1 * min(chip.loads)
    assert chip.issued["range_select"] == 4 * 4096 // 128, "only the diagonal is masked"


@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_the_cores_share_nine_tiles_of_queries_evenly(chip, kv_heads):
    attend(kv_heads, kv_heads, 9 * 128, 100)
    assert max(chip.loads) < 1.3 * min(chip.loads)


def test_ranges_are_loaded_once_for_all_keys(chip):
    transfers = []
    for kv_len in 512, 1536:
        chip.issued.clear()
        attend(1, 1, 1, kv_len, causal=True, alibi_slopes=alibi_slopes(1))
        transfers.append(chip.issued["dma_copy"])
    assert transfers[1] - transfers[0] == 2 * 3, "each tile's keys, values and flags"


def test_a_decoding_step_divides_its_keys_between_the_cores(chip):
    attend(4, 1, 1, 8192, causal=True, q_offset=5000)
    assert chip.launches == ["softmax_sums", "merge_sums"]
    assert chip.loads[0] == chip.loads[1] > 5 * max(chip.loads[2:])


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "q_offset": np.array([-1, 700, 2040]), "sinks": np.ones(2)},
        {"window": (9, 0), "q_offset": 2000, "alibi_slopes": alibi_slopes(2)},
        {"bias": np.where(np.arange(2100) % 3, np.finfo(np.float32).min, -np.inf)},
    ],
)
def test_divided_keys_give_the_same_bits_on_one_core(rng, options):
    layout = "bshd" if "sinks" in options else "bhsd"
    arrays, results = qkv(rng, Shape((3,), 2, 1, 2, 2100, 8), layout=layout), []
    for cores in 1, 2:
        with open_model(cores=cores) as chip:
            results.append(check_attention(TARGET, *arrays, **options, layout=layout))
            assert "merge_sums" in chip.launches
    for pair in zip(*results, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (1300, 200), "q_offset": 1700},
        {"window": (700, 0), "q_offset": 2001, "softcap": 3.0, "sinks": np.ones(1)},
    ],
)
def test_inner_tiles_and_sections_of_a_fixed_band(chip, rng, options):
    q, k, v = qkv(rng, Shape((), 1, 1, 2200, 2200, 4))
    check_attention(TARGET, q, k + normal(rng, (2200, 1)), v, **options)


ADDED = {"softcap": 9.0, "alibi_slopes": alibi_slopes(2), "mask": floats(1100) == 0}
BIAS = {"bias": floats(1, 2, 260, 1100)}
SMALL_CALLS = {
    "causal": (attend, (2, 1, 1100, 1100), {"causal": True}),
    "window": (attend, (2, 2, 1100, 1100), {"window": (200, 0)}),
    "wide": (attend, (2, 2, 130, 600, 600), {"sinks": np.ones(2)}),
    "decoding": (attend, (4, 1, 1, 8192), {"causal": True, "q_offset": np.array([9])}),
    "added": (attend, (2, 1, 260, 1100), ADDED | BIAS),
    "backward": (differentiate, (2, 1, 600, 600), {"causal": True}),
    "wide-backward": (differentiate, (2, 2, 130, 520, 600), {}),
    "coarse": (differentiate, (2, 1, 260, 1100, 8, 200), ADDED),
    "dbias": (differentiate, (2, 2, 260, 1100), BIAS | {"return_dbias": True}),
    "indexer": (index, (8, 260, 1100, 64), {"causal": True}),
    "long-indexer": (index, (2, 1, 9000, 200, 130), {}),
    "rope": (rotate, (2, 40, 300, 128), {}),
    "short-rope": (rotate, (2, 40, 3, 128), {}),
    "norm": (rotate, (1, 40, 300, 128), {"norm": True}),
}


@pytest.mark.parametrize("name", SMALL_CALLS)
def test_the_guard_bounds_the_count_closely(chip, name):
    function, sizes, options = SMALL_CALLS[name]
    launcher = {attend: "attention", differentiate: "backward", index: "indexer"}
    launcher = f"portakern_nki.launch.{launcher.get(function, 'rope')}"
    with mock.patch.object(importlib.import_module(launcher), "check_size") as guard:
        function(*sizes, **options)
    (bound,) = guard.call_args.args
    assert chip.instructions <= bound <= 1.6 * chip.instructions


LONG = 2**16


@pytest.mark.parametrize(
    ("function", "sizes", "options"),
    [
        (attend, (32, 8, LONG, LONG, 128), {"causal": True}),
        (attend, (32, 8, 2**14, 2**14), {"bias": floats(2**14), "softcap": 9.0}),
        (attend, (4096, 4096, 1, LONG), {"causal": True, "q_offset": np.array([9])}),
        (differentiate, (32, 8, 2**14, 2**14, 128), {}),
        (index, (64, LONG, LONG, 2048, 128), {"causal": True}),
        (rotate, (2**13, 1, LONG, 2), {}),
    ],
)
def test_too_large_a_program_is_declined_untraced(chip, function, sizes, options):
    with pytest.raises(pk.BackendError, match="more than the 5,000,000 instructions"):
        function(*sizes, **options)
    assert not chip.launches
