"""One prepared form serves every length, stride and number, whatever ran before."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from portakern._contract.calls import (
    AttentionCall,
    KeyRange,
    KeyValues,
    Origin,
    Scoring,
)
from portakern._contract.fields import FIELDS, arrays_of, flatten, form_of, replace
from portakern_numba.launch import memo
from portakern_numba.launch.attention_plan import plan_attention
from tests.backends.numba.calls import NUMBA, prepare, run
from tests.support import cases, checks, oracle
from tests.support.accuracy import assert_same
from tests.support.cases import Shape

# Ways to hold the first n keys of a cache.
CACHES = {
    "sliced": lambda x, n: x[:, :, :n],
    "concatenated": lambda x, n: x[:, :, :n].copy(),
    "by token": lambda x, n: x[:, :, :n].swapaxes(1, 2).copy().swapaxes(1, 2),
    "by channel": lambda x, n: x[:, :, :n].mT.copy().mT,
}


def step(q, k, v, **keys):
    scoring = Scoring(0.25, keys=KeyRange(**keys))
    return AttentionCall(q, KeyValues(k, v), scoring, return_lse=True)


@pytest.mark.parametrize("q_len", [1, 9], ids=["decode", "tiled"])
def test_a_growing_cache_in_changing_layouts(rng, q_len):
    q, k, v = cases.qkv(rng, Shape((1,), 4, 2, q_len, 1030, 16))
    prepared = prepare(step(q, k, v, ahead=0))
    for n in (*range(1, 70), *range(509, 515), *range(1021, 1030)):
        expected = oracle.attention(
            q, k[:, :, :n], v[:, :, :n], causal=True, scale=0.25
        )
        for first in CACHES.values():
            for second in (first, CACHES["by channel"]):
                call = step(q, first(k, n), second(v, n), ahead=0)
                results = prepared(call)
                checks.assert_attended(NUMBA, q, results, expected)
                assert_same(results[0], run(call)[0])


@pytest.mark.parametrize("cache", ["sliced", "concatenated", "by token"])
def test_a_growing_cache_is_seldom_planned_anew(rng, cache):
    q, k, v = cases.qkv(rng, Shape((1,), 4, 2, 1, 1100, 16))
    prepared = prepare(step(q, k, v))
    plan_attention.cache_clear()
    for n in range(2, 1100):
        prepared(step(q, CACHES[cache](k, n), CACHES[cache](v, n)))
    assert 0 < plan_attention.cache_info().misses <= 20


def test_threads_share_a_form_with_moving_offsets(rng):
    q, k, v = cases.qkv(rng, Shape((1,), 4, 2, 1, 1200, 16))
    calls = [step(q, k, v, q_offset=n, ahead=0, stop=n + 1) for n in range(0, 1200, 7)]
    assert len(calls) > memo.MOST_PLANS
    expected, prepared = [run(call)[0] for call in calls], prepare(calls[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepared, calls * 4))
    for (out, _), wanted in zip(results, expected * 4, strict=True):
        assert_same(out, wanted)


def test_every_number_of_the_scoring_is_in_the_key(rng):
    scoring = Scoring(0.5, 9.0, keys=KeyRange(1, 2, 3, 4, 5), origin=Origin(1, 2, 3))
    scoring = scoring._replace(dropout=0.5, seed=7)
    q, k, v = cases.qkv(rng)
    call = AttentionCall(q, KeyValues(k, v), scoring)
    values, fields = flatten(call), FIELDS[AttentionCall]
    numbers = [n for n, x in fields.items() if not x.axes and values[n]]
    plan = mock.Mock()
    find = memo.memoise(form_of(call), plan)
    for name in numbers * 2:
        find(replace(call, **{name: values[name] + 1}))
    assert plan.call_count == len(numbers) >= 10


def test_the_memo_is_bounded(rng):
    class Plan:
        def __init__(self, band):
            alive.add(self)

    alive, qkv = weakref.WeakSet(), cases.qkv(rng)
    find = memo.memoise(form_of(step(*qkv, q_offset=0)), Plan)
    for offset in range(5 * memo.MOST_PLANS):
        find(step(*qkv, q_offset=offset))
        assert 0 < len(alive) <= memo.MOST_PLANS


def test_a_prepared_form_keeps_no_array(rng):
    call = step(*cases.qkv(rng), ahead=0, q_offsets=np.array([[3], [9]]))
    call = replace(call, mask=np.ones((2, 1, 1, 53), bool), sinks=np.ones(4, "float32"))
    prepared = prepare(call)
    arrays = [weakref.ref(x) for x in (*arrays_of(call).values(), *prepared(call))]
    del call
    assert [array() for array in arrays] == [None] * 8
