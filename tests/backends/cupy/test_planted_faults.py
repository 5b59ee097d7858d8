"""Faults planted in the shipped source must not get past the emulator."""

import re

import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.emulator import ORDERS, KernelFaultError, emulate


def attend(order, old="", new=""):
    """Run attention over several ragged tiles, with one piece of source replaced."""

    def edit(source):
        pattern = r"\s*".join(map(re.escape, old.split()))
        edited, count = re.subn(pattern, lambda _: new, source, count=1)
        assert count == 1, f"the source no longer has {old}"
        return edited

    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 4, 200, 32)).astype(np.float16)
    with emulate() as machine:
        machine.order, machine.edit = order, edit
        arrays = [machine.put(x) for x in (q, k, v)]
        return pk.attention(*arrays, backend="cupy").get()


@pytest.fixture(scope="module")
def expected():
    results = [attend(order) for order in ORDERS]
    assert np.isfinite(results[0]).all()
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    return results[0]


LAST_STEP = """
    add_weighted_rows(sums, logits, {});
  }}
  if (long_sum.step()) {{
    long_sum.save(sums, destination(), softmax.rescale());
    softmax.save();
  }}"""

RACES = {
    "no barrier after a load": (  # The one before it spares the rows' addresses.
        "fetch(source_.span.start, 0); await_tiles();",
        "__syncthreads(); fetch(source_.span.start, 0); ptx::wait_for_copies();",
    ),
    "no barrier before a tile is overwritten": (
        LAST_STEP.format("stream.v()") + " stream.advance(first);",
        "auto& v = stream.v(); stream.advance(first);" + LAST_STEP.format("v"),
    ),
    "no wait": (
        "span.start, 0); await_tiles();",
        "span.start, 0); __syncthreads();",
    ),
    "no warp barrier": ("__syncwarp(); const Row row", "const Row row"),
    "shared memory never written": (
        "load_tile<kThreads>(shared.q, job.q, 0, shape.head_dim, queries);",
        "",
    ),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", RACES)
def test_a_race_changes_the_result(expected, fault, order):
    result = attend(order, *RACES[fault])
    assert not np.allclose(result, expected, atol=0.01)


FAULTS = {
    "a read past the last key": (
        "r < tokens.stop - tokens.start",
        "r <= tokens.stop - tokens.start",
        "out of bounds",
    ),
    "a ragged tile taken for a whole one": (
        "usable ? Tiles::kStep : kLongest",
        "usable ? 1 : kLongest",
        "out of bounds",
    ),
    "a write past the last query": (
        "row.present && column < kColumns",
        "column < kColumns",
        "out of bounds",
    ),
    "an overrun of shared memory": (
        "shared.keys_of_row[r] =",
        "shared.keys_of_row[r + 16] =",
        "out of bounds",
    ),
    "a misaligned vector": (
        "store(row + column * int64(sizeof(T)), run);",
        "store(row + (column | 1) * int64(sizeof(T)), run);",
        "misaligned",
    ),
    "a warp that skips a barrier": (
        "advance(int) { await_tiles();",
        "advance(int) { if (warp_id()) await_tiles();",
        "different barriers|never waited",
    ),
    "a vote by part of a warp": (
        "if (__any_sync(kAllLanes, outgrown))",
        "if (lane_id() && __any_sync(kAllLanes, outgrown))",
        "lanes wait at different places",
    ),
    "rows without padding": ("[kWidth + kChunk]", "[kWidth]", "bank conflict"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_the_launch(expected, fault):
    old, new, message = FAULTS[fault]
    with pytest.raises(KernelFaultError, match=message):
        attend("shuffled", old, new)
    np.testing.assert_array_equal(attend("shuffled"), expected)
