from itertools import pairwise

import numpy as np
import pytest

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape, normal, qkv
from tests.support.checks import assert_attended, check_attention
from tests.support.targets import DTYPES


def merged(target, parts, **options):
    outs, lses = target.put_all(tuple(zip(*parts, strict=True)))
    results = pk.merge_attention(outs, lses, **options)
    return tuple(target.fetch(x, like=outs[0]) for x in results)


def attend_in_parts(target, inputs, edges, **options):
    return [
        target.run(pk.attention, *inputs, key_range=keys, return_lse=True, **options)
        for keys in pairwise(edges)
    ]


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sinks", [None, [2.0, -1.0, 0.0, -np.inf]])
def test_parts_merge_into_the_whole(target, rng, dtype, layout, sinks):
    inputs = qkv(rng, SMALL, dtype, layout=layout)
    options = {"causal": True, "q_offset": -2, "layout": layout}
    parts = attend_in_parts(target, inputs, [0, 0, 9, 10, 30, 53], **options)
    results = merged(target, parts, sinks=sinks, layout=layout)
    expected = oracle.attention(*inputs, sinks=sinks, **options)
    assert_attended(target, inputs[0], results, expected)


@pytest.mark.frameworks
@pytest.mark.parametrize("leading", [(), (2,), (2, 3, 2)], ids=str)
def test_any_number_of_leading_axes(target, rng, leading):
    inputs = normal(rng, (3, *leading, 9, 32))
    results = merged(target, attend_in_parts(target, inputs, [0, 4, 9]))
    assert_attended(target, inputs[0], results, oracle.attention(*inputs))


def test_an_empty_part_is_neutral_whatever_it_holds(target, rng):
    part = check_attention(target, *qkv(rng))
    empty = np.full_like(part[0], np.nan), np.full_like(part[1], -np.inf)
    for parts in ([part], [empty, part], [part, empty]):
        for actual, expected in zip(merged(target, parts), part, strict=True):
            assert_same(actual, expected)


def test_parts_whose_lse_are_far_apart(target, rng):
    outs = normal(rng, (2, *Shape().arrays()[0]))
    lses = [np.full(SMALL.lse, value, np.float32) for value in (-1e5, 1.5e5)]
    out, lse = merged(target, zip(outs, lses, strict=True))
    assert_same(out, outs[1])
    assert_same(lse, lses[1])
