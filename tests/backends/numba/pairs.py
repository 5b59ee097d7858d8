"""What products of bfloat16 pairs could get wrong, and those of floats cannot.

A pair joins two keys, two queries or two channels, of which only one may take part.
"""

import hashlib
import itertools

import numpy as np

import portakern as pk
from tests.backends.numba.calls import NUMBA
from tests.support import cases, checks
from tests.support.accuracy import assert_same, tolerance
from tests.support.cases import Shape, normal

# Odd sizes, over more than one tile and panel. Only even heads are read in place.
SHAPES = [Shape((1,), 2, 1, 139, 301, 16, 6), Shape((2,), 1, 1, 67, 101, 7, 19)]


def _results(dout, q, k, v, **options):
    saved = NUMBA.run(pk.attention, q, k, v, return_lse=True, **options)
    return *saved, *NUMBA.run(pk.attention_backward, dout, q, k, v, *saved, **options)


def _hidings(rng, shape):
    """Yield options, with the queries and keys that they leave out."""
    queries, keys = np.arange(shape.q_len), np.arange(shape.kv_len)
    for start, stop in (1, 100), (2, 99), (33, 34):
        hidden = (keys < start) | (keys >= stop)
        yield {"key_range": (start, stop)}, queries < 0, hidden
    idle, hidden = rng.random(shape.q_len) < 0.3, rng.random(shape.kv_len) < 0.3
    for causal in (False, True):
        yield {"mask": ~idle[:, None] & ~hidden, "causal": causal}, idle, hidden
    # The second half sees other keys than the first, and key 35 lies between them.
    late = queries >= 64
    ranges = np.where(late, 36, 3)[None], np.where(late, 99, 35)[None]
    hidden = (keys < 3) | (keys == 35) | (keys >= 99)
    yield {"key_range": ranges}, queries < 0, hidden
    # A range hides key 35 from the first half, and the mask from the second.
    options = {"key_range": (0, ranges[1]), "mask": ~late[:, None] | (keys != 35)}
    yield options, queries < 0, (keys == 35) | (keys >= 99)


def check_hidden_partners():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        inputs = cases.backward_inputs(rng, shape, "bfloat16")
        for options, idle, hidden in _hidings(rng, shape):
            checks.check_backward(NUMBA, *inputs, **options)
            expected = _results(*inputs, **options)
            # Even and odd channels lie in different halves of a lane.
            for channels, poison in (np.s_[:], np.inf), (2, np.nan), (3, np.nan):
                poisoned = [x.copy() for x in inputs]
                for x, rows in zip(poisoned, (idle, idle, hidden, hidden), strict=True):
                    x[:, :, rows, channels] = poison
                for pair in zip(_results(*poisoned, **options), expected, strict=True):
                    assert_same(*pair)


def check_visible_nan():
    for key in (40, 41):
        q, k, v = cases.qkv(np.random.default_rng(0), SHAPES[0], "bfloat16")
        v[0, 0, key, 1] = np.nan
        is_nan = np.isnan(NUMBA.run(pk.attention, q, k, v))
        assert is_nan[..., 1].all()
        assert not np.delete(is_nan, 1, -1).any()
        k[0, 0, key, 3] = np.nan
        assert np.isnan(NUMBA.run(pk.attention, q, k, v)).all()


def check_logits_are_not_rounded():
    """Scaling q first would round it again, and so would summing rounded weights."""
    q, k, v = cases.qkv(np.random.default_rng(0), SHAPES[0], "bfloat16")
    options = {"scale": 0.7, "return_lse": True}
    _, lse = NUMBA.run(pk.attention, q, k, v, **options)
    _, expected = NUMBA.run(pk.attention, q.astype("float32"), k, v, **options)
    np.testing.assert_allclose(lse, expected, tolerance(NUMBA, "float32"))


def check_one_key_has_no_score_gradient():
    """Its weight is exactly 1, whatever dropout's factor and the dtype of dout."""
    rng = np.random.default_rng(0)
    dout, q, k, v = cases.backward_inputs(rng, SHAPES[0], "bfloat16")
    for given in (dout, normal(rng, dout.shape)):
        dq, dk, dv = checks.gradients(NUMBA, given, q, k, v, window=(0, 0))
        assert abs(np.concatenate([dq, dk], None)).max() < 1e-5
        assert abs(dv).max() > 1
    out = NUMBA.run(pk.attention, q, k, v, window=(0, 0), dropout=0.3, seed=1)
    kept = v[:, :, -q.shape[2] :].astype(np.float32) * np.float32(1 / 0.7)
    assert 0.6 < np.mean(out != 0) < 0.8
    assert ((out == 0) | (out == kept.astype("bfloat16"))).all()


def check_huge_logits():
    """Backward must know the forward kernel's lse, whichever each of them is."""
    x = normal(np.random.default_rng(0), (50, 1, 1, 128), "bfloat16") * 1024
    x, v = x.astype("bfloat16"), np.ones((50, 1, 4, 1), "bfloat16")
    dtypes, limit = ("bfloat16", "float32"), tolerance(NUMBA, "bfloat16")
    for q_len, written, given in itertools.product((1, 20), dtypes, dtypes):
        q, k = x.repeat(q_len, 2), x.repeat(4, 2)
        dout = np.ones((50, 1, q_len, 1), "bfloat16")
        out = np.empty(dout.shape, written)
        out, lse = NUMBA.run(pk.attention, q, k, v, out=out, return_lse=True)
        inputs = dout, q, k, v, out.astype(given), lse
        dq, dk, dv = NUMBA.run(pk.attention_backward, *inputs)
        assert not np.concatenate([dq, dk], None).any(), "the values are all equal"
        np.testing.assert_allclose(dv.astype(float), q_len / 4, limit)


def check_a_float32_out_keeps_every_digit():
    """Keys with an offset would magnify any rounding of the scores' gradients."""
    dout, *qkv = cases.backward_inputs(np.random.default_rng(0), SHAPES[0], "bfloat16")
    qkv[1] += 64
    out = np.empty(dout.shape, np.float32)
    saved = NUMBA.run(pk.attention, *qkv, out=out, return_lse=True)
    results = NUMBA.run(pk.attention_backward, dout, *qkv, *saved)
    checks.assert_gradients(NUMBA, results, dout, *qkv)


def check_a_nan_has_one_spelling():
    """A subnormal number sends its whole vector to another way of rounding."""
    x, cos = np.ones((2, 64), "bfloat16"), np.ones((2, 32), np.float32)
    cos[:, 0], cos[1, 1] = np.nan, 1e-39
    for interleaved in (False, True):
        out = NUMBA.run(pk.rope, x, cos, np.zeros_like(cos), interleaved=interleaved)
        assert np.isnan(out[0, 0])
        assert out[0, 0].tobytes() == out[1, 0].tobytes()


def check_a_wider_dout_may_have_any_padding():
    dout, *qkv = cases.backward_inputs(np.random.default_rng(0), SHAPES[0], "bfloat16")
    options = {"mask": np.arange(SHAPES[0].q_len)[:, None] > 2}
    wide = dout.astype(np.float32)
    wide.view(np.uint32)[:, :, :3] = 0x7F800001  # Casting this NaN would warn.
    both = (_results(given, *qkv, **options) for given in (wide, dout))
    for pair in zip(*both, strict=True):
        assert_same(*pair)


CHECKS = [
    check_a_nan_has_one_spelling,
    check_a_wider_dout_may_have_any_padding,
    check_hidden_partners,
    check_visible_nan,
    check_logits_are_not_rounded,
    check_one_key_has_no_score_gradient,
    check_huge_logits,
    check_a_float32_out_keeps_every_digit,
]


def digest():
    """Hash results, some of which come from subnormal numbers and sums."""
    rng, results = np.random.default_rng(0), []
    for size in (1, 2.0**-64, 2.0**-124):
        inputs = cases.backward_inputs(rng, SHAPES[0])
        dout, q, k, v = ((x * size).astype("bfloat16") for x in inputs)
        results += _results(dout, q, k, v, causal=True)
        weights = np.ones(q.shape[:-1], np.float32)
        results += NUMBA.run(pk.lightning_indexer, q, k, weights, 9, return_scores=True)
    return hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest()
