"""Which kernel takes a sparse call, and what the front end's check of indices hides."""

import tracemalloc

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import AttentionCall, KeyRange, KeyValues, Scoring
from portakern._threads import thread_limit
from portakern_numba.launch import neighbors
from tests.backends.numba.calls import NUMBA, run
from tests.support import cases, checks
from tests.support.cases import Shape
from tests.support.spies import spy_on_loads


@pytest.mark.parametrize(
    ("shape", "block_size", "slots"),
    [
        (Shape((1,), 4, 2, 3), (1, 1), 200),
        (Shape((1,), 24, 2, 3), (1, 1), 200),
        (Shape((1,), 24, 2, 3), (1, 1), 1100),
        (Shape((1,), 48, 4, 128), (1, 1), 5),
        (Shape((1,), 2, 2, 40), (1, 1), 300),
        (Shape((1,), 2, 2, 40), (2, 5), 3),
        (Shape((1,), 2, 2, 99), (40, 16), 30),
    ],
    ids=["decode", "tiled", "split", "patches", "runs", "small-blocks", "blocks"],
)
@pytest.mark.parametrize(("slot", "bad"), [(0, 0), (-1, 2**63 - 1)])
@pytest.mark.parametrize("hiding", [None, "range", "bias"])
def test_an_index_past_the_end_spoils_only_its_own_rows(
    rng, shape, block_size, slots, slot, bad, hiding
):
    if hiding == "bias":
        block_size = 1, 1
    (q_block, k_block), group = block_size, shape.q_heads // shape.kv_heads
    indices = cases.key_lists(rng, shape, slots, None, block_size).astype(np.int64)
    indices[0, 1, 2, slot] = bad or -(-shape.kv_len // k_block)
    dout, q, k, v = cases.backward_inputs(rng, shape)
    scoring = {
        None: Scoring(1.0),
        "range": Scoring(1.0, keys=KeyRange(stop=0)),
        "bias": Scoring(1.0, bias=np.full((1, 1, 1, 1), -np.inf)),
    }[hiding]
    call = AttentionCall(q, KeyValues(k, v), scoring, indices, return_lse=True)
    call = call._replace(q_block=q_block, k_block=k_block)
    out, lse = run(call)
    dq, _, _ = run(call.backward_rule.build((out, lse), (dout, None)))
    spoilt = np.zeros(shape.lse, bool)
    spoilt[0, group : 2 * group, 2 * q_block : 3 * q_block] = True
    np.testing.assert_array_equal(np.isnan(lse), spoilt)
    for result in (out, dq):
        np.testing.assert_array_equal(np.isnan(result).sum(-1), spoilt * shape.dim)


PATCHES = {"neighbors.attend", "neighbors_backward.differentiate"}
TILES = {"attention.attend", "backward.differentiate"}


@pytest.mark.parametrize(
    ("q_heads", "block_size", "slots", "kernels"),
    [(1, (1, 1), 49, PATCHES), (16, (1, 1), 200, TILES), (1, (32, 32), 2, TILES)],
    ids=["neighbours", "group", "blocks"],
)
def test_a_pattern_builds_only_its_own_kernels(
    rng, q_heads, block_size, slots, kernels
):
    shape = Shape((1,), q_heads, 1, 64, 64)
    indices = cases.key_lists(rng, shape, slots, block_size=block_size)
    inputs = *cases.backward_inputs(rng, shape), indices
    with spy_on_loads("attention_kernels", "backward", "neighbors") as loads:
        checks.check_backward(NUMBA, *inputs, block_size=block_size)
    assert {load.name for load in loads} == kernels


def test_keys_that_collide_in_a_union(rng):
    """They lie farther apart than its table is long."""
    shape = Shape((1,), 1, 1, 32, 2**14, 4)
    indices = rng.choice(shape.kv_len, 100)[rng.integers(0, 100, (32, 4))]
    checks.check_backward(NUMBA, *cases.backward_inputs(rng, shape), indices)


@pytest.mark.parametrize("q_heads", [2, 4])
def test_patches_end_early_where_lists_stop_sharing_keys(rng, q_heads, monkeypatch):
    """Each thread count cuts other patches, and none changes a bit."""
    plans = []

    def plan(*sizes, uncached=neighbors._plan.__wrapped__):
        plans.append(uncached(*sizes))
        return plans[-1]

    monkeypatch.setattr(neighbors, "_UNION_BYTES", 1 << 16)
    monkeypatch.setattr(neighbors, "_plan", plan)
    shape = Shape((1,), q_heads, 2, 600, 2**13, 16)
    indices = np.arange(600)[:, None] + np.arange(40)
    indices[250:] = rng.integers(0, shape.kv_len, (350, 40))
    inputs = *cases.qkv(rng, shape), indices
    options = {"bias": cases.normal(rng, (q_heads, 600, 40))}
    with thread_limit(1):
        checks.check_sparse(NUMBA, *inputs, **options)
        alone = pk.sparse_attention(*inputs, backend="numba", **options)
    shared = pk.sparse_attention(*inputs, backend="numba", **options)
    np.testing.assert_array_equal(alone, shared)
    assert plans[0].patching.union < plans[0].patching.queries * 40 / 2


def test_gradients_need_no_array_of_all_the_pairs(rng):
    indices = pk.neighborhood_indices((256, 256), 9)
    dout, q, k, v = cases.backward_inputs(rng, Shape((1,), 2, 2, 256**2, 256**2, 4))
    options = {"bias": cases.normal(rng, (2, 1, 81)), "backend": "numba"}
    inputs = dout, q, k, v, indices
    inputs += pk.sparse_attention(*inputs[1:], return_lse=True, **options)
    with thread_limit(1):
        pk.sparse_attention_backward(*inputs, return_dbias=True, **options)
        tracemalloc.start()
        results = pk.sparse_attention_backward(*inputs, return_dbias=True, **options)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak - sum(x.nbytes for x in results) < indices.nbytes / 16
