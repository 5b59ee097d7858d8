"""The longest causal blocks start first across heads, and few heads run at once."""

import heapq
import itertools

import numpy as np
import pytest

from portakern_cupy.runtime.source import read_source
from tests.backends.cupy.emulator import build, memory
from tests.backends.cupy.emulator.counting import products_of_each_block
from tests.support import cases
from tests.support.cases import Shape
from tests.support.checks import check_backward

PROBE = """
struct ProbeJob {
  BlockPlace* places;
  int slices, tiles, splits, kv_heads, batch, uneven;
};

__global__ void probe(const ProbeJob job) {
  Shape shape = {job.kv_heads};
  shape.batch = job.batch;
  job.places[blockIdx.x] = {shape, job.slices, job.tiles, job.splits, job.uneven != 0};
}
"""
H100_WAVE = 2 * 132


def places(*sizes, uneven=True):
    """List each block's slice, rank, split, key head and batch row."""
    found = memory.empty((np.prod(sizes), 5), np.int32)
    job = np.uint64(found.ctypes.data).tobytes() + np.int32([*sizes, uneven]).tobytes()
    source = read_source("block_order.cuh") + PROBE
    build.launch(source, "probe", range(len(found)), 32, job, 0, "ascending")
    return found


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 7, 3), (2, 50, 3, 5, 1), (1, 64, 1, 8, 2), (3, 200, 1, 1, 2)]
)
def test_each_tile_has_one_block(sizes, uneven):
    found = sorted(map(tuple, places(*sizes, uneven=uneven)))
    assert found == list(itertools.product(*map(range, sizes)))


@pytest.mark.parametrize(
    ("tiles", "kv_heads", "batch"), [(128, 8, 1), (64, 8, 1), (16, 32, 3), (32, 11, 5)]
)
def test_an_h100_would_hardly_wait_for_the_last_causal_block(tiles, kv_heads, batch):
    def excess(uneven):
        """Each block takes the first free place, for a time in step with its keys."""
        lengths = tiles - places(1, tiles, 1, kv_heads, batch, uneven=uneven)[:, 1]
        free_at = [0] * H100_WAVE
        for length in lengths:
            heapq.heapreplace(free_at, free_at[0] + length)
        return max(free_at) / np.mean(free_at) - 1

    assert excess(uneven=True) < 0.05
    assert excess(uneven=False) > 0.1


def test_a_wave_of_long_prompts_reads_few_heads():
    heads = places(1, 128, 1, 30, 1)[:, 3]
    waves = np.lib.stride_tricks.sliding_window_view(heads, H100_WAVE)
    assert max(len(set(wave)) for wave in waves[::16]) == 8  # where two gangs meet


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("attention<", {"causal": True}),
        ("attention_dq<", {"causal": True, "q_offset": np.zeros(2, np.int32)}),
        ("attention_dkdv<", {"key_range": (0, np.arange(1, 257)[None])}),
    ],
)
def test_the_kernels_start_with_their_longest_blocks(rng, kernel, options):
    inputs = cases.backward_inputs(rng, Shape((2,), 2, 2, 256, 256, 32), "float16")
    blocks = products_of_each_block(check_backward, *inputs, only=kernel, **options)
    assert len(blocks) >= 8
    assert blocks[0] > blocks[-1]
    assert blocks == sorted(blocks, reverse=True)
