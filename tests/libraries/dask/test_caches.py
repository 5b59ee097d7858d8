"""8-bit caches are chunked like any keys, with their scales. Pages are refused."""

import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.support import caches, cases, checks
from tests.support.cases import Shape

SHAPE = Shape((2,), 4, 2, 3, 21, 8)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("stored", caches.EIGHT_BITS)
def test_8_bits(either, rng, stored, layout):
    cache = caches.contiguous(rng, SHAPE, stored, whole=True)
    if layout == "bshd":
        cache = cache._replace(v_scale=cache.v_scale[:1, :, :1])
    elif stored == "int8":
        cache = cache._replace(v_scale=0.5)
    k, v, options = cache.arguments(layout)
    q, _, weights = cases.indexer_inputs(rng, SHAPE, layout=layout)
    checks.check_attention(either, q, k, v, causal=True, **options)
    checks.check_sparse(either, q, k, v, cases.key_lists(rng, SHAPE), **options)
    del options["v_scale"]
    checks.check_indexer(either, q, k, weights, 5, causal=True, **options)


def test_a_task_gets_one_chunk_in_8_bits(rng, kernel_calls):
    q, k, _ = cases.qkv(rng, SHAPE)

    def attend(q, x):
        k, scale = pk.quantize(x)
        return pk.attention(q, k, k, k_scale=scale, v_scale=scale)

    out = attend(da.from_array(q), da.from_array(k, (2, 2, 7, 8))).compute()
    stored = [(call.kv.k.dtype, call.kv.k_scale.shape) for call, _ in kernel_calls]
    assert stored == [(np.int8, (2, 2, 7))] * 3
    np.testing.assert_allclose(out, attend(q, k), atol=1e-6)


def test_pages_are_refused_with_the_reason():
    q, pool = da.ones((1, 1, 8)), da.ones((3, 1, 4, 8))
    for function, inputs in (
        (pk.attention, (pool,)),
        (pk.sparse_attention, (pool, [[[0]]])),
        (pk.lightning_indexer, (q[..., 0], 1)),
    ):
        with pytest.raises(TypeError, match="any query may need any chunk of the pool"):
            function(q, pool, *inputs, block_table=[0])
