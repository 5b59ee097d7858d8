"""The oracle against hand-worked values, PyTorch and finite differences."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close
from tests.support.cases import SMALL, Shape, normal

every_option = pytest.mark.parametrize("name", cases.ATTENTION_OPTIONS)


def assert_equal(actual, expected):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)


def bias_key_by_key(shape, causal=False, window=None, key_range=None, **options):
    """Spell out the documented conditions, with no array arithmetic."""
    batch, q_len, kv_len = shape.batch, shape.q_len, shape.kv_len
    offsets = np.atleast_1d(options.get("q_offset", kv_len - q_len))
    offsets = np.broadcast_to(offsets.reshape(len(offsets), -1), (*batch, q_len))
    slopes = options.get("alibi_slopes", np.zeros(shape.q_heads)).astype(float)
    left, right = (np.inf if x is None else x for x in window or (None, None))
    start, stop = key_range or (None, None)
    starts = np.broadcast_to(-np.inf if start is None else start, (*batch, q_len))
    stops = np.broadcast_to(np.inf if stop is None else stop, (*batch, q_len))
    bias = np.full((*shape.lse, kv_len), -np.inf)
    for b, i, j in np.ndindex(*batch, q_len, kv_len):
        p = offsets[b, i] + i
        in_window = p - left <= j <= (p if causal else p + right)
        if in_window and starts[b, i] <= j < stops[b, i]:
            bias[b, :, i, j] = -slopes * abs(p - j)
    bias += options.get("bias", 0)
    mask = options.get("mask", np.True_)
    if mask.dtype == bool:
        return torch.tensor(np.where(mask, bias, -np.inf))
    return torch.tensor(
        np.where(mask == np.finfo(mask.dtype).min, -np.inf, bias + mask)
    )


def in_torch(q, k, v, bias, /, scale=None, softcap=None, sinks=None, **options):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    # A sink far below every score stands for none, and keeps empty rows finite.
    sinks = torch.tensor(np.full(q.shape[1], -1e4) if sinks is None else sinks).double()
    scores = torch.cat(
        [scores + bias, sinks[:, None, None].expand(q[..., :1].shape)], -1
    )
    weights = scores.softmax(-1)[..., :-1]
    dropout = options.get("dropout"), options.get("seed")
    weights = weights * torch.tensor(oracle.dropout_factors(weights.shape, *dropout))
    return weights @ v, scores.logsumexp(-1)


@every_option
def test_attention_and_its_gradients_against_autograd(rng, name):
    options = cases.attention_options(rng, SMALL)[name]
    dout, *inputs = cases.backward_inputs(rng, SMALL, "float64")
    dlse = normal(rng, SMALL.lse, "float64")
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    added = bias_key_by_key(SMALL, **options).requires_grad_()
    results = in_torch(*leaves, added, **options)
    torch.autograd.backward(results, [torch.tensor(dout), torch.tensor(dlse)])

    out, lse = oracle.attention(*inputs, **options)
    assert_equal(out, results[0])
    assert_equal(np.maximum(lse, -1e4), results[1])
    gradients = oracle.attention_backward(dout, *inputs, dlse=dlse, **options)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert_equal(gradient, leaf.grad)
    if "bias" in options:
        options |= {"dlse": dlse, "return_dbias": True}
        *_, dbias = oracle.attention_backward(dout, *inputs, **options)
        assert_equal(dbias, added.grad.sum_to_size(dbias.shape))


@every_option
def test_gradients_against_finite_differences(rng, name):
    options = cases.attention_options(rng, SMALL)[name]
    dout, *inputs = cases.backward_inputs(rng, SMALL, "float64")
    dlse = normal(rng, SMALL.lse, "float64")

    def loss(i, step):
        moved = *inputs[:i], inputs[i] + step, *inputs[i + 1 :]
        out, lse = oracle.attention(*moved, **options)
        return np.sum(out * dout) + np.sum(np.where(lse == -np.inf, 0, lse) * dlse)

    gradients = oracle.attention_backward(dout, *inputs, dlse=dlse, **options)
    for i, gradient in enumerate(gradients):
        direction = normal(rng, gradient.shape, "float64")
        slope = (loss(i, 1e-5 * direction) - loss(i, -1e-5 * direction)) / 2e-5
        assert np.sum(gradient * direction) == pytest.approx(slope, 1e-6, 1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_against_pytorchs_own(rng, causal):
    inputs = cases.qkv(rng, SMALL, "float64")
    expected = functional.scaled_dot_product_attention(
        *map(torch.tensor, inputs), is_causal=causal, enable_gqa=True
    )
    swapped = (x.swapaxes(1, 2) for x in inputs)
    out, _ = oracle.attention(*swapped, causal=causal, q_offset=0, layout="bshd")
    assert_equal(out.swapaxes(1, 2), expected)


@pytest.mark.parametrize("inverse", [False, True])
def test_rope_is_a_complex_product(rng, inverse):
    x, angles = normal(rng, (2, 3, 5, 10), "float64"), normal(rng, (9, 4), "float64")
    turns = torch.tensor(np.exp(-1j * angles if inverse else 1j * angles))[2:7]
    rows = np.cos(angles), np.sin(angles)
    options = {"offset": 2, "rotary_dim": 8, "inverse": inverse}

    pairs = torch.view_as_complex(torch.tensor(x[..., :8].reshape(2, 3, 5, 4, 2)))
    out = oracle.rope(x, *rows, interleaved=True, **options)
    assert_equal(out[..., :8], torch.view_as_real(pairs * turns).flatten(-2))
    halves = torch.tensor(x[..., :4] + 1j * x[..., 4:8]) * turns
    expected = np.concat([halves.real.numpy(), halves.imag.numpy(), x[..., 8:]], -1)
    assert_equal(oracle.rope(x, *rows, **options), expected)


def test_the_norm_against_pytorchs_own(rng):
    x, weight = normal(rng, (5, 3, 8), "float64"), normal(rng, 24, "float64")
    still = np.ones((5, 4)), np.zeros((5, 4))
    q, k = oracle.qk_norm_rope(x, x, weight[:8], weight, *still, eps=0.1, layout="bshd")
    x, weight = torch.tensor(x), torch.tensor(weight)
    assert_equal(q, functional.rms_norm(x, [8], weight[:8], 0.1))
    assert_equal(k, functional.rms_norm(x, [3, 8], weight.reshape(3, 8), 0.1))


def test_the_indexer_and_sparse_attention_against_pytorch(rng):
    shape = Shape((2,), 4, 1, 5, 30, 8)
    inputs = cases.qkv(rng, shape, "float64")
    weights = normal(rng, shape.lse, "float64")
    q, k, v = map(torch.tensor, inputs)
    best = (torch.tensor(weights)[..., None] * (q @ k.mT).relu()).sum(1, True)
    best = best.sort(descending=True, stable=True, dim=-1)
    indices, scores = oracle.lightning_indexer(*inputs[:2], weights, 7)
    assert_equal(indices, best.indices[..., :7])
    assert_equal(scores, best.values[..., :7])

    indices[..., 0] = indices[..., 1]
    picks = torch.arange(2)[:, None, None], 0, torch.tensor(indices[:, 0]).long()
    attend = functional.scaled_dot_product_attention
    expected = attend(q.transpose(1, 2), k[picks], v[picks]).transpose(1, 2)
    assert_equal(oracle.sparse_attention(*inputs, indices)[0], expected)


def test_values_worked_by_hand():
    q, k, v = np.ones((1, 1)), np.log([[1.0], [3.0]]), np.array([[4.0], [8.0]])
    out, lse = oracle.attention(q, k, v, sinks=[np.log(4)])
    assert_equal([out[0, 0], lse[0]], [(4 + 3 * 8) / 8, np.log(8)])
    assert_equal(oracle.rope(np.array([[1.0, 2.0]]), [[0.0]], [[1.0]]), [[-2, 1]])


@pytest.mark.parametrize("fault", [1e-3, np.nan])
def test_the_comparison_notices_one_wrong_value(rng, fault):
    expected = normal(rng, (1000, 32))
    actual = expected.copy()
    actual[777, 5] += fault
    with pytest.raises(AssertionError, match="1 of 1000 rows"):
        assert_rows_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_answers_that_its_authors_published(given, expected):
    words = [np.array([int(word, 16)], np.uint64) for word in given.split()]
    results = oracle.philox(words[:4], words[4:])
    assert " ".join(f"{word[0]:08x}" for word in results) == expected
