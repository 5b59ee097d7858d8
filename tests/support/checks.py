"""Run an operation on a target, compare it with the oracle, and return its results."""

from functools import partial

import numpy as np

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import (
    GRADIENT_FACTOR,
    assert_lse_close,
    assert_rows_close,
    sum_dtype,
    tolerance,
    typical_norm,
)


def check_rope(target, x, cos, sin, **options):
    out = target.run(pk.rope, x, cos, sin, **options)
    assert out.dtype.name == x.dtype.name
    expected = oracle.rope(x, cos, sin, **options)
    assert_rows_close(out, expected, tolerance(target, x.dtype))
    return out


def check_qk_norm_rope(target, q, k, *others, **options):
    outs = target.run(pk.qk_norm_rope, q, k, *others, **options)
    expected = oracle.qk_norm_rope(q, k, *others, **options)
    for x, out, wanted in zip((q, k), outs, expected, strict=True):
        assert out.dtype.name == x.dtype.name
        assert_rows_close(out, wanted, tolerance(target, x.dtype))
    return outs


def check_attention(target, q, k, v, **options):
    results = target.run(pk.attention, q, k, v, return_lse=True, **options)
    assert_attended(target, q, results, oracle.attention(q, k, v, **options))
    return results


def check_weights(target, q, k, **options):
    weights = target.run(pk.attention_weights, q, k, **options)
    expected = oracle.attention_weights(q, k, **options)
    assert weights.dtype.name == q.dtype.name
    assert_rows_close(weights, expected, tolerance(target, q.dtype))
    assert not weights[expected == 0].any(), "a hidden or dropped key has no weight"
    return weights


def check_sparse(target, q, *others, **options):
    results = target.run(pk.sparse_attention, q, *others, return_lse=True, **options)
    assert_attended(target, q, results, oracle.sparse_attention(q, *others, **options))
    return results


def assert_attended(target, q, results, expected):
    out, lse = results
    assert (out.dtype.name, lse.dtype) == (q.dtype.name, sum_dtype(q.dtype.type))
    assert_rows_close(out, expected[0], tolerance(target, q.dtype))
    assert_lse_close(lse, expected[1], tolerance(target, q.dtype))
    assert not out[~expected[0].any(-1)].any(), "a query that sees no key gets zeros"


def _passes(module, inputs):
    """Indices after q, k and v make the two passes sparse."""
    name = "attention" if len(inputs) == 3 else "sparse_attention"
    return getattr(module, name), getattr(module, f"{name}_backward")


def gradients(
    target, dout, *inputs, dlse=None, sinks=None, return_dbias=False, **options
):
    """Run the forward pass and then the backward one."""
    forward, backward = _passes(pk, inputs)
    saved = target.run(forward, *inputs, sinks=sinks, return_lse=True, **options)
    options = options | {"dlse": dlse, "return_dbias": return_dbias}
    return target.run(backward, dout, *inputs, *saved, **options)


def check_backward(target, dout, *inputs, **options):
    """A bias's gradient is checked too."""
    options.setdefault("return_dbias", "bias" in options)
    results = gradients(target, dout, *inputs, **options)
    assert_gradients(target, results, dout, *inputs, **options)
    return results


def assert_gradients(
    target, results, dout, *inputs, dlse=None, return_dbias=False, **options
):
    (q, k, v, *_), (forward, backward) = inputs, _passes(oracle, inputs)
    backward = partial(backward, dout, *inputs, return_dbias=return_dbias, **options)
    # dq and dk are differences of two terms, which cancel when one key has all the
    # weight. This dlse removes the second term; a quarter of the first is the floor.
    products = oracle.wide(dout) * forward(*inputs, **options)[0]
    delta = oracle.heads_first(products, options.get("layout")).sum(-1)
    inputs = (q, k, v, options["bias"]) if return_dbias else (q, k, v)
    for x, *gradient in zip(
        inputs, results, backward(dlse=dlse), backward(dlse=delta), strict=True
    ):
        assert (gradient[0].dtype.name, gradient[0].shape) == (x.dtype.name, x.shape)
        actual, wanted, term = np.atleast_1d(*gradient)
        limit = GRADIENT_FACTOR * tolerance(target, q.dtype, x.dtype)
        unused = ~(wanted.any(-1) | term.any(-1))
        # Rounding out to half precision errs by a share of each row's own term, so
        # there the rows that take no part must not thin the floor.
        floor = typical_norm(term[~unused] if q.itemsize == 2 else term) / 4
        assert_rows_close(actual, wanted, limit, floor=floor)
        assert not actual[unused].any(), "what takes no part gets a zero gradient"


def check_indexer(target, q, k, weights, top_k, **options):
    """Demand the exact answer, which suits whole-number inputs."""
    inputs = q, k, weights, top_k
    results = target.run(pk.lightning_indexer, *inputs, return_scores=True, **options)
    assert [x.dtype for x in results] == [np.int32, sum_dtype(q.dtype.type)]
    expected = oracle.lightning_indexer(*inputs, **options)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_array_equal(actual, wanted)
    return results
