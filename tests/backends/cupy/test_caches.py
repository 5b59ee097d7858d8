"""What the shared suite cannot ask of caches: tiles, number ranges, guards, memory."""

from functools import partial

import numpy as np
import pytest

import portakern as pk
from portakern_cupy.launch.indexer import WORKSPACE_BYTES
from tests.backends.cupy.emulator import KernelFaultError, emulate
from tests.backends.cupy.test_index_arrays import extremes, without_array_code
from tests.support import caches, cases
from tests.support.accuracy import assert_same
from tests.support.caches import EIGHT_BITS
from tests.support.cases import Shape, normal
from tests.support.checks import check_attention, check_indexer, check_sparse

DECODE, PROMPT = Shape((1,), 4, 2, 1, 600, 32), Shape((2,), 4, 2, 37, 300, 32)

either_kernel = pytest.mark.parametrize("shape", [DECODE, PROMPT], ids=str)


def queries(rng, shape, dtype="float16"):
    return normal(rng, shape.arrays()[1], dtype)


@either_kernel
@pytest.mark.parametrize("stored", EIGHT_BITS)
@pytest.mark.parametrize(("size", "values"), [(1e-6, (90, 112)), (1e4, (-3, 4))])
def test_scales_far_from_1_in_float16(gpu, rng, shape, stored, size, values):
    """The result fits float16, but a key or a weight times its scale may not."""
    k, v, k_scale, v_scale, _ = caches.contiguous(rng, shape, stored)
    v = rng.integers(*values, v.shape).astype(v.dtype)
    scales = {"k_scale": k_scale * 40 * size, "v_scale": abs(v_scale) * 40 * size}
    q = queries(rng, shape)
    check_attention(gpu.target, q, k, v, scale=0.01 / size, **scales)
    assert gpu.launched("<float16,") or gpu.capability < 80


@either_kernel
@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
def test_large_scales_on_small_weights(gpu, rng, shape, order):
    """Over 26 orders of magnitude, every key counts about as much as any other."""
    _, v, _, v_scale, _ = caches.contiguous(rng, shape, "int8")
    logits = np.linspace(-60, 0, shape.kv_len, dtype=np.float32)
    logits = {"rising": logits, "falling": logits[::-1]}.get(order)
    logits = rng.uniform(-60, 0, shape.kv_len) if logits is None else logits
    q, k = queries(rng, shape) * 0, np.zeros_like(v)
    q[..., 0], k[..., 0] = 1, 1
    scales = {"k_scale": logits[None, None], "v_scale": v_scale * np.exp(-logits)}
    check_attention(gpu.target, q, k, v, scale=1.0, **scales)


def test_a_later_keys_large_scale_leaves_earlier_queries_alone(gpu, rng):
    k, v, options = caches.contiguous(rng, PROMPT, "int8").arguments()
    q = queries(rng, PROMPT)
    before = gpu.target.run(pk.attention, q, k, v, causal=True, **options)
    options["v_scale"][..., -1] = 1e30
    after = gpu.target.run(pk.attention, q, k, v, causal=True, **options)
    assert_same(after[:, :, :-1], before[:, :, :-1])


@either_kernel
@pytest.mark.parametrize("scale", [np.inf, -np.inf])
def test_an_infinite_k_scale_gives_nan_to_the_rows_that_see_it(gpu, rng, shape, scale):
    """Half of its products would otherwise become -inf, and hide the key."""
    k, v, options = caches.contiguous(rng, shape, "int8").arguments()
    q, key = queries(rng, shape), shape.kv_len - 5
    options["k_scale"][..., key] = scale
    out = gpu.target.run(pk.attention, q, k, v, causal=True, **options)
    sees = np.arange(shape.kv_len - shape.q_len, shape.kv_len) >= key
    assert (np.isnan(out) == sees[:, None]).all()
    listed = np.broadcast_to([0, key], (*k.shape[:2], shape.q_len, 2))
    out = gpu.target.run(pk.sparse_attention, q, k, v, listed, **options)
    assert np.isnan(out).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_every_byte_in_every_kind_of_tile(gpu, rng, stored, dtype):
    v = np.arange(256, dtype=np.uint8).view(EIGHT_BITS[stored]).reshape(8, 1, 32)
    q, k = normal(rng, v.shape, dtype), np.zeros_like(v)
    out = gpu.target.run(pk.attention, q, k, v, k_scale=1.0, v_scale=1.0)
    assert_same(out, v.astype(np.float32).astype(q.dtype))


@pytest.mark.parametrize(
    ("name", "dim", "value_dim"), [("T4", 24, 32), ("H100", 96, 72), ("H100", 600, 40)]
)
def test_other_tiles(gpu, rng, name, dim, value_dim):
    """On FMA units, narrower than their bytes' tile, and narrower than the heads."""
    gpu.pose_as(name)
    shape = Shape((2,), 2, 1, 3, 80, dim, value_dim)
    cache = caches.paged(rng, shape, 5, "float8_e4m3fn", whole=True, holes=0.2)
    k, v, options = cache.arguments()
    check_attention(gpu.target, queries(rng, shape), k, v, scale=0.02, **options)
    del options["v_scale"]
    q, _, weights = cases.indexer_inputs(rng, shape, "float16")
    check_indexer(gpu.target, q, k, weights, 80, **options)


def test_the_indexer_ranks_nan_above_keys_with_no_page(gpu, rng):
    """In several rounds, and with a NaN whose bits are those that mark such keys."""
    shape = Shape((1,), 1, 1, 2, 2600, 16)
    cache = caches.paged(rng, shape, 100, "int8", whole=True, holes=0.1)
    cache.block_table[0, :2] = -1, 0
    cache.k_scale.view(np.uint32)[0] = 0x7F800001
    k, _, options = cache._replace(v_scale=None).arguments()
    q, _, weights = cases.indexer_inputs(rng, shape)
    with np.errstate(invalid="ignore"):
        indices, scores = check_indexer(gpu.target, q, k, weights, 2600, **options)
    assert np.isnan(scores).any()
    assert ((indices >= 0).sum(-1) == 100 * (cache.block_table >= 0).sum()).all()


def every_call(machine, rng, stored, table):
    """Attend to all of a table's pages, in a pool that ends at a guard."""
    shape = Shape((len(table),), 2, 1, 1, 8, 32)
    pool = caches.contiguous(rng, shape._replace(batch=(4,)), stored, whole=True)
    k, v, options = pool._replace(block_table=table).arguments()
    del options["layout"]
    k, v, q = map(machine.put, (k, v, queries(rng, shape, "float32")))
    options = {name: machine.put(x) for name, x in options.items()}
    keys = np.broadcast_to(np.arange(8 * table.shape[1]), (len(table), 1, 1, 16))
    dense = pk.attention(q, k, v, **options)
    sparse = pk.sparse_attention(q, k, v, machine.put(keys), **options)
    options.pop("v_scale", None)
    _, scores = pk.lightning_indexer(q, k, q[..., 0], 16, return_scores=True, **options)
    return [x.get().reshape(len(table), -1) for x in (dense, sparse, scores)]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("stored", ["float32", "int8"])
def test_no_entry_leads_outside_the_pool(rng, stored, dtype):
    entries = np.append(extremes(dtype), [-1, 3, 4]).astype(dtype)
    table = np.stack([np.ones_like(entries), entries], axis=1)
    with emulate() as machine:
        dense, sparse, scores = every_call(machine, rng, stored, table)
    for result in (dense, sparse, scores[:, 8:]):
        assert (np.isnan(result) == (entries >= 4)[:, None]).all()
    assert (np.isneginf(scores[:, 8:]) == (entries < 0)[:, None]).all()


def test_the_guards_catch_a_kernel_that_trusts_the_table(rng):
    with emulate() as machine:
        machine.edit = lambda source: source.replace("page >= pages", "page > pages")
        with pytest.raises(KernelFaultError, match="out of bounds"):
            every_call(machine, rng, "float32", np.int32([[1, 4]]))


@pytest.mark.parametrize("stored", [np.float16, *EIGHT_BITS.values()])
@pytest.mark.parametrize("q_len", [1, 512])
def test_a_pool_of_1_gb_is_neither_gathered_nor_widened(stored, q_len):
    pages = 2**29 // (8 * 16 * 128 * np.dtype(stored).itemsize)
    with emulate("H100", processors=None) as machine:
        machine.dry, new = True, machine.untouched
        q, k = new((1, 32, q_len, 128), np.float16), new((pages, 8, 16, 128), stored)
        scale = new(k.shape[:-1], np.float32) if k.itemsize == 1 else None
        indices, weights = new((1, 8, q_len, 256), np.int32), q[..., 0]
        keys = {"block_table": new((1, pages), np.int32), "k_scale": scale}
        for call in (
            partial(pk.attention, q, k, k, v_scale=scale),
            partial(pk.sparse_attention, q, k, k, indices, v_scale=scale),
            partial(pk.lightning_indexer, q, k, weights, 8),
        ):
            del machine.allocations[:]
            with without_array_code():
                result = call(**keys)
            most = WORKSPACE_BYTES if call.func is pk.lightning_indexer else 2 * 2**20
            assert sum(machine.allocations) - result.nbytes <= most


def test_options_and_sparse_lists_on_tensor_cores(gpu, rng):
    k, v, options = caches.paged(rng, PROMPT, 10, "int8", holes=0.1).arguments()
    q, more = queries(rng, PROMPT), cases.attention_options(rng, PROMPT)["training"]
    check_attention(gpu.target, q, k, v, **options | more)
    check_sparse(gpu.target, q, k, v, cases.key_lists(rng, PROMPT), **options)
