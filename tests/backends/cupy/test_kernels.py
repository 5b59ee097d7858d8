"""Paths through the CUDA kernels that the shared suite's shapes do not reach."""

import mmap
from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern_cupy.launch import forward, indexer
from tests.backends.cupy.emulator import ORDERS, build, emulate
from tests.backends.cupy.emulator.machine import DeviceArray
from tests.support import cases
from tests.support.accuracy import assert_same
from tests.support.cases import Shape
from tests.support.checks import (
    check_attention,
    check_backward,
    check_indexer,
    check_qk_norm_rope,
    check_rope,
    check_sparse,
    gradients,
)
from tests.support.targets import Target

TILES = Shape((1,), 4, 2, 150, 215, 64)
SEGMENT = 4096  # kSegmentTerms in long_sum.cuh


def with_dim(dim, value_dim=None):
    return TILES._replace(dim=dim, value_dim=value_dim)


def check_both_passes(gpu, inputs, **options):
    check_attention(gpu.target, *inputs[1:], **options)
    check_backward(gpu.target, *inputs, **options)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("H100", "bfloat16", with_dim(128)),
        ("H100", "float16", with_dim(64)),
        ("H100", "float16", with_dim(80)),
        ("H100", "bfloat16", with_dim(192, 128)),
        ("H100", "float16", with_dim(256)),
        ("H100", "float32", with_dim(64)),
        ("H100", "float32", with_dim(128)),
        ("H100", "float64", with_dim(128)._replace(q_len=40)),
        ("A100", "bfloat16", with_dim(128)),
        ("L4", "float16", with_dim(128)),
        ("T4", "bfloat16", with_dim(64)),
        ("T4", "float16", with_dim(128)._replace(q_len=40)),
    ],
    ids=str,
)
def test_the_tiles_of_each_gpu(gpu, rng, name, dtype, shape):
    gpu.pose_as(name)
    check_both_passes(gpu, cases.backward_inputs(rng, shape, dtype), causal=True)
    widened = gpu.capability < 80 and dtype != "float64"
    assert gpu.launched(f"dkdv<Tiling<{'float32' if widened else dtype},")


@pytest.mark.parametrize(("name", "dtype"), [("H100", "float16"), ("T4", "float64")])
def test_heads_wider_than_any_tile(gpu, rng, name, dtype):
    gpu.pose_as(name)
    shape = Shape((1,), 2, 1, 20, 70, 600, 300)
    check_both_passes(gpu, cases.backward_inputs(rng, shape, dtype), window=(40, 0))
    check_indexer(gpu.target, *cases.indexer_inputs(rng, shape, dtype), 9)


@pytest.mark.parametrize("stride", [-80, 0, 2**31 - 16, 2**31, -(2**32) - 64])
def test_streamed_tokens_may_lie_any_distance_apart(rng, stride):
    """Whole tiles take a shorter way if the stride fits 32 bits."""
    tokens, no_reserve = 130, 0x4000  # Linux's MAP_NORESERVE
    reach = abs(stride) * (tokens - 1)

    def spread(x):
        pages = mmap.mmap(-1, reach + 64, mmap.MAP_PRIVATE | no_reserve)
        view = np.ndarray(x.shape, x.dtype, pages, reach * (stride < 0), (0, stride, 2))
        view[...] = x
        return view.view(DeviceArray)

    def run(dout, q, k, v):
        saved = pk.attention(q, k, v, return_lse=True)
        return *saved, *pk.attention_backward(dout, q, k, v, *saved)

    inputs = cases.backward_inputs(rng, Shape((), 1, 1, tokens, tokens, 32), "float16")
    with emulate() as machine:
        apart = [spread(x) for x in inputs]
        together = [machine.put(x.get()) for x in apart]
        for actual, expected in zip(run(*apart), run(*together), strict=True):
            assert_same(actual.get(), expected.get())
    assert "attention_dkdv" in machine.kernels()


def test_latent_sparse_attention(gpu, rng):
    shape = Shape((1,), 70, 1, 2, 90, 576, 512)
    q, k, _ = cases.qkv(rng, shape, "bfloat16")
    check_sparse(gpu.target, q, k, k[..., :512], cases.key_lists(rng, shape, 50))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("option", ["sinks-alone", "ragged-cache", "everything"])
def test_decode_in_many_splits(gpu, rng, dtype, option):
    shape = Shape((2,), 6, 1, 2, 1500, 32)
    options = cases.attention_options(rng, shape)[option]
    if "window" in options:  # A short one needs no splits.
        options["window"] = (1100, 1)
    check_attention(gpu.target, *cases.qkv(rng, shape, dtype), **options)
    assert gpu.launched("merge_splits")


def test_more_splits_than_lanes(rng):
    shape = Shape((1,), 2, 1, 1, 128 * 40, 32)
    with emulate(processors=None) as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        check_attention(target, *cases.qkv(rng, shape, "float16"))
    assert machine.launches[0].blocks == 40


def test_a_long_float32_result_stays_accurate_in_one_block(gpu, rng):
    """In one segment it would be off by 2e-5."""
    with mock.patch.object(forward, "count_key_splits", return_value=1):
        check_attention(gpu.target, *cases.qkv(rng, Shape((), 1, 1, 16, 2**19, 16)))


def lopsided(length):
    """Terms of which one running float32 sum would keep only the first."""
    terms = np.full(length, 2.0**-25, np.float32)
    terms[0], terms[1:SEGMENT] = 1, 0
    return terms[:, None]


def test_a_long_float32_dq_is_summed_in_segments(gpu, rng):
    dout, q, k, v = cases.backward_inputs(rng, Shape((), 2, 1, 3, 3 * SEGMENT + 9, 30))
    q[...], k[...], v[...] = 0, lopsided(k.shape[-2]), 0  # dlse alone makes dq.
    options = {"key_range": (0, np.full(3, 3 * SEGMENT + 5)), "dlse": np.ones((2, 3))}
    check_backward(gpu.target, dout, q, k, v, **options)


@pytest.mark.parametrize(("heads", "cache"), [(1, "f4"), (2, "f4"), (1, "f8")])
def test_long_float32_dk_and_dv_are_summed_in_segments(gpu, rng, heads, cache):
    shape = Shape((), heads, 1, 3 * SEGMENT + 9, 3, 30)
    dout, q, k, v = cases.backward_inputs(rng, shape)
    q[...], k[...], dout[...] = 1, 0, lopsided(shape.q_len)
    check_backward(gpu.target, dout, q, k.astype(cache), v.astype(cache))
    assert gpu.launched("sum_splits") == (heads > 1)


@pytest.mark.parametrize("splits", [1, 2])
def test_float32_segments_follow_a_rising_row_max(gpu, rng, splits):
    """Some rows see nothing in the first segment. The result is a strided view."""
    q, k, v = cases.qkv(rng, Shape((1,), 2, 1, 3, 5 * SEGMENT + 9, 30))
    q[..., 0], k[..., 0] = 1, np.arange(k.shape[-2]) // (SEGMENT - 99) * 13
    options = {
        "key_range": ([[0, SEGMENT + 50, 3 * SEGMENT]], None),
        "sinks": [1.0, 20.0],
    }
    out = gpu.target.put(np.zeros((1, 2, 3, 60), np.float32))[..., ::-2]
    with mock.patch.object(forward, "count_key_splits", return_value=splits):
        expected, _ = check_attention(gpu.target, q, k, v, **options)
        pk.attention(*map(gpu.target.put, (q, k, v)), **options, out=out)
    assert_same(gpu.target.get(out), expected)


def test_sparse_decode_in_splits(gpu, rng):
    shape = Shape((1,), 4, 1, 2, 300, 32)
    inputs, indices = cases.qkv(rng, shape, "float16"), cases.key_lists(rng, shape, 700)
    indices[0, 0, 0, :400] = -1
    check_sparse(gpu.target, *inputs, indices, sinks=cases.normal(rng, 4))
    assert gpu.launched("merge_splits")
    indices[0, 0, 0, 5] = shape.kv_len
    out, lse = gpu.target.run(pk.sparse_attention, *inputs, indices, return_lse=True)
    assert np.isnan(out[:, :, 0]).all()
    assert np.isnan(lse[:, :, 0]).all()
    assert np.isfinite(out[:, :, 1]).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_grouped_heads_split_over_blocks(gpu, rng, dtype):
    inputs = cases.backward_inputs(rng, Shape((1,), 6, 1, 70, 40, 30), dtype)
    check_backward(gpu.target, *inputs, causal=True)
    assert gpu.launched("sum_splits")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("by", ["ranges", "mask"])
def test_nan_in_gaps_inside_tiles(gpu, rng, dtype, by):
    """Unseen keys lie between seen ones, and idle queries between busy ones."""
    shape = with_dim(32)
    starts = np.arange(shape.q_len)[None] // 10 * 14
    stops = np.where(np.arange(shape.q_len) % 7 == 3, starts, starts + 9)
    keys = np.arange(shape.kv_len)
    seen = (starts[0, :, None] <= keys) & (keys < stops[0, :, None])
    options = {"mask": seen} if by == "mask" else {"key_range": (starts, stops)}
    options["sinks"] = cases.normal(rng, shape.q_heads)
    dout, q, k, v = inputs = cases.backward_inputs(rng, shape, dtype)

    def results():
        forward = gpu.target.run(pk.attention, q, k, v, return_lse=True, **options)
        return *forward, *gradients(gpu.target, *inputs, **options)

    check_both_passes(gpu, inputs, **options)
    clean = results()
    k[:, :, ~seen.any(0)], v[:, :, ~seen.any(0)] = np.nan, np.inf
    q[:, :, ~seen.any(1)], dout[:, :, ~seen.any(1)] = np.inf, np.nan
    for actual, expected in zip(results(), clean, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("rise", [1, 8, -8])
def test_scores_that_keep_rising_or_falling(gpu, rng, dtype, rise):
    """row_max lags behind the true maximum, and must catch up in time."""
    q, k, _ = cases.indexer_inputs(rng, with_dim(32), dtype)  # Products are exact.
    q[..., 0], k[..., 0] = 1, np.arange(k.shape[-2]) * rise
    check_attention(gpu.target, q, k, cases.normal(rng, k.shape, dtype), scale=1 / 16)


@pytest.mark.parametrize("group", [1, 9, 64, 72])
def test_indexer_groups(gpu, rng, group):
    shape = Shape((1,), 2 * group, 2, 35, 150, 32)
    check_indexer(
        gpu.target, *cases.indexer_inputs(rng, shape, "float16"), 20, causal=True
    )


def test_indexer_padding_spares_an_infinite_key(gpu):
    q, k = np.ones((1, 3, 1, 32), np.float16), np.ones((1, 1, 4, 32), np.float16)
    k[0, 0, 2, 0] = np.inf
    _, scores = check_indexer(gpu.target, q, k, np.ones((1, 3, 1), np.float32), 2)
    assert scores[0, 0, 0].tolist() == [np.inf, 96]


@pytest.mark.parametrize("rows", [1, 7, 50])
@pytest.mark.parametrize("option", ["negative-offset", "query-ranges"])
def test_indexer_in_chunks(gpu, rng, rows, option):
    shape = Shape((3,), 4, 2, 20, 140, 32)
    options = cases.range_options(rng, shape)[option]
    with mock.patch.object(indexer, "WORKSPACE_BYTES", rows * 16 * 4):
        check_indexer(
            gpu.target, *cases.indexer_inputs(rng, shape, "float16"), 5, **options
        )
    assert sum("top_k" in name for name in gpu.names) > 1


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("top_k", [2048, 2049, 4500, 6000])
def test_top_k_in_rounds_with_many_ties(gpu, rng, dtype, top_k):
    inputs = cases.indexer_inputs(rng, Shape((1,), 1, 1, 2, 5000, 4), dtype)
    check_indexer(gpu.target, *inputs, top_k)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize(("dim", "rotary_dim"), [(128, 128), (72, 32), (1104, 1088)])
def test_rope_in_batches_and_passes(gpu, rng, dtype, across_heads, dim, rotary_dim):
    q, k = (cases.normal(rng, (2, heads, 3, dim), dtype) for heads in (37, 5))
    weights = [
        cases.normal(rng, dim * (x.shape[1] if across_heads else 1)) for x in (q, k)
    ]
    tables = cases.tables(rng, (3, rotary_dim // 2))
    check_qk_norm_rope(gpu.target, q, k, *weights, *tables, rotary_dim=rotary_dim)
    check_rope(gpu.target, q, *tables, rotary_dim=rotary_dim, interleaved=across_heads)
    assert not gpu.launched(", 1, "), "these rows suit 16-byte accesses"


@pytest.mark.parametrize("dim", [16, 32, 64, 128, 256])
def test_rope_has_no_more_lanes_than_runs_of_16_bytes(rng, dim):
    """Each token has its own position, and a warp's tokens span batch rows."""
    q, k = cases.normal(rng, (2, 64, 1, 3, dim), "bfloat16")
    others = *cases.normal(rng, (2, dim)), *cases.tables(rng, (9, dim // 2))
    with emulate() as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        check_qk_norm_rope(target, q, k, *others, positions=rng.integers(0, 9, (64, 3)))
    (launch,) = machine.launches
    assert launch.blocks * launch.threads * 16 == q.nbytes + k.nbytes


@pytest.mark.parametrize(("dim", "tokens"), [(64, 515), (272, 130)])
def test_rope_in_place_with_one_warp_for_many_heads(gpu, rng, dim, tokens):
    """With this many tokens, a warp takes batch after batch if its heads allow."""
    q, k = (cases.normal(rng, (1, heads, tokens, dim), "bfloat16") for heads in (19, 9))
    others = *cases.normal(rng, (2, dim)), *cases.tables(rng, (tokens, dim // 2))
    expected = check_qk_norm_rope(gpu.target, q, k, *others)
    q, k = map(gpu.target.put, (q, k))
    pk.qk_norm_rope(q, k, *others, out=(q, k), backend="cupy")
    for actual, wanted in zip((q, k), expected, strict=True):
        assert_same(gpu.target.get(actual), wanted)


def test_q_and_k_of_any_kind_share_one_launch(gpu, rng):
    """They differ in dtype, alignment and the kind of norm."""
    q = cases.normal(rng, (2, 11, 5, 64), "float16")
    k = cases.normal(rng, (2, 3, 5, 64), "float64")[..., ::-1]
    weights = cases.normal(rng, 64), cases.normal(rng, 3 * 64)
    tables = cases.tables(rng, (5, 20))
    check_qk_norm_rope(
        gpu.target, q, k, *weights, *tables, rotary_dim=40, interleaved=True
    )
    assert gpu.names == [
        "rope<TokenHeads<float16, 8, true, kEachHead>, "
        "TokenHeads<float64, 1, true, kAcrossHeads>>"
    ]


def test_past_65535_batch_rows(gpu, rng):
    batch = 2**16 + 1
    x = cases.normal(rng, (batch, 1, 1, 8), "float16")
    check_rope(gpu.target, x, *cases.tables(rng, (1, 4)))
    # Only the last rows have a key, to spare the emulator.
    stops = (np.arange(batch)[:, None] > batch - 4).astype(np.int32)
    check_attention(gpu.target, x, x, x, key_range=(0, stops))


def run_everything(put, rng):
    """Call each operation on several ragged tiles, with arrays laid out by `put`."""
    shape = Shape((2,), 4, 2, 70, 150, 32)
    dout, q, k, v = map(put, cases.backward_inputs(rng, shape, "float16"))
    options = {"mask": put(rng.random((*shape.lse, 150)) < 0.9), "causal": True}
    cos, sin = cases.tables(rng, (70, 16))
    weight = cases.normal(rng, 32)
    out, lse = pk.attention(
        q, k, v, return_lse=True, out=put(np.zeros(q.shape, q.dtype)), **options
    )
    indices = pk.lightning_indexer(q, k, dout[..., 0], 40, causal=True)
    sparse = pk.sparse_attention(q, k, v, indices, return_lse=True)
    blocks = {"indices": rng.integers(-1, 10, (2, 2, 5, 3)), "block_size": (16, 16)}
    block_out, block_lse = pk.sparse_attention(q, k, v, return_lse=True, **blocks)
    results = (
        *(out, lse, indices, pk.attention(q[:, :, :1], k, v)),
        *pk.attention_backward(dout, q, k, v, out, lse, **options),
        *(*sparse, *pk.sparse_attention_backward(dout, q, k, v, indices, *sparse)),
        *pk.sparse_attention_backward(
            dout, q, k, v, out=block_out, lse=block_lse, **blocks
        ),
        *pk.qk_norm_rope(q, dout, weight, weight, cos, sin, out=(q, dout)),
    )
    return [result.get() for result in results]


@pytest.fixture(scope="module")
def usual_results():
    with emulate() as machine:
        return run_everything(machine.put, np.random.default_rng(0))


@pytest.mark.parametrize("order", ORDERS)
def test_the_order_of_threads_changes_no_bit(usual_results, rng, order):
    with emulate() as machine:
        machine.order = order
        results = run_everything(machine.put, rng)
    for actual, expected in zip(results, usual_results, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_2_to_the_32(usual_results, rng, axis):
    """One axis has a huge stride. Only the pages in use take memory."""

    def spread(array):
        compact = np.moveaxis(array, axis, 0)
        stride = 2**32 // (len(compact) - 1) // 16 * 16 + 16
        size = stride * (len(compact) - 1) + compact[0].size
        flat = machine.untouched((size,), array.dtype)
        strides = stride * array.itemsize, *compact[0].copy().strides
        view = np.lib.stride_tricks.as_strided(flat, compact.shape, strides, subok=True)
        view[...] = compact
        return np.moveaxis(view, 0, axis)

    with emulate() as machine:
        results = run_everything(spread, rng)
    for actual, expected in zip(results, usual_results, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"causal": True}, 0.6),
        ({"window": (63, 0)}, 0.25),
        (
            {
                "key_range": tuple(
                    np.arange(1024)[None] // 128 * 128 + n for n in (0, 128)
                )
            },
            0.13,
        ),
    ],
    ids=["causal", "window", "packed"],
)
def test_work_follows_the_keys_in_range(rng, options, most):
    inputs = cases.backward_inputs(rng, Shape((1,), 1, 1, 1024, 1024, 32), "float16")

    def work(**options):
        before = build.counter("mma_count")
        gradients(target, *inputs, **options)
        return build.counter("mma_count") - before

    with emulate() as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        whole = 9 * 1024 * 1024 * 32 // (16 * 8 * 16)  # nine products
        assert 0.05 * whole < work(**options) <= most * whole
