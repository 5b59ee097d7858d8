"""Biases, their gradients, ALiBi and large scores, where Neuron's limits show."""

from itertools import product

import numpy as np
import pytest

import portakern as pk
from portakern._contract.calls import AttentionCall, BackwardCall
from portakern._contract.fields import build
from portakern._dispatch import Route
from tests.backends.nki.targets import TARGET, open_model
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same
from tests.support.cases import Shape, backward_inputs, normal, qkv
from tests.support.checks import (
    assert_gradients,
    check_attention,
    check_backward,
    check_indexer,
    gradients,
)

SHAPE = Shape((3,), 4, 2, 5, 9, 8)
LOWEST = np.finfo(np.float32).min


def run(kind, **fields):
    return Route("nki").dispatch(build(kind, fields | {"scale": 8**-0.5}))


@pytest.mark.parametrize(
    "size", [(2, 650, 650), (1, 1, 650), (1, 650, 1), (2, 1, 1)], ids=str
)
def test_dbias_where_steps_are_left_out(chip, rng, size):
    shape = Shape((), 2, 1, 650, 650, 8)
    options = {"bias": normal(rng, size), "dlse": normal(rng, shape.lse)}
    check_backward(TARGET, *backward_inputs(rng, shape), window=(9, 0), **options)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("size", list(product((3, 1), (4, 1), (5, 1))), ids=str)
def test_dbias_has_the_same_bits_on_one_core(rng, size, kv_heads):
    inputs = backward_inputs(rng, SHAPE._replace(kv_heads=kv_heads))
    bias, results = cases.bias(rng, (*size, 9)), []
    for cores in 1, 2:
        with open_model(cores=cores):
            results.append(check_backward(TARGET, *inputs, bias=bias)[3])
    assert_same(*results)


def test_a_broadcast_view_gets_a_gradient_for_each_element(nki, rng):
    bias = np.broadcast_to(normal(rng, 9), (1, 4, 1, 9))
    check_backward(nki, *backward_inputs(rng, SHAPE), bias=bias)


def test_a_bias_and_a_mask_are_never_added_in_memory(chip, rng):
    bias, mask = normal(rng, (1, 4, 5, 9)), normal(rng, (3, 1, 1, 9))
    check_backward(TARGET, *backward_inputs(rng, SHAPE), bias=bias, mask=mask)
    tensors = [x for program in chip.programs for x in program if type(x) is tuple]
    shapes = {x[0] for x in tensors if x[-1] == "float32" and x[0][-1] == 9}
    assert sorted(map(np.prod, shapes)) == [mask.size, bias.size]


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("size", [(3, 4, 5, 9), (3, 1, 1, 9), (1, 1, 5, 9)], ids=str)
def test_a_mask_has_a_gradient_too(nki, rng, size, with_bias):
    dout, q, k, v = backward_inputs(rng, SHAPE)
    mask = cases.float_mask(rng, size, "float32")
    bias = cases.bias(rng, (1, 4, 5, 9)) if with_bias else None
    fields = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias}
    out, lse = run(AttentionCall, **fields, return_lse=True)
    results = run(
        BackwardCall, **fields, result=out, dout=dout, lse=lse, return_dmask=True
    )
    swapped = {"bias": np.where(mask > LOWEST, mask, -np.inf), "mask": bias}
    assert_gradients(nki, results, dout, q, k, v, return_dbias=True, **swapped)


def test_dbias_is_zero_at_hidden_keys_beside_a_nan(nki, rng):
    dout, q, k, v = backward_inputs(rng, SHAPE)
    v[:, :, 0] = np.nan
    options = {"bias": normal(rng, (5, 9)), "causal": True, "return_dbias": True}
    *_, dbias = gradients(nki, dout, q, k, v, **options)
    assert_same(np.nan_to_num(dbias, nan=1), np.tri(5, 9, 4, np.float32))


def test_the_lowest_biases_differ_from_each_other_and_from_hiding(nki, rng):
    """The lowest float32 is also what range_select fills with."""
    bias = np.full((5, 600), LOWEST)
    bias[1, 550], bias[2, :520], bias[3] = np.nextafter(LOWEST, 0), -np.inf, -np.inf
    inputs = backward_inputs(rng, Shape((), 1, 1, 5, 600, 8))
    options = {"bias": bias, "key_range": (3, 590), "mask": np.arange(600) % 7 > 0}
    check_attention(nki, *inputs[1:], **options)
    check_backward(nki, *inputs, **options)


def test_a_float64_bias_saturates(nki, rng):
    q, k, v = qkv(rng, Shape((), 1, 1, 4, 2))
    bias = np.array([[-1e300, -np.inf], [0, 1e300], [-np.inf] * 2, [np.nan, 0]])
    out = nki.run(pk.attention, q, k, v, bias=bias)
    assert_rows_close(out[:, :3], np.eye(3, 2) @ v, 1e-5)
    assert np.isnan(out[:, 3]).all()


def test_a_mask_and_a_bias_may_overflow_together(nki, rng):
    added = np.where(np.arange(5)[:, None] % 2, -3e38, 0).astype(np.float32)
    inputs = backward_inputs(rng, SHAPE)
    hidden = gradients(nki, *inputs, bias=np.where(added, -np.inf, added))
    overflowed = gradients(nki, *inputs, mask=added, bias=added)
    for pair in zip(overflowed, hidden, strict=True):
        assert_same(*pair)


def test_alibi_far_into_a_cache(chip, rng):
    """Here ``slope * j`` would be off by up to 2e-3."""
    arrays = qkv(rng, Shape((), 1, 1, 3, 70_001, 8))
    check_attention(TARGET, *arrays, alibi_slopes=np.float32([0.7]))


@pytest.mark.parametrize("kind", ["q_offset", "q_offsets"])
def test_distances_are_exact_where_float32_skips_positions(chip, kind):
    """The model would take minutes over this many keys, so read what it is given."""
    from portakern_nki.launch.addends import alibi_table

    q, k = (np.broadcast_to(np.float32(0), (1, 1, n, 8)) for n in (8, 2**24))
    fields = {"q": q, "k": k, "scale": 1.0, "alibi_slopes": np.float32([1])}
    fields[kind] = 2**24 - 3 if kind == "q_offset" else np.array([[2**24 - 3]])
    nearest, past, _ = alibi_table(build(AttentionCall, fields))[0, 0].T
    distances = (np.float32(2**24 - 2) - nearest) - past
    assert distances.tolist() == list(range(1, -7, -1))


def test_the_indexer_places_each_query(nki, rng):
    inputs = cases.indexer_inputs(rng, Shape((2,), 2, 1, 140, 600, 8))
    offsets = rng.integers(-150, 600, (2, 140))
    check_indexer(nki, *inputs, 8, causal=True, q_offset=offsets)


def test_only_a_coarse_lse_in_host_memory_is_taken_again(chip, rng):
    dout, q, k, v = backward_inputs(rng, SHAPE)
    for fill, count in (-100, 0), (-1e9, 1):
        check_backward(TARGET, dout, q * 0, k, v, mask=np.float32([fill]))
        assert chip.launches.count("softmax_sums") == count


def test_some_of_the_keys_get_their_share_from_the_rest_of_lse(nki, rng):
    dout, q, k, v = backward_inputs(rng, SHAPE)
    mask = np.float32([-1e9, 0, -np.inf, -3e38, 1e9]).reshape(1, 1, 5, 1)
    fields = {"q": q * 0, "k": k, "v": v, "mask": mask}
    out, lse, rest = run(AttentionCall, **fields, return_lse=True, return_rest=True)
    expected = np.broadcast_to(np.log([9, 1, 1, 9, 9]), rest.shape)
    np.testing.assert_allclose(rest, expected, atol=nki.float32_tolerance)

    fields |= {"k": k[:, :, :4], "v": v[:, :, :4], "result": out, "dout": dout}
    *_, dv = run(BackwardCall, **fields, lse=lse, lse_rest=rest)
    *_, expected = oracle.attention_backward(dout, q * 0, k, v, mask=mask)
    assert_rows_close(dv, expected[:, :, :4], nki.float32_tolerance)
