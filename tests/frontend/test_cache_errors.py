"""A bad table, pool or scale gets a clear error, and a huge one a quick one."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from tests.support.spies import no_new_plans

Q = np.ones((2, 4, 3, 8), np.float32)
POOL, BYTES = np.ones((5, 2, 7, 8), np.float32), np.ones((5, 2, 7, 8), np.int8)
TABLE, SCALES = np.zeros((2, 3), np.int32), np.ones((5, 2, 7), np.float32)
FLOAT8 = BYTES.astype(ml_dtypes.float8_e4m3fn)
GOOD = {"q": Q, "k": BYTES, "block_table": TABLE, "k_scale": SCALES}

CALLS = {
    "attention": lambda **x: pk.attention(**{"v": BYTES, "v_scale": 1.0} | x),
    "sparse_attention": lambda **x: pk.sparse_attention(
        **{"v": BYTES, "v_scale": 1.0, "indices": np.zeros((2, 1, 3, 1), int)} | x
    ),
    "lightning_indexer": lambda **x: pk.lightning_indexer(
        weights=x["q"][..., 0], top_k=2, **x
    ),
}
OF_KEYS = [
    ({"k": BYTES.astype(np.uint8)}, TypeError, "k must be .* int8 or .*, got uint8"),
    ({"k": BYTES.astype(ml_dtypes.float8_e5m2)}, TypeError, "got float8_e5m2"),
    ({"k": BYTES[0]}, ValueError, r"pool of shape \(pages, kv_heads, page_size, dim"),
    ({"k": BYTES[None], "layout": "bshd"}, ValueError, r"\(pages, page_size, kv_he"),
    ({"k": BYTES[..., :4]}, ValueError, "k must have q's head size, 8, got 4"),
    ({"k": BYTES.swapaxes(1, 2)}, ValueError, "got 7; in this layout, a pool has"),
    ({"block_table": None}, ValueError, r"k must have 4 axes and the batch axes \(2,"),
    ({"k": POOL}, TypeError, "k_scale goes only with int8 .* k is float32"),
    ({"k_scale": None}, TypeError, "k_scale must be given, as k is int8"),
    ({"k": FLOAT8, "k_scale": None}, TypeError, "as k is float8_e4m3fn"),
    ({"k_scale": True}, TypeError, "k_scale must be a real number"),
    ({"k_scale": "1"}, TypeError, "k_scale must be a real number"),
    ({"k_scale": np.nan}, ValueError, "k_scale must be finite in float32"),
    ({"k_scale": 1e39}, ValueError, "k_scale must be finite in float32"),
    ({"k_scale": SCALES.astype(int)}, TypeError, "k_scale must be float16.* int64"),
    ({"k_scale": FLOAT8[..., 0]}, TypeError, "k_scale must be float16.* float8"),
    ({"k_scale": SCALES[..., None]}, ValueError, r"last axis, \(5, 2, 7\), where"),
    ({"k_scale": SCALES[0]}, ValueError, r"k_scale must be .* got \(2, 7\)"),
    ({"k_scale": SCALES.mT}, ValueError, r"k_scale must be .* got \(5, 7, 2\)"),
    ({"k_scale": np.ma.array(SCALES)}, TypeError, "k_scale is a masked array"),
    ({"block_table": TABLE * 1.0}, TypeError, "block_table must hold integers"),
    ({"block_table": TABLE > 0}, TypeError, "block_table must hold integers"),
    ({"block_table": 0}, TypeError, "block_table must be an array or a list"),
    ({"block_table": [[0, 1], [2]]}, ValueError, "block_table must be a rectangular"),
    ({"block_table": np.array(0)}, ValueError, r"\(\*batch, n\) = \(2, n\)"),
    ({"block_table": TABLE[0]}, ValueError, r"= \(2, n\), where .* got \(3,\)$"),
    ({"block_table": TABLE.T}, ValueError, r"block_table must .* got \(3, 2\)$"),
    ({"q": Q[0]}, ValueError, "packed requests share one flat table"),
    ({"block_table": TABLE + 5}, ValueError, "must name pages below 5, .* got 5"),
    ({"block_table": [[0], [2**40]]}, ValueError, f"below 5, .* got {2**40}"),
    ({"block_table": np.uint64([[2**64 - 1]])}, ValueError, f"got {2**64 - 1}"),
]
OF_VALUES = [
    ({"v": BYTES[:4]}, ValueError, r"v must match the shape of k, \(5, 2, 7, 8\)"),
    ({"v": BYTES[0]}, ValueError, "v must be a pool"),
    ({"v": POOL}, TypeError, "v must have k's dtype, int8, got float32"),
    ({"v": FLOAT8}, TypeError, "v must have k's dtype, int8, got float8_e4m3fn"),
    ({"v_scale": None}, TypeError, "v_scale must be given, as v is int8"),
    ({"v_scale": SCALES[:2]}, ValueError, "v_scale must be a number, or have v's"),
    ({"k": POOL, "v": POOL, "k_scale": None}, TypeError, "v_scale goes only with"),
]


def assert_refused(name, changes, error, words):
    CALLS[name](**GOOD)  # Its plan must not let the bad call through.
    with pytest.raises(error, match=words):
        CALLS[name](**GOOD | changes)


@pytest.mark.parametrize("case", OF_KEYS, ids=lambda case: case[2])
def test_keys(case):
    for name in CALLS:
        assert_refused(name, *case)


@pytest.mark.parametrize("case", OF_VALUES, ids=lambda case: case[2])
def test_values(case):
    for name in "attention", "sparse_attention":
        assert_refused(name, *case)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("attention", {"causal": True}, "q_offset must be given"),
        ("attention", {"window": (1, 1)}, "q_offset must be given"),
        ("attention", {"alibi_slopes": [1] * 4}, "q_offset must be given"),
        ("lightning_indexer", {"causal": True}, "q_offset must be given"),
        ("attention", {"mask": np.ones(7, bool)}, r"broadcast to \(2, 4, 3, 21\)"),
        ("sparse_attention", {"indices": np.full((2, 1, 3, 1), 21)}, "kv_len, 21,"),
    ],
)
def test_other_arguments_count_the_tables_keys(name, changes, words):
    assert_refused(name, changes, ValueError, words)


@pytest.mark.parametrize("k", [BYTES[:2], FLOAT8[:2]], ids=["int8", "float8"])
def test_only_forward_calls_take_8_bits(k):
    with pytest.raises(TypeError, match=r"k must .* attention_weights takes no 8-bit"):
        pk.attention_weights(Q, k)
    for name, kv in ("k", (k, k)), ("v", (POOL[:2], k)):
        with pytest.raises(TypeError, match=f"^{name} .* attention_backward takes no"):
            pk.attention_backward(Q, Q, *kv, Q, Q[..., 0])
    with pytest.raises(TypeError, match="q must be float16"):
        pk.attention(k, k, k, k_scale=1.0, v_scale=1.0)


def test_a_bad_entry_is_found_before_anything_is_written():
    out, table = np.zeros_like(Q), TABLE.copy()
    pk.attention(Q, POOL, POOL, block_table=table, out=out)
    out[:], table[1, 2] = 7, 5
    with no_new_plans(), pytest.raises(ValueError, match="pages below 5"):
        pk.attention(Q, POOL, POOL, block_table=table, out=out)
    assert (out == 7).all()


def long_table(entries, dtype=np.int32):
    return np.broadcast_to(np.ones((), dtype), (2, entries))


@pytest.mark.parametrize("dtype", [np.int16, np.uint32, np.int64])
@pytest.mark.parametrize(
    ("name", "entries", "words"),
    [
        ("attention", 2**54, r"block_table must have at most 2\*\*56 keys"),
        ("sparse_attention", 2**54, r"block_table must have at most 2\*\*56 keys"),
        ("attention", 2**40, r"at most 2\*\*36 keys in range"),
        ("lightning_indexer", 2**29, "few enough keys for int32"),
    ],
)
def test_a_huge_table_is_refused(name, entries, words, dtype):
    changes = {"block_table": long_table(entries, dtype)}
    assert_refused(name, changes, ValueError, words)


@pytest.mark.parametrize("backend", ["numba", "portable"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_a_huge_table_costs_only_what_is_seen_of_it(rng, dtype, backend):
    pool, far = rng.standard_normal(POOL.shape, np.float32), 7 * 2**39
    options = {"window": (9, 0), "backend": backend}
    short, long = long_table(4, dtype), long_table(2**40, dtype)
    expected = pk.attention(Q, pool, pool, block_table=short, q_offset=14, **options)
    tracemalloc.start()
    try:
        out = pk.attention(Q, pool, pool, block_table=long, q_offset=far, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(out, expected, atol=1e-6)
    assert peak < 2**24
