"""How a packed call is cut into blocks, and that a cache is read where it lies."""

import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern._threads import thread_limit
from portakern_numba.jobs import AttentionJob, AttentionScratch, Listed
from portakern_numba.launch import attention_kernels, indexer
from tests.backends.numba.calls import NUMBA
from tests.support import caches, cases, checks
from tests.support.accuracy import assert_same
from tests.support.cases import Shape, normal


@pytest.fixture(autouse=True)
def _even_small_calls():
    with mock.patch.object(attention_kernels, "_WORK_TO_PACK", 0):
        yield


@contextmanager
def launched():
    """Collect attention's jobs, each with its number of tasks."""
    module, jobs = sys.modules["portakern_numba.launch.attention"], []

    def launch(kernel, job, scratch, tasks, work, real=module.launch):
        if isinstance(scratch, AttentionScratch):
            jobs.append((AttentionJob(*job), tasks))
        real(kernel, job, scratch, tasks, work)

    with mock.patch.object(module, "launch", launch):
        yield jobs


def packed(rng, q_lens, k_lens, group=3):
    ends = np.cumsum([0, *q_lens]), np.cumsum([0, *k_lens])
    shape = Shape((), 2 * group, 2, ends[0][-1], ends[1][-1], 16)
    options = {"key_range": pk.packed_key_range(*ends, causal=True), "layout": "bshd"}
    return cases.qkv(rng, shape, layout="bshd"), options


@pytest.mark.parametrize("seed", range(12))
def test_blocks_cover_the_rows_once_and_none_spans_two_sequences(seed):
    rng = np.random.default_rng(seed)
    q_lens, group = rng.choice([1, 1, 2, 3, 9, 70, 150], 6), rng.choice([1, 3, 4, 9])
    inputs, options = packed(rng, q_lens, q_lens + rng.choice([0, 5, 90], 6), group)
    with launched() as jobs:
        checks.check_attention(NUMBA, *inputs, **options)
    owners = np.repeat(np.arange(6), q_lens * group)
    covered = np.zeros_like(owners)
    for job, _ in jobs:
        for block in map(Listed._make, job.blocks):
            rows = slice(block.first, block.first + block.rows)
            assert len({*owners[rows]}) == 1
            assert block.rows <= job.tiling.rows
            covered[rows] += 1
    assert (covered == 1).all()


def test_a_prompt_and_its_neighbours_are_planned_as_they_would_be_apart(rng):
    inputs, options = packed(rng, [1, 300, 1, 1], [1100, 300, 1100, 1100])
    with launched() as together:
        out = pk.attention(*inputs, **options, backend="numba")
    with launched() as apart:
        for shape in Shape((), 6, 2, 300, 300, 16), Shape((3,), 6, 2, 1, 1100, 16):
            arrays = cases.qkv(rng, shape, layout="bshd")
            pk.attention(*arrays, causal=True, layout="bshd", backend="numba")
    assert [(x.tiling, n) for x, n in together] == [(x.tiling, n) for x, n in apart]
    with thread_limit(1):
        assert_same(pk.attention(*inputs, **options), out)


def test_ranges_that_are_overwritten_are_planned_anew(rng):
    inputs, options = packed(rng, [1, 1, 20], [9, 9, 20])
    checks.check_attention(NUMBA, *inputs, **options)
    _, others = packed(rng, [20, 1, 1], [30, 4, 4])
    for bound, other in zip(options["key_range"], others["key_range"], strict=True):
        bound[...] = other
    with launched() as jobs:
        checks.check_attention(NUMBA, *inputs, **options)
    assert jobs[0][0].blocks[:, 1].min() == 0


def test_a_long_cache_among_short_ones_is_split(rng):
    inputs, options = packed(rng, [1] * 70 + [300, 3], [5000] + [9] * 69 + [300, 5000])
    with launched() as jobs:
        checks.check_attention(NUMBA, *inputs, **options)
    split = [job.blocks[:, 1].tolist() for job, _ in jobs if job.tiling.splits > 1]
    assert sorted(split) == [[0], [3 * 370]]


@pytest.mark.parametrize(("last", "width"), [(0, 200), (1600, 201)])
def test_a_few_shared_keys_do_not_join_sequences(rng, last, width):
    starts = np.array([*range(0, 1600, 200), last])
    inputs = cases.qkv(rng, Shape((), 4, 1, 9, 1600 + last, 16))
    with launched() as jobs:
        checks.check_attention(NUMBA, *inputs, key_range=(starts, starts + width))
    assert [len(job.blocks) for job, _ in jobs] == [9]


def test_the_indexer_holds_scores_only_for_the_widest_range(rng):
    shape, ends = Shape((), 2, 1, 43, 9000, 8), [0, 3000, 6000, 9000]
    ranges = pk.packed_key_range(
        [0, 1, 42, 43], ends, causal=True, k_lengths=[9, 70, 1100]
    )
    with mock.patch.object(indexer, "launch", wraps=indexer.launch) as launch:
        checks.check_indexer(
            NUMBA, *cases.indexer_inputs(rng, shape), 9, key_range=ranges
        )
    job = launch.call_args.args[1]
    assert job.workspace.shape == (1, 43, 1100 + 2 * job.margin)


def test_queries_that_take_turns_at_the_same_keys_share_tiles(rng):
    starts = np.arange(40) % 2 * 50
    inputs = cases.qkv(rng, Shape((), 1, 1, 40, 100, 16))
    with launched() as jobs:
        checks.check_attention(NUMBA, *inputs, key_range=(starts, starts + 50))
    assert [job.blocks for job, _ in jobs] == [None]


@pytest.mark.parametrize("stored", ["bfloat16", "int8"])
@pytest.mark.parametrize("q_len", [1, 12])
def test_a_cache_is_neither_gathered_nor_widened(rng, stored, q_len):
    shape = Shape((2,), 2, 2, q_len, 2**14, 64)
    k, v, options = caches.paged(rng, shape, 16, stored).arguments("bshd")
    q, indices = normal(rng, (2, q_len, 2, 64)), cases.key_lists(rng, shape)
    of_keys = {name: x for name, x in options.items() if name != "v_scale"}
    # The indexer holds a score for each pair, and three more words for each key.
    ranking = (4 * np.prod(shape.lse) + 24) * shape.kv_len
    for call, held in (
        (partial(pk.attention, q, k, v, **options), 0),
        (partial(pk.sparse_attention, q, k, v, indices, **options), 0),
        (partial(pk.lightning_indexer, q, k, q[..., 0], 8, **of_keys), ranking),
    ):
        with thread_limit(1):
            call(backend="numba")
            tracemalloc.start()
            call(backend="numba")
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak < k.nbytes / 16 + held
