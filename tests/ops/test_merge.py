from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

import portakern as pk
import portakern_numba
from portakern._contract.backend import DeclinedError
from tests.support import oracle
from tests.support.accuracy import assert_same
from tests.support.cases import SMALL, Shape, normal, qkv
from tests.support.checks import assert_attended, check_attention
from tests.support.targets import DTYPES


def merged(target, parts, **options):
    """A merge names no back end, so the portable targets have the kernel decline."""
    outs, lses = target.put_all(tuple(zip(*parts, strict=True)))
    kernel = (
        portakern_numba.merge_parts if target.backend != "portable" else DeclinedError
    )
    with (
        mock.patch.object(portakern_numba, "merge_parts", side_effect=kernel) as spy,
        mock.patch("portakern._libraries.numpy.warn_once") as fell_back,
    ):
        results = pk.merge_attention(outs, lses, **options)
    if target.backend == "numba":
        assert (spy.call_count, fell_back.call_count) == (1, 0)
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


def test_parts_whose_lse_are_at_the_limits(target, rng):
    outs, most = normal(rng, (2, 4, 8)), np.finfo(np.float32).max
    lses = np.float32([[most, -most, most, -most], [most, -most, -most, -np.inf]])
    out, lse = merged(target, zip(outs, lses, strict=True))
    assert_same(out, np.concatenate([outs[:, :2].sum(0) / 2, outs[0, 2:]]))
    assert_same(lse, lses[0])


@pytest.mark.parametrize("sinks", [None, [1.5]])
def test_a_query_that_no_part_saw_gets_zeros(target, sinks):
    part = np.full((1, 3, 8), np.nan, np.float32), np.full((1, 3), -np.inf, np.float32)
    out, lse = merged(target, [part, part], sinks=sinks)
    assert_same(out, np.zeros_like(part[0]))
    assert_same(lse, np.full_like(part[1], sinks[0] if sinks else -np.inf))


@pytest.mark.parametrize("part", [0, 1])
def test_a_visible_nan_reaches_only_its_own_row(target, rng, part):
    outs, lses = normal(rng, (2, 5, 8)), normal(rng, (2, 5))
    outs[part, :2, 3], lses[part, 1] = np.nan, -1e4  # Its weight rounds to zero.
    lses[part, 2:4], lses[1 - part, 3] = np.nan, -np.inf
    out, lse = merged(target, zip(outs, lses, strict=True))
    assert np.isnan(out).sum(-1).tolist() == [1, 1, 8, 8, 0]
    assert np.isnan(lse).tolist() == [False, False, True, True, False]
