"""Paged and 8-bit caches, in all three calls that take them."""

from unittest import mock

import numpy as np
import pytest

import portakern as pk
from tests.support import caches, cases, checks, oracle
from tests.support.accuracy import assert_same
from tests.support.caches import EIGHT_BITS
from tests.support.cases import Shape, in_layout, normal
from tests.support.spies import forget_plans

DECODE, PROMPT = Shape((3,), 4, 2, 1, 150, 32), Shape((2,), 4, 2, 37, 120, 32)

either_kernel = pytest.mark.parametrize("shape", [DECODE, PROMPT], ids=str)
eight_bits = pytest.mark.parametrize("stored", EIGHT_BITS)


def queries(rng, shape, dtype="float32", layout="bhsd"):
    return in_layout(normal(rng, shape.arrays()[1], dtype), layout)


def ragged(rng, shape):
    lengths = rng.integers(shape.kv_len // 2, shape.kv_len, shape.batch)
    return {"causal": True, "q_offset": lengths - shape.q_len}


def check_all(target, rng, shape, cache, layout="bhsd", **ranges):
    """`cache` must hold whole numbers, for the indexer's sake."""
    k, v, options = cache.arguments(layout)
    q = queries(rng, shape, layout=layout)
    checks.check_attention(target, q, k, v, **options, **ranges)
    checks.check_sparse(target, q, k, v, cases.key_lists(rng, shape), **options)
    options.pop("v_scale", None)
    q, _, weights = cases.indexer_inputs(rng, shape, layout=layout)
    checks.check_indexer(target, q, k, weights, 9, **options, **ranges)


@pytest.mark.frameworks
@either_kernel
@pytest.mark.parametrize("stored", ["float32", *EIGHT_BITS])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_pages(target, rng, shape, stored, layout):
    cache = caches.paged(rng, shape, 16, stored, whole=True, holes=0.2)
    check_all(target, rng, shape, cache, layout, **ragged(rng, shape))


@either_kernel
@pytest.mark.parametrize("page_size", [1, 7, 1000])
def test_any_page_size(target, rng, shape, page_size):
    cache = caches.paged(rng, shape, page_size, whole=True)
    check_all(target, rng, shape, cache, **ragged(rng, shape))


@either_kernel
@eight_bits
def test_8_bits_without_pages(target, rng, shape, stored):
    check_all(target, rng, shape, caches.contiguous(rng, shape, stored, whole=True))


@either_kernel
@pytest.mark.parametrize("stored", ["same", *EIGHT_BITS])
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_every_dtype(target, rng, shape, dtype, stored):
    cache = caches.paged(
        rng, shape, 16, dtype if stored == "same" else stored, holes=0.1
    )
    k, v, options = cache.arguments()
    q = queries(rng, shape, dtype)
    checks.check_attention(target, q, k, v, **options, **ragged(rng, shape))
    checks.check_sparse(target, q, k, v, cases.key_lists(rng, shape), **options)


@either_kernel
@pytest.mark.parametrize("name", ["all-added", "training", "query-ranges"])
def test_beside_other_options(target, rng, shape, name):
    k, v, options = caches.paged(rng, shape, 10, "int8", holes=0.1).arguments()
    options |= cases.attention_options(rng, shape)[name]
    checks.check_attention(target, queries(rng, shape), k, v, **options)


@either_kernel
@pytest.mark.parametrize("page_size", [None, 8])
@pytest.mark.parametrize("form", ["number", "0-d", "heads", "rows", "half", "double"])
def test_scales_broadcast(target, rng, shape, page_size, form):
    if page_size:
        cache = caches.paged(rng, shape, page_size, "int8", whole=True)
    else:
        cache = caches.contiguous(rng, shape, "int8", whole=True)
    reduce = {
        "number": lambda x: -0.5,
        "0-d": lambda x: np.array(x.flat[0]),
        "heads": lambda x: x[:1, :, :1],
        "rows": lambda x: x[:, :1],
        "half": lambda x: x.astype(np.float16),
        "double": lambda x: x.astype(np.float64),
    }[form]
    cache = cache._replace(k_scale=reduce(cache.k_scale), v_scale=reduce(cache.v_scale))
    check_all(target, rng, shape, cache, "bshd")


@pytest.mark.parametrize("q_len", [1, 20])
@eight_bits
def test_every_8_bit_value(target, stored, q_len):
    """With one key, the result is its value."""
    values = np.arange(256, dtype=np.uint8).view(EIGHT_BITS[stored]).reshape(8, 1, 32)
    q, k = np.zeros((8, q_len, 32), np.float32), np.zeros_like(values)
    out = target.run(pk.attention, q, k, values, k_scale=1.0, v_scale=1.0)
    assert_same(out, np.repeat(values.astype(np.float32), q_len, 1))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_number_of_batch_axes(target, rng, batch):
    shape = Shape(batch, 4, 2, 2, 20, 16)
    cache = caches.paged(rng, shape, 4, "int8", whole=True, holes=0.2)
    check_all(target, rng, shape, cache, **ragged(rng, shape))
    shared = cache.block_table[(*[slice(1)] * len(batch), ...)]
    check_all(target, rng, shape, cache._replace(block_table=shared))


def test_one_head(target, rng):
    k, v, options = caches.paged(rng, Shape((), 1, 1, 3, 20, 8), 4, "int8").arguments()
    checks.check_attention(target, normal(rng, (3, 8)), k, v, **options)
    k, v, k_scale, v_scale = (x[0, 0] for x in (k, v, *list(options.values())[:2]))
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    checks.check_attention(target, normal(rng, (3, 8)), k, v, **scales)


@pytest.mark.parametrize(
    ("pages", "page_size", "entries"), [(0, 4, 3), (3, 0, 3), (3, 4, 0), (3, 4, 3)]
)
def test_no_keys(target, rng, pages, page_size, entries):
    shape = Shape((2,), 2, 1, 3, 0, 8)
    pool = shape._replace(batch=(pages,), kv_len=page_size)
    cache = caches.contiguous(rng, pool, "int8", whole=True)
    check_all(target, rng, shape, cache._replace(block_table=np.full((2, entries), -1)))


def test_long_caches_are_split(target, rng):
    shape = Shape((2,), 2, 1, 1, 2600, 16)
    cache = caches.paged(rng, shape, 13, "int8", whole=True, holes=0.05)
    check_all(target, rng, shape, cache, **ragged(rng, shape))


@either_kernel
@pytest.mark.parametrize("stored", ["float32", "bfloat16", *EIGHT_BITS])
@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_what_no_query_sees_may_be_nan(target, rng, shape, stored, page_size):
    """That is: unused pages, the tail of a last page, masked keys, and their scales."""
    dtype = "float32" if stored in EIGHT_BITS else stored
    if page_size:
        clean = caches.paged(rng, shape, page_size, stored, holes=0.2)
        clean.block_table[clean.block_table == 0] = 1  # Page 0 may stand in for holes.
    else:
        clean = caches.contiguous(rng, shape, stored)
    kv_len = clean.k.shape[-2] * (clean.block_table.shape[-1] if page_size else 1)
    ranges, keys = ragged(rng, shape), np.arange(kv_len)
    in_range = keys < ranges["q_offset"][:, None] + shape.q_len
    mask = rng.random(kv_len) < 0.8
    indices = cases.key_lists(rng, shape, heads=1)
    listed = (indices.reshape(*shape.batch, -1, 1) == keys).any(-2)
    q, weights = queries(rng, shape, dtype), normal(rng, shape.lse)

    def attend(k, v, options):
        return target.run(pk.attention, q, k, v, mask=mask, **options, **ranges)

    def gather(k, v, options):
        return target.run(pk.sparse_attention, q, k, v, indices, **options)

    def index(k, v, options):
        options = {n: x for n, x in options.items() if n != "v_scale"} | ranges
        run = pk.lightning_indexer, q, k, weights, kv_len
        return np.stack(target.run(*run, return_scores=True, **options))

    for run, seen in (attend, in_range & mask), (index, in_range), (gather, listed):
        result = run(*caches.poisoned(clean, seen).arguments())
        assert not np.isnan(result.astype(np.float32)).any()
        assert_same(result, run(*clean.arguments()))


@either_kernel
@pytest.mark.parametrize("name", ["k", "v", "k_scale", "v_scale"])
def test_a_visible_nan_shows(target, rng, shape, name):
    cache = caches.contiguous(rng, shape, "float8_e4m3fn")
    getattr(cache, name)[0, 1, 5] = np.nan
    k, v, options = cache.arguments()
    is_nan = np.isnan(target.run(pk.attention, queries(rng, shape), k, v, **options))
    assert is_nan[0, 2:].all()
    assert is_nan.sum() == is_nan[0, 2:].size


@either_kernel
def test_an_infinite_scale_does_not_hide_its_key(target, rng, shape):
    cache = caches.contiguous(rng, shape, "int8")
    cache.k_scale[..., 5] = np.inf
    k, v, options = cache.arguments()
    assert np.isnan(
        target.run(pk.attention, queries(rng, shape), k, v, **options)
    ).all()


@pytest.fixture
def _unchecked():
    """As where reading the table would stall a device or a trace."""
    forget_plans()
    with mock.patch("portakern._arguments.key_values.greatest", return_value=None):
        yield
    forget_plans()


@pytest.mark.usefixtures("_unchecked")
@either_kernel
@pytest.mark.parametrize("stored", ["float32", "int8"])
@pytest.mark.parametrize("past", [0, 2**31 - 1, 2**32, 2**63 - 1])
def test_an_entry_past_the_pool_is_never_followed(target, rng, shape, stored, past):
    """Queries that see its keys get NaN, and the indexer ranks those keys last."""
    cache = caches.paged(rng, shape, 8, stored, whole=True)
    if stored == "float32":  # Whatever page 0 scores, it is not what is asked for.
        cache.k[0, ..., 0], cache.block_table[cache.block_table == 0] = -np.inf, 1
    k, v, options = cache.arguments()
    table = cache.block_table.astype(np.int64)
    table[:2, 4], table[:, -1] = max(past, len(k)), -(2**63)
    hidden = options | {"block_table": np.where(table < len(k), table, -1)}
    options["block_table"] = table
    q, stops = queries(rng, shape), np.array([[100], [32], [100]])[: shape.batch[0]]
    indices = np.broadcast_to(np.int32([0, 33]), (*shape.batch, 1, shape.q_len, 2))
    indices = np.where(indices < stops[..., None, None], indices, -1)
    blocks = {"block_size": (shape.q_len, 20), "key_range": (None, stops)}
    for function, inputs, ranges in (
        (pk.attention, (q, k, v), {"key_range": (None, stops)}),
        (pk.sparse_attention, (q, k, v, indices), {}),
        (pk.sparse_attention, (q, k, v, [[0, 1]]), blocks),
    ):
        out = target.run(function, *inputs, **options, **ranges)
        assert np.isnan(out[0]).all()
        assert_same(out[1:], target.run(function, *inputs, **hidden, **ranges)[1:])

    q, _, weights = cases.indexer_inputs(rng, shape)
    options.pop("v_scale", None)
    picked, scores = target.run(
        pk.lightning_indexer,
        q,
        k,
        weights,
        48,
        key_range=(0, 48),
        **options,
        return_scores=True,
    )
    assert (picked[:2, ..., 40:] == np.arange(32, 40)).all()
    assert (np.isnan(scores[:2]) == (np.arange(48) >= 40)).all()


@pytest.mark.parametrize("stored", ["float32", "int8"])
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [
        ([1, 1, 1], [700, 1, 333]),
        ([1, 90, 1, 0, 2, 9, 1], [50, 130, 3, 20, 64, 9, 0]),
        ([1, 40, 1], [2300, 1200, 5]),  # with splits
        ([3] * 30, [3] * 30),
    ],
    ids=["decode", "mixed", "long", "short"],
)
def test_packed_requests(target, rng, q_lens, k_lens, stored):
    """One call is as good as one for each request."""
    room = np.cumsum([0, *(-(-np.array(k_lens) // 16) * 16)])
    ends = np.cumsum([0, *q_lens])
    shape = Shape((), 6, 2, int(ends[-1]), int(room[-1]), 16)
    cache = caches.paged(rng, shape, 16, stored, whole=True)
    ranges = pk.packed_key_range(ends, room, causal=True, k_lengths=k_lens)
    check_all(target, rng, shape, cache, "bshd", key_range=ranges)

    k, v, options = cache.arguments("bshd")
    q = queries(rng, shape, layout="bshd")
    places = np.repeat(room[:-1] + k_lens - ends[1:], q_lens)
    scoring = {"alibi_slopes": cases.alibi_slopes(6), "sinks": normal(rng, 6)}
    out, lse = target.run(
        pk.attention,
        q,
        k,
        v,
        key_range=ranges,
        q_offset=places,
        return_lse=True,
        **options,
        **scoring,
    )
    for b, own in enumerate(map(slice, ends[:-1], ends[1:])):
        options["block_table"] = cache.block_table[room[b] // 16 : room[b + 1] // 16]
        place = {"causal": True, "q_offset": k_lens[b] - q_lens[b]}
        expected = oracle.attention(q[own], k, v, **place, **options, **scoring)
        checks.assert_attended(target, q, (out[own], lse[:, own]), expected)
