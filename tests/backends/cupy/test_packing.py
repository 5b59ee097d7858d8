"""Packed requests: each sequence has blocks of its own, which walk only its keys."""

from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern_cupy.launch import packing
from tests.backends.cupy.emulator import ORDERS, emulate
from tests.backends.cupy.emulator.counting import products_of_each_block
from tests.support import caches, cases
from tests.support.cases import Shape
from tests.support.checks import check_attention, check_indexer
from tests.support.targets import Target

DIM, ROOM = 32, 1024  # Each request has room for this many keys.
MMA = 16 * 8 * 16


def requests(q_lens, k_lens, q_heads=4):
    ends, rooms = np.cumsum([0, *q_lens]), np.arange(len(q_lens) + 1) * ROOM
    ranges = pk.packed_key_range(ends, rooms, causal=True, k_lengths=k_lens)
    return Shape((), q_heads, 1, int(ends[-1]), int(rooms[-1]), DIM), ranges


def attend(rng, shape, ranges, stored, **options):
    q, k, v = cases.qkv(rng, shape, "float16")
    if stored:
        k, v, cache = caches.paged(rng, shape, 16, stored).arguments()
        options |= cache
    return products_of_each_block(check_attention, q, k, v, key_range=ranges, **options)


@pytest.mark.parametrize("stored", [None, "float16", "int8"])
def test_a_prompt_beside_steps_makes_only_their_own_products(rng, stored):
    """One warp's rows for each step, and a triangle of tiles for the prompt."""
    steps = [64, 640, 128, 256, 192, 64, 320, 448]
    shape, ranges = requests([1] * 8 + [120], [*steps, 512])
    blocks = attend(rng, shape, ranges, stored)

    def products(rows, keys):
        return 2 * rows * -(-keys // 64) * 64 * DIM // MMA

    prompt = [products(96, 416), *(products(128, keys) for keys in (448, 480, 512))]
    assert sorted(blocks) == sorted([products(32, keys) for keys in steps] + prompt)


@pytest.mark.parametrize("stored", [None, "int8"])
def test_steps_fill_the_gpu_as_a_batch_of_them_does(rng, stored):
    """On 16 multiprocessors, eight sequences are too few, so their keys are split."""
    shape, ranges = requests([1] * 8, [ROOM] * 8)
    blocks = attend(rng, shape, ranges, stored, processors=16)
    assert 2 * 16 <= len(blocks) <= 4 * 16
    assert sum(blocks) == 8 * 2 * 16 * ROOM * DIM // MMA
    assert max(blocks) <= sum(blocks) / 32


def test_offsets_with_a_window_part_sequences_too(rng):
    shape, _ = requests([1] * 8, [ROOM] * 8)
    options = {"q_offset": np.arange(1, 9) * (ROOM - 1), "window": (127, 0)}
    blocks = attend(rng, shape, None, None, **options)
    assert blocks == [2 * 16 * 128 * DIM // MMA] * 8


def test_the_indexer_scores_only_each_sequences_own_keys(rng):
    q_lens, k_lens = [1, 1, 64, 1], [128, 640, 512, 256]
    shape, ranges = requests(q_lens, k_lens, q_heads=64)
    k, _, options = caches.paged(rng, shape, 16, "int8", whole=True).arguments()
    del options["v_scale"]
    q, _, weights = cases.indexer_inputs(rng, shape, "float16")
    blocks = products_of_each_block(
        check_indexer, q, k, weights, 9, key_range=ranges, **options
    )
    assert sum(blocks) == np.dot(q_lens, k_lens) * 64 * DIM // MMA
    assert len(blocks) >= sum(k_lens) // 128


@pytest.mark.parametrize("group", [1, 3, 200])
@pytest.mark.parametrize("spare", [1, 7, 512])
def test_any_ranges_on_any_number_of_blocks(gpu, rng, group, spare):
    """In a batch, out of order and often empty; a thread may plan several queries."""
    shape = Shape((2,), group, 1, 1100 // group, 1200, DIM)
    starts = rng.integers(0, 1200, (2, shape.q_len)) // [[40], [600]] * [[4], [600]]
    stops = starts + rng.integers(-2, 9, starts.shape)
    with mock.patch.object(packing, "SPARE_TILES", spare):
        inputs = cases.qkv(rng, shape, "float16")
        check_attention(gpu.target, *inputs, key_range=(starts, stops))
    assert gpu.launched("plan_tiles")


@pytest.mark.parametrize("stored", [None, "float16", "int8"])
def test_more_sequences_than_blocks_make_only_their_own_products(rng, stored):
    """A shared tile would also walk the unused room between two sequences."""
    k_lens = 64 * rng.integers(1, 4, 24)
    shape, ranges = requests([1] * 24, k_lens)
    with mock.patch.object(packing, "SPARE_TILES", 3):
        blocks = attend(rng, shape, ranges, stored, processors=1)
    own = 2 * 32 * k_lens[::-1] * DIM // MMA
    assert len(blocks) < 24 / 2
    assert blocks == [own[i :: len(blocks)].sum() for i in range(len(blocks))]


def test_packed_prompts_without_a_cache_make_only_their_own_products(rng):
    """As in training, and more of them than the grid has tiles to spare."""
    count, uncut = packing.SPARE_TILES + 88, 38
    shape = Shape((), 4, 1, 2 * count, 2 * count, DIM)
    ranges = pk.packed_key_range(2 * np.arange(count + 1), causal=True)
    blocks = attend(rng, shape, ranges, None)
    assert len(blocks) == uncut + packing.SPARE_TILES
    assert sum(blocks) == count * 2 * 32 * 64 * DIM // MMA


def test_packed_prompts_with_the_options_of_training(gpu, rng):
    shape, ends = Shape((1,), 3, 1, 100, 100, DIM), np.array([0, 7, 30, 31, 77, 100])
    options = cases.attention_options(rng, shape)["training"]
    options["key_range"] = tuple(x[None] for x in pk.packed_key_range(ends))
    with mock.patch.object(packing, "SPARE_TILES", 1):
        check_attention(gpu.target, *cases.qkv(rng, shape, "float16"), **options)
    assert gpu.launched("kTraining, kPacked")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("stored", [None, "float16", "int8"])
def test_a_blocks_tiles_follow_each_other_in_any_order_of_warps(rng, stored, order):
    shape, ranges = requests([30] * 8, [100] * 8)
    q, k, v = cases.qkv(rng, shape, "float16")
    options = {}
    if stored:
        k, v, options = caches.paged(rng, shape, 16, stored).arguments()
    with emulate() as machine, mock.patch.object(packing, "SPARE_TILES", 1):
        machine.order = order
        target = Target("emulated", "cupy", machine.put, np.asarray)
        check_attention(target, q, k, v, key_range=ranges, **options)


def test_padding_alone_needs_no_plan(gpu, rng):
    shape, ranges = Shape((2,), 4, 1, 100, 100, DIM), ([[3], [0]], [[30], [100]])
    check_attention(gpu.target, *cases.qkv(rng, shape, "float16"), key_range=ranges)
    assert len(gpu.names) == 1
