"""Dense kernels skip the tiles in which a mask hides every key, and no others."""

import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.emulator.counting import products_of_each_block
from tests.support import caches, cases
from tests.support.cases import Shape
from tests.support.checks import check_attention, check_backward

LONG = Shape((2,), 4, 2, 70, 1100, 32)  # A vote covers 512 keys or queries.


def scattered(rng, shape):
    """A mask that shows a few lone keys, with its first and its last."""
    mask = rng.random(shape) < 12 / np.prod(shape)
    mask.flat[0] = mask.flat[-1] = True
    return mask


@pytest.mark.parametrize(
    ("kernel", "floats"),
    [
        ("attention<", False),
        ("attention<", True),
        ("attention_dq", False),
        ("attention_dkdv", False),
        ("attention_dbias", False),
    ],
)
def test_empty_tiles_cost_no_products(rng, kernel, floats):
    inputs = cases.backward_inputs(rng, Shape((1,), 1, 1, 384, 384, 32), "float16")
    options = {"bias": cases.normal(rng, 384)} if kernel == "attention_dbias" else {}

    def products(blocks):
        mask = np.kron(blocks, np.ones((192, 192))) > 0  # Any tile divides these.
        if floats:
            mask = np.where(mask, 0, [-np.inf, np.finfo(np.float32).min] * 192)
            mask = mask.astype(np.float32)
        return sum(
            products_of_each_block(
                check_backward, *inputs, mask=mask, only=kernel, processors=4, **options
            )
        )

    assert products([[0, 1], [0, 0]]) * 4 == products([[1, 1], [1, 1]]) > 0


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        (LONG, (2, 4, 70, 1100)),
        (LONG, (2, 1, 1, 1100)),
        (LONG._replace(q_len=600, kv_len=100), (600, 100)),
        (LONG._replace(q_len=600, kv_len=100), (1, 4, 600, 1)),
    ],
    ids=str,
)
def test_no_visible_key_is_skipped(gpu, rng, shape, sizes):
    dout, *inputs = cases.backward_inputs(rng, shape, "float16")
    options = {"mask": scattered(rng, sizes), "key_range": (5, None)}
    check_attention(gpu.target, *inputs, **options)
    check_backward(gpu.target, dout, *inputs, **options)
    assert gpu.launched("find_live_cells")


def test_a_tile_after_a_gap_ends_with_its_split(gpu, rng):
    """The visible keys begin inside a tile, and go on past where a split ends."""
    inputs = cases.qkv(rng, Shape((1,), 4, 1, 1, 1024, 32), "float16")
    check_attention(gpu.target, *inputs, mask=(np.arange(1024) + 16) % 128 < 32)
    assert gpu.launched("merge_splits")


def test_a_coarse_lse_is_refined_over_the_same_tiles(gpu, rng):
    dout, q, k, v = cases.backward_inputs(rng, LONG, "float16")
    q[...], k[..., 0], q[..., 0] = 0, 2048, 4096
    mask = np.arange(1100) % 400 // 10 == 20
    check_backward(gpu.target, dout, q, k, v, mask=mask, scale=1.0)


def test_pages_and_splits_skip_too(rng):
    shape = LONG._replace(batch=(1,), q_len=1)
    k, v, options = caches.paged(rng, shape, 10, "int8").arguments()
    q = cases.normal(rng, shape.arrays()[1], "float16")
    few, every = (
        sum(products_of_each_block(check_attention, q, k, v, mask=mask, **options))
        for mask in (np.arange(1100) % 300 == 299, np.ones(1100, bool))
    )
    assert 0 < 4 * few < every


def test_a_mask_that_a_window_leaves_mostly_unread_is_not_summarised():
    with emulate("H100", processors=None) as machine:
        machine.dry = True
        x = machine.untouched((1, 1, 2**15, 32), np.float16)
        mask = machine.untouched((2**15, 2**15), bool)
        pk.attention(x, x, x, mask=mask, window=(127, 0))
        assert machine.kernels() == ["attention"]
