"""The kernels' extras: which calls build them, and how ``dbias`` is shared out."""

import itertools
import tracemalloc

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import (
    AttentionCall,
    BackwardCall,
    KeyValues,
    Origin,
    Scoring,
)
from portakern._dispatch import Route
from portakern._threads import thread_limit
from portakern_numba.launch.dbias import plan_chains
from tests.backends.numba.calls import NUMBA, run
from tests.support import cases, checks, oracle
from tests.support.accuracy import assert_same
from tests.support.cases import Shape, normal
from tests.support.spies import spy_on_loads


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("causal", False),
        ("float-mask", False),
        ("sinks", False),
        ("softcap", True),
        ("bias", True),
        ("alibi", True),
        ("dropout", True),
    ],
)
def test_only_calls_that_need_the_extras_build_them(rng, name, extras):
    options = cases.attention_options(rng, cases.SMALL)[name]
    with spy_on_loads("attention_kernels", "backward") as loads:
        checks.check_backward(NUMBA, *cases.backward_inputs(rng), **options)
    assert {load.extras for load in loads if load.name != "merge.merge"} == {extras}


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (7, 6, 3, 9), (300, 4, 4, 256), (70, 12, 2, 700)], ids=str
)
def test_no_two_chains_add_to_the_same_sums(sizes):
    batch, q_heads, kv_heads, length = sizes
    full = batch, q_heads, length, length
    for shape in itertools.product(*((size, 1) for size in full)):
        chains, sums = plan_chains((*full[:3], 8), kv_heads, shape)
        parts = sums[0] * (kv_heads if sums[1] > 1 else 1)
        assert parts == chains.batch * chains.kv_heads
        assert chains.batch <= batch
        assert chains.kv_heads <= kv_heads
        linear = batch * q_heads * length
        assert np.prod(sums) <= max(np.prod(shape), linear, 2**23)


@pytest.mark.parametrize(
    "size", [(1, 1, 150, 150), (1, 6, 150, 150), (70, 1, 150, 150)]
)
def test_chains_of_uneven_lengths(rng, size):
    inputs = cases.backward_inputs(rng, Shape((70,), 6, 3, 150, 150, 8))
    options = {"bias": normal(rng, size), "return_dbias": True}
    results = checks.gradients(NUMBA, *inputs, **options)
    with thread_limit(1):
        for pair in zip(
            checks.gradients(NUMBA, *inputs, **options), results, strict=True
        ):
            assert_same(*pair)
    expected = oracle.attention_backward(*inputs, **options)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=3e-5 * abs(wanted).max())


def test_dbias_needs_no_array_of_all_the_pairs(rng):
    # Heads of whole vectors on every CPU, or the gradients would have padded copies.
    dout, q, k, v = cases.backward_inputs(rng, Shape((128,), 4, 4, 128, 128, 16))
    options = {"bias": normal(rng, (1, 4, 128, 128)), "backend": "numba"}
    saved = pk.attention(q, k, v, return_lse=True, **options)
    pk.attention_backward(dout, q, k, v, *saved, return_dbias=True, **options)
    tracemalloc.start()
    results = pk.attention_backward(dout, q, k, v, *saved, return_dbias=True, **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - sum(x.nbytes for x in results) < 128 * options["bias"].nbytes / 16


@pytest.mark.parametrize("origin", [Origin(3, 5, 11), Origin(1, 2**32 + 5, 2**35 + 3)])
def test_dropout_counts_from_the_origin_as_array_code_does(rng, origin):
    q, k, v = cases.qkv(rng)
    seeds, rows = np.array([-1, 5], np.int32), np.array([2**32 + 7, 3])
    scoring = Scoring(0.2, origin=origin, dropout=0.5, seeds=seeds, batch_rows=rows)
    call = AttentionCall(q, KeyValues(k, v), scoring)
    expected, _ = Route("portable").dispatch(call)
    np.testing.assert_allclose(run(call)[0], expected, atol=1e-5)


@pytest.mark.parametrize("gives_rest", [False, True])
def test_huge_inexact_logits_of_a_decoding_step(rng, gives_rest):
    """Two kernels may round them apart by more than the weights can bear."""
    dout, q, k, v = cases.backward_inputs(rng, Shape((8,), 2, 2, 1, 40))
    inputs = q, KeyValues(k, v), Scoring(1e5)
    out, lse, *rest = run(
        AttentionCall(*inputs, return_lse=True, return_rest=gives_rest)
    )
    call = BackwardCall(*inputs, out, dout, lse, lse_rest=rest[0] if rest else None)
    np.testing.assert_allclose(run(call)[2].sum(2, keepdims=True), dout, 1e-5)
