"""Biases, ALiBi, dropout and large scores, where the shared suite cannot look."""

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import Origin
from portakern._contract.fields import form_of, replace
from portakern_cupy import OPERATIONS
from tests.backends.cupy.emulator import ORDERS, build, emulate
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import SMALL, Shape, backward_inputs, normal
from tests.support.checks import check_attention, check_backward, gradients
from tests.support.spies import spy_on
from tests.support.targets import Target

TILES = Shape((2,), 2, 1, 70, 150, 32)
DROPOUT = {"dropout": 0.3, "seed": 2**40 + 3}


def rerun(call, **changes):
    """Give the back end a call that no public function makes by itself."""
    call = replace(call, **changes)
    return OPERATIONS[call.name].prepare(form_of(call))(call)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_option_in_split_decode(gpu, rng, dtype):
    shape = Shape((1,), 6, 1, 2, 1500, 32)
    options = cases.attention_options(rng, shape)["training"]
    options |= {"window": None, "q_offset": np.array([1400]), "key_range": (5, None)}
    check_attention(gpu.target, *cases.qkv(rng, shape, dtype), **options)
    assert gpu.launched("merge_splits")


@pytest.mark.parametrize("size", [(1, 2, 1, 150), (2, 1, 70, 1), (1, 1, 1, 1)], ids=str)
def test_dbias_summed_over_tiles_of_one_axis_or_both(gpu, rng, size):
    """Values are wider than keys, and both wider than the dbias kernel's tiles."""
    shape = TILES._replace(dim=20, value_dim=53)
    options = {"bias": normal(rng, size), "dlse": normal(rng, shape.lse), **DROPOUT}
    check_backward(gpu.target, *backward_inputs(rng, shape), causal=True, **options)


def test_a_long_dbias_is_summed_in_segments(gpu, rng):
    """The emulator sums in segments of 4 terms, as thousands would take too long."""
    if gpu.target.slow:
        batch, gpu.cupy.edit = 50, lambda x: x.replace("n < kSegmentTerms", "n < 4")
    else:
        batch = 50_000
    inputs = backward_inputs(rng, Shape((batch,), 1, 1, 20, 5, 8))
    check_backward(gpu.target, *inputs, bias=normal(rng, (20, 5)))
    assert gpu.launched("sum_splits")


def test_dmask_is_the_dbias_of_the_same_numbers(gpu, rng):
    inputs, mask = backward_inputs(rng), cases.float_mask(rng, (1, 4, 37, 53))
    bias = np.where(mask == np.finfo(np.float32).min, -np.inf, mask)
    with spy_on("cupy") as calls:
        *_, dbias = check_backward(gpu.target, *inputs, bias=bias, softcap=3.0)
    place = gpu.target.put(np.full(mask.shape, np.nan, np.float32))
    changes = {"bias": None, "return_dbias": False, "mask": gpu.target.put(mask)}
    *_, dmask = rerun(calls[-1], **changes, return_dmask=True, dbias_out=place)
    assert dmask is place
    assert_same(gpu.target.get(dmask), dbias)


@pytest.mark.parametrize("first_key", [16, 21])
def test_dropout_and_alibi_count_from_the_origin(gpu, rng, first_key):
    """A part's tiles of keys may begin inside a group of draws."""
    dout, q, k, v = backward_inputs(rng, SMALL)
    dout[:, :, :7] = 0
    slopes = cases.alibi_slopes(4)
    options = {"key_range": (first_key, None), "q_offset": 9, "alibi_slopes": slopes}
    with spy_on("cupy") as calls:
        whole = check_backward(gpu.target, dout, q, k, v, **options, **DROPOUT)
    call, queries, keys = calls[-1], np.s_[:, 2:, 7:], np.s_[:, 1:, first_key:]
    parts = {x: getattr(call, x)[queries] for x in ("q", "dout", "result", "lse")}
    parts |= {"k": call.kv.k[keys], "v": call.kv.v[keys]}
    parts |= {"alibi_slopes": call.scoring.alibi_slopes[2:]}
    found = rerun(call, **parts, **Origin(2, 7, first_key)._asdict())
    limit = 3 * tolerance(gpu.target, "float32")
    for actual, wanted, part in zip(found, whole, (queries, keys, keys), strict=True):
        assert_rows_close(gpu.target.get(actual), wanted[part], limit, floor=0.01)


@pytest.mark.parametrize("as_array", [False, True])
def test_alibi_where_float32_cannot_tell_neighbours_apart(gpu, rng, as_array):
    q, k, v = cases.qkv(rng, Shape((1,), 2, 1, 20, 1, 8))
    options = {"alibi_slopes": np.float32([0.7, 0.01]), "window": (30, 2)}

    def lse_at(offset):
        keys = [np.broadcast_to(x, (1, 1, offset + 40, 8)) for x in (k, v)]
        place = {"q_offset": np.array([offset]) if as_array else offset}
        return gpu.target.run(
            pk.attention, q, *keys, return_lse=True, **place, **options
        )[1]

    assert_same(lse_at(2**25 + 1), lse_at(41))


def test_alibi_from_beyond_32_bits(gpu, rng):
    q, k, v = cases.qkv(rng, Shape((2,), 2, 1, 20, 9, 8), "float64")
    offsets, slopes = np.array([2**32 + 5, 5 - 2**32]), np.array([2.0**-30, 2.0**-27])
    check_attention(gpu.target, q, k, v, q_offset=offsets, alibi_slopes=slopes)


def test_a_float64_bias_saturates_upwards_too(gpu, rng):
    q, k, v = cases.qkv(rng, SMALL._replace(kv_heads=4))
    bias = np.where(np.arange(53) == 7, 1e300, -1e300)
    out = gpu.target.run(pk.attention, q, k, v, bias=bias)
    assert_same(out, np.broadcast_to(v[:, :, 7:8], out.shape))


def test_a_filled_row_changes_no_bit_of_another_head(gpu, rng):
    inputs = backward_inputs(rng, TILES._replace(kv_heads=2))
    bias = normal(rng, (*TILES.lse, TILES.kv_len))
    before = gradients(gpu.target, *inputs, bias=bias, return_dbias=True)
    bias[:, 0, 3] = -1e9
    after = gradients(gpu.target, *inputs, bias=bias, return_dbias=True)
    for actual, expected in zip(after, before, strict=True):
        assert_same(actual[:, 1], expected[:, 1])
    assert_same(after[0][:, 0, 4:], before[0][:, 0, 4:])


def test_lse_is_refined_where_blocks_share_the_columns(gpu, rng):
    shape = Shape((1,), 2, 1, 20, 70, 600, 300)
    dout, q, k, v = backward_inputs(rng, shape, "float16")
    q[..., 8:] = k[..., :8] = 0
    q[..., 0], k[..., 0] = 2048, 4096
    dv = gradients(gpu.target, dout, q, k, v, scale=1.0)[2]
    expected = oracle.attention_backward(dout, q, k, v, scale=1.0)[2]
    assert_rows_close(dv, expected, 3 * tolerance(gpu.target, "float16"))


def test_the_order_of_threads_changes_no_bit(rng):
    inputs = backward_inputs(rng, TILES, "float16")
    bias = normal(rng, (1, 1, 70, 150))
    bias[..., 5, :] = -1e9
    options = {"bias": bias, "alibi_slopes": cases.alibi_slopes(2), **DROPOUT}
    results = []
    with emulate() as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        for machine.order in ORDERS:
            results.append(gradients(target, *inputs, return_dbias=True, **options))
    assert np.isfinite(results[0][3]).all()
    for other in results[1:]:
        for actual, expected in zip(other, results[0], strict=True):
            assert_same(actual, expected)


def test_only_the_products_that_are_needed_are_made(rng):
    inputs = backward_inputs(rng, Shape((1,), 1, 1, 256, 256, 32), "float16")
    bias = np.zeros((256, 256), np.float32)

    def products(**options):
        before = build.counter("mma_count")
        gradients(target, *inputs, bias=bias, **options)
        return (build.counter("mma_count") - before) / (256 * 256 * 32 / (16 * 8 * 16))

    with emulate() as machine:
        target = Target("emulated", "cupy", machine.put, np.asarray)
        assert products() == 9
        assert products(return_dbias=True) == 11
        packed = tuple(np.arange(256)[None] // 64 * 64 + n for n in (0, 64))
        assert products(return_dbias=True, key_range=packed) == 11 / 4
        bias[9] = -1e9  # One block of four passes over its keys twice.
        assert products() == 9 + 2 / 4
