"""No access to shared memory in the tensor-core kernels has a bank conflict."""

import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.emulator import KernelFaultError, build, emulate
from tests.support import caches, cases
from tests.support.cases import Shape
from tests.support.checks import (
    check_attention,
    check_backward,
    check_indexer,
    check_sparse,
)
from tests.support.targets import Target

SHAPE = Shape((1,), 2, 2, 130, 70, 32)


@pytest.fixture
def machine():
    with emulate() as machine:
        machine.watch_banks = True
        yield machine


@pytest.fixture
def watched(machine):
    before = build.counter("watched_count")
    yield Target("emulated", "cupy", machine.put, np.asarray)
    assert build.counter("watched_count") > before + 100


def test_both_passes_on_the_largest_tiles(watched, rng):
    inputs = cases.backward_inputs(rng, SHAPE._replace(dim=128), "bfloat16")
    check_backward(watched, *inputs, causal=True)


def test_both_passes_with_gaps_and_strided_rows(watched, rng):
    """Rows of twelve chunks, of which eight threads cannot take eight."""
    dout, q, k, v = cases.backward_inputs(rng, SHAPE._replace(dim=96), "float16")
    mask = rng.random((130, 70)) < 0.7
    mask[::3], mask[:, ::3] = False, False
    check_backward(watched, dout, q[..., ::-1], k, v[..., ::-1], mask=mask)


def test_dbias_with_dropout_and_a_coarse_lse(watched, rng):
    dout, q, k, v = cases.backward_inputs(rng, SHAPE._replace(q_len=20), "float16")
    bias = np.float32([[0], [-1e9]] * 10) * np.ones(70, np.float32)
    check_backward(watched, dout, q * 0, k, v, bias=bias, dropout=0.2, seed=1)


def test_decode_of_heads_wider_than_the_tiles(watched, rng):
    shape = SHAPE._replace(q_len=1, dim=600, value_dim=40)
    check_attention(watched, *cases.qkv(rng, shape, "float16"))


def test_the_indexer_and_sparse_attention(watched, rng):
    shape = Shape((1,), 5, 1, 5, 70, 64)
    indices, _ = check_indexer(watched, *cases.indexer_inputs(rng, shape, "float16"), 9)
    check_sparse(watched, *cases.qkv(rng, shape, "float16"), indices)


def test_both_passes_on_blocks(watched, rng):
    inputs = cases.backward_inputs(rng, SHAPE._replace(q_len=20), "float16")
    check_backward(watched, *inputs, [[4, 1], [1, -1]], block_size=(16, 16), scale=-1.0)


def test_pages_of_8_bits(watched, rng):
    shape = SHAPE._replace(q_len=20, dim=96)
    cache = caches.paged(rng, shape, 7, "int8", whole=True, holes=0.2)
    k, v, options = cache.arguments()
    q, _, weights = cases.indexer_inputs(rng, shape, "float16")
    check_attention(watched, q, k, v, mask=np.arange(70) % 3 > 0, **options)
    del options["v_scale"]
    check_indexer(watched, q, k, weights, 9, **options)


def test_a_half_cache_widened_to_float32(watched, rng):
    q, k, v = cases.qkv(rng, SHAPE._replace(q_len=20, dim=64), "float16")
    check_attention(watched, q.astype(np.float32), k, v)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("four_apart = kSingleChunks && kAcross == 4", "four_apart = false"),
        ("swap = threadIdx.x / kQuad % 2 * 4", "swap = 0"),
    ],
    ids=["cp.async", "load"],
)
def test_a_planted_conflict_is_caught(machine, rng, old, new):
    machine.edit = lambda source: source.replace(old, new)
    with pytest.raises(KernelFaultError, match="bank conflict in a load, store"):
        pk.attention(*map(machine.put, cases.qkv(rng, SHAPE, "float16")))
