"""Sparse patterns: which kernels run, what they skip, and the inverted lists."""

import numpy as np
import pytest

import portakern as pk
from portakern_cupy.launch.listings import SORT_SEGMENT
from tests.backends.cupy.emulator import KernelFaultError, emulate
from tests.backends.cupy.emulator.counting import products_of_each_block
from tests.support import caches, cases
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape
from tests.support.checks import check_backward, check_sparse, gradients
from tests.support.targets import Target

# As in the shared suite, so that the emulator builds no more kernels.
WAYS = {
    "teams": (Shape((2,), 2, 2), (1, 1), "neighbor_dkdv"),
    "gathered": (Shape((1,), 64, 1, 9), (1, 1), "kGathered"),
    "blocked": (SMALL, (16, 16), "kBlocked"),
}
each_way = pytest.mark.parametrize(
    ("shape", "block_size", "kernel"), WAYS.values(), ids=WAYS
)


@each_way
def test_a_key_that_every_query_lists_is_shared_out(
    gpu, rng, shape, block_size, kernel
):
    """The last block is the crowded one, and it is short."""
    shape = shape._replace(q_len=shape.q_len * 4, kv_len=21)
    indices = cases.key_lists(rng, shape, 6, block_size=block_size)
    indices[..., 1:5] = (shape.kv_len - 1) // block_size[1]
    inputs = *cases.backward_inputs(rng, shape, "float16"), indices
    check_backward(gpu.target, *inputs, block_size=block_size, causal=True, q_offset=9)
    assert gpu.launched(kernel)
    assert gpu.launched("sum_pieces")


def test_no_block_takes_most_of_a_crowded_key(rng):
    shape = Shape((1,), 2, 1, 2048, 64)
    inputs = *cases.backward_inputs(rng, shape, "float16"), np.zeros((128, 1), np.int32)
    counts = products_of_each_block(
        check_backward, *inputs, only="sparse_dkdv", block_size=(16, 16)
    )
    assert max(counts) <= sum(counts) / 8


@pytest.mark.parametrize("kv_len", [255, 256, 70_000], ids=["1", "2", "3"])
def test_the_sort_in_passes_and_segments(gpu, rng, kv_len):
    """Weights are equal, so a key's dv counts the slots that name it."""
    q_len, slots = SORT_SEGMENT // 7, 16
    indices = rng.choice(
        [0, 1, kv_len - 1, *rng.integers(0, kv_len, 99)], (q_len, slots)
    )
    q, k = (np.zeros((1, n, 1), np.float32) for n in (q_len, kv_len))
    dout = np.arange(q_len, dtype=np.float32).reshape(q.shape)
    _, _, dv = gradients(gpu.target, dout * slots, q, k, k, indices)
    expected = np.bincount(indices.ravel(), dout.repeat(slots), kv_len)
    np.testing.assert_allclose(dv.ravel(), expected, rtol=1e-5)


def every_extreme(machine, rng, shape, block_size, dtype):
    """Return dq, for lists whose second slot is the first bad index, or an extreme."""
    limits, past = np.iinfo(dtype), -(-shape.kv_len // block_size[1])
    values = [past, limits.min, limits.max, limits.max // block_size[1], -2]
    values += [2**32, 1 - 2**32] * (dtype == "int64")
    indices = np.array([[0, x] for x in values], dtype)
    shape = shape._replace(q_len=len(values) * block_size[0])
    dout, *inputs = map(machine.put, (*cases.backward_inputs(rng, shape), indices))
    saved = pk.sparse_attention(*inputs, block_size=block_size, return_lse=True)
    dq, *_ = pk.sparse_attention_backward(dout, *inputs, *saved, block_size=block_size)
    return dq.get(), (indices[:, 1:] > 0).repeat(block_size[0], 0)


@each_way
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_index_leads_outside_an_array(rng, shape, block_size, kernel, dtype):
    with emulate() as machine:
        dq, bad = every_extreme(machine, rng, shape, block_size, dtype)
    assert any(kernel in launch.name for launch in machine.launches)
    assert (np.isnan(dq) == bad).all()


def test_the_guards_catch_a_kernel_that_trusts_the_indices(rng):
    old = "if (key == lists_.key_blocks) return {{not_a_number<S>()}, -1};"
    new = "if (key == lists_.key_blocks) return {{0}, key};"
    with emulate() as machine:
        machine.edit = lambda source: source.replace(old, new)
        with pytest.raises(KernelFaultError, match="out of bounds"):
            every_extreme(machine, rng, *WAYS["teams"][:2], "int32")


def test_blocks_cost_only_the_products_of_those_in_range(rng):
    """Unused slots and blocks in the future are skipped."""
    inputs = cases.backward_inputs(rng, SMALL._replace(q_len=64, kv_len=64), "float16")

    def products(indices, **options):
        options["block_size"] = 16, 16
        return sum(products_of_each_block(check_backward, *inputs, indices, **options))

    every = np.tile(np.arange(4), (4, 1))
    each = products(every) / 16
    assert products(every, causal=True) == products(np.tril(every + 1) - 1) == 10 * each


@pytest.mark.parametrize("block_size", [(16, 20), (16, 3)], ids=str)
def test_blocks_of_pages_of_8_bits(gpu, rng, block_size):
    k, v, options = caches.paged(rng, SMALL, 10, "int8", holes=0.1).arguments()
    q = cases.normal(rng, SMALL.arrays()[1], "float16")
    indices = cases.key_lists(rng, SMALL, 7, block_size=block_size)
    options |= {"block_size": block_size, "causal": True, "q_offset": 9}
    check_sparse(gpu.target, q, k, v, indices, sinks=cases.normal(rng, 4), **options)


def dry_step(shape, indices_shape, **options):
    """Return the backward pass's launches and workspace, on an H100."""
    with emulate("H100", processors=None) as machine:
        machine.dry = True
        x = machine.untouched(shape, np.float16)
        indices = machine.untouched(indices_shape, np.int32)
        saved = pk.sparse_attention(x, x, x, indices, return_lse=True, **options)
        del machine.allocations[:]
        results = pk.sparse_attention_backward(x, x, x, x, indices, *saved, **options)
        workspace = sum(machine.allocations) - sum(y.nbytes for y in results)
        return machine, workspace


def test_a_weather_grid_sorts_once_for_all_heads_and_needs_no_tile():
    tokens = 721 * 1440
    machine, workspace = dry_step((1, 4, tokens, 32), (tokens, 49))
    assert machine.kernels() == [
        *("neighbor_attention", "attention_delta", "neighbor_dq"),
        *("sort_listings", "scan_counts", "sort_listings") * 3,
        *("find_starts", "neighbor_dkdv", "sum_pieces"),
    ]
    assert workspace <= 26 * tokens * 49


def test_large_blocks_get_the_dense_tiles_and_little_workspace():
    shape = 1, 16, 32768, 128
    machine, workspace = dry_step(shape, (1, 16, 256, 32), block_size=(128, 128))
    assert machine.launches[0].name.startswith(
        "sparse_attention<Tiling<float16, 4, 32,"
    )
    assert workspace <= 1.25 * 2 * np.prod(shape)  # a little over the size of dk


def test_the_sums_of_a_crowded_key_do_not_depend_on_the_order_of_threads(rng):
    shape = Shape((1,), 2, 1, 200, 300)
    indices = cases.key_lists(rng, shape, 12)
    indices[..., ::2] = 0
    inputs = *cases.backward_inputs(rng, shape), indices
    options = {"bias": cases.normal(rng, 12), "return_dbias": True}
    results = []
    for order in ("ascending", "descending", "shuffled"):
        with emulate() as machine:
            machine.order = order
            target = Target("emulated", "cupy", machine.put, np.asarray)
            results.append(gradients(target, *inputs, **options))
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_same(other, first)
