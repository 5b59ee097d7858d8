"""One small check of every public call, for libraries too slow for the whole suite."""

from dataclasses import dataclass

import numpy as np

import portakern as pk
from tests.support import caches, cases, checks, oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.targets import Target

SHAPE = cases.Shape((2,), 4, 2, 3, 9, 8)


@dataclass(frozen=True)
class _PlainTarget(Target):
    def fetch(self, result, like):
        assert type(result) is type(like)
        return self.get(result)


def plain_target(backend, put, get):
    """Make a target of arrays that need have no device."""
    return _PlainTarget("plain", backend, put, get)


def attention(target, rng, dtype):
    options = cases.attention_options(rng, SHAPE)["everything"] | {"layout": "bshd"}
    inputs = cases.backward_inputs(rng, SHAPE, dtype, layout="bshd")
    checks.check_attention(target, *inputs[1:], **options)
    checks.check_backward(target, *inputs, causal=True, layout="bshd")


def scores(target, rng, dtype):
    dout, q, k, v = cases.backward_inputs(rng, SHAPE, dtype)
    bias, slopes = cases.bias(rng, (1, 4, 1, 9)), cases.alibi_slopes(4)
    # The first head's scores are equal, and too large for lse.
    q[:, 0], slopes[0], bias[:, 0] = 0, 0, -1e30
    options = {"causal": True, "q_offset": rng.integers(9, size=(2, 3))}
    checks.check_backward(
        target, dout, q, k, v, bias=bias, alibi_slopes=slopes, **options
    )


def dropout_and_weights(target, rng, dtype):
    """Only once: ndonnx takes seconds over the generator's hundreds of operations."""
    q, k, _ = cases.qkv(rng, SHAPE, dtype)
    checks.check_weights(target, q, k, dropout=0.3, seed=np.array([2**40 + 3]))


def far_ranges(target, rng, dtype):
    checks.check_attention(
        target,
        *cases.qkv(rng, SHAPE, dtype),
        window=(2**40, 0),
        q_offset=np.array([2**40 + 2, 1]),
        key_range=(None, np.array([[2**32 + 1], [3]], np.uint64)),
    )


def no_keys(target, rng, dtype):
    checks.check_attention(target, *cases.qkv(rng, SHAPE._replace(kv_len=0), dtype))


def rope(target, rng, dtype):
    (q, k, _), tables = cases.qkv(rng, SHAPE, dtype), cases.tables(rng, (9, 4))
    checks.check_rope(target, q, *tables, positions=np.array([8, 0, 3], np.int16))
    weights = cases.normal(rng, 8), cases.normal(rng, 16)
    inputs = q, k[:, :, :3], *weights, *tables
    checks.check_qk_norm_rope(
        target, *inputs, offset=np.array([1, 6]), interleaved=True
    )


def numpy_options_and_out(target, rng, dtype):
    x, tables = cases.normal(rng, (2, 2, 1, 3, 8), dtype), cases.tables(rng, (9, 4))
    out = target.put(np.zeros_like(x))
    assert pk.rope(target.put(x), *tables, positions=[4, 0, 2], out=out) is out
    expected = oracle.rope(x, *tables, positions=np.array([4, 0, 2]))
    assert_rows_close(target.get(out), expected, tolerance(target, dtype))


def indexer_and_sparse(target, rng, dtype):
    inputs = cases.indexer_inputs(rng, SHAPE, dtype)
    indices, _ = checks.check_indexer(target, *inputs, 10, causal=True)
    checks.check_sparse(target, *cases.qkv(rng, SHAPE, dtype), indices)


def patterns(target, rng, dtype):
    """One call with few pairs, for which ndonnx still takes seconds."""
    dout, *inputs = cases.backward_inputs(rng, cases.Shape((1,), 2, 1, 2, 3, 8), dtype)
    inputs, options = (*inputs, np.array([[1, 0]])), {"block_size": (2, 2)}
    out, lse = oracle.sparse_attention(*inputs, **options)
    backward = pk.sparse_attention_backward
    results = target.run(backward, dout, *inputs, out.astype(dtype), lse, **options)
    checks.assert_gradients(target, results, dout, *inputs, **options)


def eight_bits(target, rng, dtype):
    k, v, options = caches.contiguous(rng, SHAPE, "int8").arguments("bshd")
    q, _, _ = cases.qkv(rng, SHAPE, dtype, layout="bshd")
    checks.check_attention(target, q, k, v, **options)


def pages(target, rng, dtype):
    k, v, options = caches.paged(rng, SHAPE, 4, "int8", holes=0.3).arguments("bshd")
    q, _, _ = cases.qkv(rng, SHAPE, dtype, layout="bshd")
    checks.check_attention(target, q, k, v, **options, causal=True, q_offset=[8, 2])


def quantize(target, rng, dtype):
    x = cases.normal(rng, (4, 8), dtype)
    x[0], x[1, 2], x[2, :4] = 0, np.nan, [254, 1, 3, -5]
    results = pk.quantize(target.put(x))
    for actual, wanted in zip(results, pk.quantize(x), strict=True):
        np.testing.assert_array_equal(target.get(actual), wanted, strict=True)


def merge(target, rng, dtype):
    q, k, v = cases.qkv(rng, SHAPE, dtype)
    halves = [oracle.attention(q, k[:, :, i::2], v[:, :, i::2]) for i in range(2)]
    outs = [target.put(out.astype(dtype)) for out, _ in halves]
    lses = [lse for _, lse in halves]
    results = [target.get(x) for x in pk.merge_attention(outs, lses)]
    checks.assert_attended(target, q, results, oracle.attention(q, k, v))


def builders(target, rng, dtype):
    def assert_same(build, values):
        for actual, wanted in zip(
            build(target.put(values)), build(values), strict=True
        ):
            np.testing.assert_array_equal(target.get(actual), wanted, strict=True)

    places = np.array([[0, 2], [5, 1]]).astype(dtype)
    assert_same(lambda x: pk.rope_tables(x, 4, dtype=dtype), places)
    assert_same(lambda x: pk.axial_rope_tables(x, (2, 4)), places)
    assert_same(
        lambda x: pk.rope_tables_from_config({"head_dim": 4}, 3, like=x), places
    )
    assert_same(lambda x: pk.packed_key_range(x, causal=True), np.array([0, 2, 5]))
    assert_same(lambda x: [pk.neighborhood_indices((3, 4), 2, like=x)], places)


CHECKS = [
    attention,
    scores,
    dropout_and_weights,
    far_ranges,
    no_keys,
    rope,
    numpy_options_and_out,
    indexer_and_sparse,
    patterns,
    eight_bits,
    pages,
    quantize,
    merge,
    builders,
]
