"""A cache that grows keeps its plan, and never meets one that does not fit."""

from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest

import portakern as pk
from tests.support import caches, oracle
from tests.support.cases import Shape, in_layout, normal, whole
from tests.support.checks import assert_attended
from tests.support.spies import forget_plans, no_new_plans, planning_anew, spy_on

SHAPE = Shape((2,), 4, 2, 1, 40, 8)
either_layout = pytest.mark.parametrize("layout", ["bhsd", "bshd"])


@pytest.fixture(autouse=True)
def _nothing_remembered():
    forget_plans()


def queries(rng, shape, layout):
    return in_layout(whole(rng, shape.arrays()[1]), layout)


def check(q, k, v, **options):
    results = pk.attention(q, k, v, return_lse=True, **options)
    assert_attended(None, q, results, oracle.attention(q, k, v, **options))


def check_selection(q, k, v, v_scale, **options):
    weights = q[..., 0]
    indices = pk.lightning_indexer(q, k, weights, 3, **options)
    assert (indices == oracle.lightning_indexer(q, k, weights, 3, **options)[0]).all()
    inputs, options = (q, k, v, indices), options | {"v_scale": v_scale}
    results = pk.sparse_attention(*inputs, return_lse=True, **options)
    assert_attended(None, q, results, oracle.sparse_attention(*inputs, **options))


@either_layout
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist], ids=["array", "list"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_a_growing_table(rng, layout, form, batch):
    shape = SHAPE._replace(batch=batch)
    k, v, options = caches.paged(rng, shape, 4, "int8", whole=True).arguments(layout)
    q, table = queries(rng, shape, layout), options["block_table"]
    for kv_len in range(5, 26, 3):
        entries = -(-kv_len // 4)
        options["block_table"] = form(table[..., :entries])
        addends = {"mask": rng.random(4 * entries) < 0.8}
        addends["bias"] = normal(rng, (*batch, 4, 1, 4 * entries))
        with no_new_plans() if kv_len > 5 else nullcontext():
            check(q, k, v, causal=True, q_offset=kv_len - 1, **addends, **options)
            check(q, k, v, key_range=(1, kv_len), **options)
            check_selection(q, k, v, **options)


@either_layout
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_growing_scales(rng, layout, batch, shared):
    shape = SHAPE._replace(batch=batch)
    cache, q = caches.contiguous(rng, shape, "int8", True), queries(rng, shape, layout)
    for kv_len in 2, 3, 4, 40:  # Two of these are also counts of heads.
        k, v = (x[..., :kv_len, :] for x in cache[:2])
        scales = cache.k_scale[..., :kv_len], cache.v_scale[..., : shared or kv_len]
        k, v, options = caches.Cache(k, v, *scales).arguments(layout)
        with no_new_plans() if kv_len > 2 else nullcontext():
            check(q, k, v, causal=True, **options)
            check_selection(q, k, v, **options)


def outcome(*inputs, **options):
    try:
        return pk.attention(*inputs, **options).tolist()
    except ValueError as error:
        return str(error)


def assert_as_if_new(calls):
    """Twice over, so that each call meets the plans of all the others."""
    with planning_anew():
        expected = [outcome(*inputs, **options) for inputs, options in calls]
    assert {type(x) for x in expected} == {list, str}
    for (inputs, options), wanted in 2 * [*zip(calls, expected, strict=True)]:
        assert outcome(*inputs, **options) == wanted


@either_layout
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_no_table_meets_a_wrong_plan(rng, layout, name):
    q, calls = queries(rng, SHAPE, layout), []
    for page_size, entries, length in product([0, 1, 2], range(4), [0, 1, 2, 3, 4, 6]):
        pool = in_layout(normal(rng, (3, 2, page_size, 8)), layout)
        table = rng.integers(-1, 3, (2, entries))
        options = {"block_table": table, name: normal(rng, length), "layout": layout}
        calls.append(((q, pool, pool), options))
    assert_as_if_new(calls)


@either_layout
@pytest.mark.parametrize("table", [None, [[0, 1]]])
def test_no_scale_meets_a_wrong_plan(rng, layout, table):
    q, calls = queries(rng, SHAPE, layout), []
    for kv_len, *sizes in product([1, 2, 3, 4], repeat=3):
        k = in_layout(whole(rng, (2, 2, kv_len, 8), "int8"), layout)
        scales = {"k_scale": normal(rng, (2, *sizes)), "v_scale": 1.0}
        calls.append(((q, k, k), scales | {"block_table": table, "layout": layout}))
    assert_as_if_new(calls)


def test_numbers_as_scales_are_not_remembered(rng):
    q, k = queries(rng, SHAPE, "bhsd"), whole(rng, (2, 2, 5, 8), "int8")
    for scale in 2 * [1, 0.5, np.float32(0.25), np.array(2.0), [[[3.0]]], 0]:
        check(q, k, k, k_scale=scale, v_scale=scale)


@either_layout
@pytest.mark.parametrize("table_batch", [(2, 3), (1, 3), (2, 1), (1, 1)], ids=str)
def test_batch_axes_never_copy_a_pool(rng, layout, table_batch):
    shape = SHAPE._replace(batch=(2, 3))
    cache = caches.paged(rng, shape._replace(batch=table_batch), 4, "int8")
    (k, v, options), q = cache.arguments(layout), queries(rng, shape, layout)
    with spy_on("numba") as calls:
        check(q, k, v, **options)
    assert len(calls) == (1 if table_batch in [(2, 3), (1, 1)] else 2)
    given = k, v, options["k_scale"], options["v_scale"]
    for kv in (call.kv for call in calls):
        lent = kv.k, kv.v, kv.k_scale, kv.v_scale
        assert [x.ctypes.data for x in lent] == [x.ctypes.data for x in given]
        assert kv.k.shape == cache.k.shape
