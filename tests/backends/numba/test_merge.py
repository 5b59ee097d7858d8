"""``merge_attention``'s kernel reads its parts where they lie, whoever holds them."""

import sys
import tracemalloc
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import portakern as pk
from portakern import _dispatch
from portakern._contract.backend import DeclinedError
from portakern_numba.launch import merge
from tests.backends.numba.guards import EDGES, fenced_copy, fenced_target
from tests.support.accuracy import (
    assert_lse_close,
    assert_rows_close,
    assert_same,
    sum_dtype,
    tolerance,
)
from tests.support.cases import normal
from tests.support.spies import forget_plans
from tests.support.targets import DTYPES, open_target

pytestmark = pytest.mark.filterwarnings("error::portakern.FallbackWarning")


@pytest.fixture
def launches():
    with mock.patch.object(merge, "launch", wraps=merge.launch) as spy:
        yield spy


def draw(rng, count, shape, dtype="float32"):
    """Return "bhsd" parts. A quarter of their rows are empty, and hold NaN."""
    outs = normal(rng, (count, *shape), dtype)
    lses = 3 * normal(rng, (count, *shape[:-1]), sum_dtype(outs.dtype).name)
    empty = rng.random(lses.shape) < 0.25
    outs[empty], lses[empty] = np.nan, -np.inf
    return [*outs], [*lses]


def assert_merged(results, outs, lses, sinks=None):
    weights = np.exp(np.array(lses, np.float64))[..., None]
    total = weights.sum(0) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    values = np.where(weights > 0, np.array(outs).astype(np.float64), 0)
    with np.errstate(all="ignore"):
        out = np.where(total > 0, (weights * values).sum(0) / total, 0)
        lse = np.log(total[..., 0])
    assert [x.dtype for x in results] == [outs[0].dtype, lses[0].dtype]
    assert_rows_close(results[0], out, tolerance(None, outs[0].dtype))
    assert_lse_close(results[1], lse, tolerance(None, lses[0].dtype))


def scrambled(rng, array):
    """Copy to axes in any order, some reversed or with gaps, and at an odd address."""
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, -1, 2], array.ndim)
    shape = np.multiply(array.shape, abs(steps))[order]
    memory = np.zeros(1 + shape.prod() * array.itemsize, np.uint8)
    whole = np.ndarray(shape, array.dtype, memory, 1).transpose(np.argsort(order))
    view = whole[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("edge", EDGES)
def test_any_views_give_the_same_bits_and_stay_within_bounds(
    rng, launches, edge, dtype
):
    for trial in range(24):
        batch = [(), (2,), (2, 3), (3, 1, 2)][trial % 4]
        sizes = [1, 3], [1, 2, 37, 70], [1, 7, 16, 33, 130]
        shape = *batch, *(int(rng.choice(x)) for x in sizes)
        outs, lses = draw(rng, rng.choice([1, 2, 5]), shape, dtype)
        sinks = normal(rng, shape[-3], lses[0].dtype.name) if trial % 3 else None
        expected = pk.merge_attention(outs, lses, sinks=sinks)
        assert_merged(expected, outs, lses, sinks)

        layout = rng.choice(["bhsd", "bshd"]).item()
        turn = partial(np.swapaxes, axis1=-2, axis2=-3 if layout == "bshd" else -2)
        views = [
            [fenced_copy(scrambled(rng, x), edge) for x in arrays]
            for arrays in (map(turn, outs), lses)
        ]
        with fenced_target(edge):
            out, lse = pk.merge_attention(*views, sinks=sinks, layout=layout)
        assert out.flags.c_contiguous
        assert lse.flags.c_contiguous
        assert_same(turn(out), expected[0])
        assert_same(lse, expected[1])
    assert launches.call_count == 24


def test_many_parts_and_broadcast_ones(rng, launches):
    outs, lses = draw(rng, 300, (2, 3, 4, 20))
    outs[1] = np.broadcast_to(normal(rng, (3, 4, 1)), outs[0].shape)
    lses[1] = np.broadcast_to(np.float32(9), lses[0].shape)
    assert_merged(pk.merge_attention(outs, lses), outs, lses)
    assert launches.call_count == 1


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("axis", range(5))
def test_an_axis_may_be_empty(launches, axis, layout):
    shape = [0 if i == axis else 2 for i in range(5)]
    part, lses = np.ones(shape, np.float32), [np.zeros(shape[:-1], np.float32)] * 2
    part = part.swapaxes(2, 3) if layout == "bshd" else part
    out, lse = pk.merge_attention([part] * 2, lses, layout=layout)
    assert (out.shape, launches.call_count) == (part.shape, 1)
    assert_lse_close(lse, lses[0] + np.log(2), 1e-6)


def test_a_large_merge_copies_no_part_and_ignores_the_thread_count(rng, launches):
    outs, lses = draw(rng, 3, (2, 2, 4, 200, 64), "bfloat16")
    outs, lses = ([x.swapaxes(0, 1) for x in arrays] for arrays in (outs, lses))
    before, results = pk.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            pk.set_num_threads(threads)
            results.append(pk.merge_attention(outs, lses))
    finally:
        pk.set_num_threads(before)
    assert launches.call_args.args[-1] > 5e6  # enough work to share
    assert_merged(results[0], outs, lses)
    assert len({out.tobytes() + lse.tobytes() for out, lse in results}) == 1

    tracemalloc.start()
    pk.merge_attention(outs, lses)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * outs[0].nbytes


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_frameworks_get_numpys_bits_however_they_call(rng, launches, name, layout):
    outs, lses = draw(rng, 2, (2, 3, 3, 8), "bfloat16")
    sinks = [0.5, -1.0, 2.0]
    expected = pk.merge_attention(outs, lses, sinks=sinks, layout=layout)
    with open_target(name) as target:
        outs, lses = ([*map(target.put, arrays)] for arrays in (outs, lses))
        call = partial(pk.merge_attention, sinks=target.put(np.float32(sinks)))
        for results in (
            call(outs, lses, layout=layout, sinks=sinks),
            call(outs=outs, lses=lses, layout=layout),
            call(outs, lses, layout=layout),
            call(tuple(outs), tuple(lses), layout=layout),
        ):
            assert name == "jax" or results[0].is_contiguous()
            for actual, wanted in zip(results, expected, strict=True):
                assert_same(target.fetch(actual, like=outs[0]), wanted)
    assert launches.call_count == 5


def test_lists_of_tensors_share_numpys_plan(rng):
    outs, lses = draw(rng, 2, (2, 3, 8))
    tensors = [[*map(torch.from_numpy, arrays)] for arrays in (outs, lses)]
    pk.merge_attention(tensors[0][:1], tensors[1][:1])  # It meets the library.
    forget_plans()
    pk.merge_attention(outs, lses)
    with mock.patch("portakern._plans.signature.Tape", side_effect=AssertionError):
        assert_merged([x.numpy() for x in pk.merge_attention(*tensors)], outs, lses)


def test_what_a_framework_records_is_array_code(launches):
    out, lse = torch.ones(2, 4, requires_grad=True), torch.zeros(2)
    assert pk.merge_attention([out], [lse])[0].requires_grad
    traced, _ = jax.jit(pk.merge_attention)([np.ones((2, 4))], [np.zeros(2)])
    assert (traced.sum(), launches.call_count) == (8, 0)


def test_without_the_kernel_it_falls_back_with_one_warning(rng, monkeypatch):
    refuse = mock.Mock(side_effect=DeclinedError("Numba is not installed"))
    monkeypatch.setattr(merge, "load_kernel", refuse)
    monkeypatch.setattr(_dispatch, "_reported", set())
    merge._prepare.cache_clear()
    outs, lses = draw(rng, 2, (2, 3, 8))
    with pytest.warns(pk.FallbackWarning, match="merge_attention: Numba is") as caught:
        results = [pk.merge_attention(outs, lses) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_merged(results[1], outs, lses)
