"""Bad input is refused, by name, before anything is written."""

import importlib

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import portakern as pk
from tests.support.cases import read_only
from tests.support.spies import spy_on


def floats(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ints(*shape):
    return np.zeros(shape, np.int64)


Q, K, LSE = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 4, 3)
TABLES = {"cos": floats(6, 4), "sin": floats(6, 4)}
QKV = {"q": Q, "k": K, "v": K}
GOOD = {
    pk.rope: {"x": Q, **TABLES},
    pk.qk_norm_rope: {
        "q": Q,
        "k": Q[:, :2],
        "q_weight": floats(8),
        "k_weight": floats(8),
        **TABLES,
    },
    pk.attention: QKV,
    pk.attention_backward: {"dout": Q, **QKV, "out": Q, "lse": LSE},
    pk.attention_weights: {"q": Q, "k": K},
    pk.merge_attention: {"outs": [Q, Q], "lses": [LSE, LSE]},
    pk.lightning_indexer: {"q": Q, "k": K, "weights": LSE, "top_k": 2},
    pk.sparse_attention: {**QKV, "indices": ints(2, 2, 3, 2)},
    pk.sparse_attention_backward: {
        "dout": Q,
        **QKV,
        "indices": ints(3, 2),
        "out": Q,
        "lse": LSE,
    },
    pk.neighborhood_indices: {"grid": (5, 6), "kernel_size": 3},
    pk.packed_key_range: {"cu_seqlens_q": [0, 2, 5]},
}

# Each row: what is wrong, the error, and words from its message.
COMMON = [
    ({"layout": "bhds"}, ValueError, "layout must be .* got 'bhds'"),
    ({"backend": "cuda"}, ValueError, "backend must be one of .*cupy"),
    ({"backend": 0}, TypeError, "backend must be a name"),
]
QUERIES = [
    ({"q": Q.tolist()}, TypeError, "q must be an array, got list"),
    ({"q": None}, TypeError, "q must be an array"),
    ({"q": Q.astype(int)}, TypeError, "q must be float16.* got int64; cast"),
    ({"q": Q.astype(complex)}, TypeError, "q must be float16"),
    ({"q": np.ma.array(Q)}, TypeError, "q is a masked array"),
    ({"q": floats(8)}, ValueError, "q must have shape"),
    ({"k": K.astype(bool)}, TypeError, "k must be float16"),
    ({"k": np.ma.array(K)}, TypeError, "k is a masked array"),
    ({"k": K[0]}, ValueError, "k must have 4 axes"),
    ({"k": K[:1]}, ValueError, r"batch axes \(2,\).*do not broadcast"),
]
KEYS = [
    ({"k": K[..., :6]}, ValueError, "k must have q's head size, 8, got 6"),
    ({"k": floats(2, 3, 1, 8)}, ValueError, "must divide.*layout='bshd'"),
    ({"k": floats(2, 3, 5, 8)}, ValueError, "must divide q's, 4, got 3$"),
    ({"k": K[:, :0]}, ValueError, "must divide"),
]
VALUES = [
    ({"v": K[:, :, :4]}, ValueError, "v must match the shape of k"),
    ({"v": K[:, :1]}, ValueError, "v must match the shape of k"),
    ({"v": K.astype("f2")}, TypeError, "v must have k's dtype, float32, got float16"),
    ({"scale": np.nan}, ValueError, "scale must be finite"),
    ({"scale": 1e39}, ValueError, "scale must be finite in float32"),
    ({"scale": 10**400}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a real number"),
    ({"scale": floats(4)}, TypeError, "scale must be a real number"),
]
RANGES = [
    ({"causal": "no"}, TypeError, "causal must be True or False"),
    ({"q_offset": 1.0}, TypeError, "q_offset must be an"),
    ({"q_offset": True}, TypeError, "q_offset must be an"),
    ({"q_offset": floats(2)}, TypeError, "q_offset must hold integers"),
    ({"q_offset": ints(3)}, ValueError, r"q_offset must have shape \(2,\)"),
    ({"q_offset": ints(2, 4)}, ValueError, r"or \(2, 3\) to place each query"),
    ({"q_offset": ints(2, 4, 3)}, ValueError, r"q_offset must .* got \(2, 4, 3\)"),
    ({"q_offset": floats(2, 3)}, TypeError, "q_offset must hold integers"),
    ({"q_offset": ints(2, 3) > 0}, TypeError, "q_offset must hold integers, got bool"),
    ({"q_offset": [0, 2**70]}, TypeError, "q_offset must hold numbers that fit"),
    ({"key_range": 3}, TypeError, "key_range must be a pair"),
    ({"key_range": range(2, 4)}, TypeError, "key_range must be a pair .* got range"),
    ({"key_range": (0, 1, 2)}, ValueError, "key_range must be a pair"),
    ({"key_range": (ints(2), None)}, ValueError, r"key_range\[0\] must have shape"),
    ({"key_range": (0, ints(3))}, ValueError, r"key_range\[1\] must have shape"),
    ({"key_range": (0, [[1], [1, 2]])}, ValueError, "rectangular"),
    ({"key_range": (0, 4), "causal": True}, ValueError, "q_offset must be given"),
]
WINDOWS = [
    ({"window": 3}, ValueError, "window=3 is ambiguous"),
    ({"window": (-1, 0)}, ValueError, "window must not be negative.*None"),
    ({"window": (1.5, 0)}, TypeError, r"window\[0\] must be an int"),
    ({"window": b"ab"}, TypeError, "window must be a pair .* got bytes"),
    ({"window": (1,)}, ValueError, "window must be a pair"),
]
BAD_SEEDS = [
    *(
        (seed, ValueError, r"seed must be at least 0 and less than 2\*\*63")
        for seed in (-1, 2**63, 2**200, np.int8(-1), np.uint64(2**63), [-1], [2**63])
    ),
    (np.array(-1), ValueError, "seed must be at least 0"),
    (np.array([2**63], np.uint64), ValueError, "got 9223372036854775808"),
    *(
        (seed, TypeError, "seed must be an int or an integer array of one element")
        for seed in (1.0, True, np.True_, "1", np.random.default_rng(0))
    ),
    (floats(1), TypeError, "seed must hold integers, got float32"),
    (np.array([True]), TypeError, "seed must hold integers, got bool"),
    (ints(2), ValueError, r"seed must have one element, got shape \(2,\)"),
    (ints(0), ValueError, "seed must have one element"),
]
SCORES = [
    ({"key_range": (0, 4), "window": (1, 1)}, ValueError, "q_offset must be given"),
    ({"mask": ints(3, 5)}, TypeError, "mask must be boolean.*mask != 0"),
    ({"mask": [1, 1, 0, 0, 0]}, TypeError, "mask must be boolean"),
    ({"mask": floats(2, 3, 5)}, ValueError, "mask must broadcast"),
    ({"mask": floats(2, 5)}, ValueError, "mask must broadcast"),
    ({"mask": floats(2, 2, 3, 5)}, ValueError, "mask must broadcast"),
    ({"mask": floats(1, 1, 1, 3, 5)}, ValueError, "mask must broadcast"),
    ({"mask": np.ma.array(floats(5))}, TypeError, "mask is a masked array"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"softcap": np.inf}, ValueError, "softcap must be finite"),
    ({"softcap": 1e-45}, ValueError, "softcap is too extreme"),
    ({"bias": ints(3, 5)}, TypeError, "bias must be float16.* got int64"),
    ({"bias": ints(3, 5) > 0}, TypeError, "bias must hold floats.*pass it as mask="),
    ({"bias": floats(5, dtype=complex)}, TypeError, "bias must be float16"),
    ({"bias": 1.0}, TypeError, "bias must be an array or a list, got float"),
    ({"bias": np.ma.array(floats(5))}, TypeError, "bias is a masked array"),
    ({"bias": floats(3, 4)}, ValueError, "bias must broadcast.* but kv_len is 5"),
    ({"bias": floats(5, 3)}, ValueError, r"pass bias.swapaxes\(-2, -1\)"),
    ({"bias": floats(4, 3, 5)}, ValueError, r"pass bias\[None\]"),
    ({"bias": floats(2, 2, 3, 5)}, ValueError, "bias must broadcast"),
    ({"bias": floats(1, 1, 1, 3, 5)}, ValueError, "bias must broadcast"),
    ({"alibi_slopes": floats(2)}, ValueError, r"alibi_slopes must have shape \(q_h"),
    ({"alibi_slopes": floats(1)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": floats(2, 4)}, ValueError, "alibi_slopes must have shape"),
    ({"alibi_slopes": ints(4)}, TypeError, "alibi_slopes must be float16"),
    ({"alibi_slopes": True}, TypeError, "alibi_slopes must be an array or a list"),
    (
        {"alibi_slopes": floats(4), "key_range": (0, 4)},
        ValueError,
        "q_offset must be given with .*alibi_slopes",
    ),
    *(
        (
            {"dropout": rate, "seed": 0},
            ValueError,
            "dropout must be at least 0 and less",
        )
        for rate in (1, 1.0, 10, -0.1, np.float32(1), np.array(1.0))
    ),
    ({"dropout": np.nan, "seed": 0}, ValueError, "dropout must be finite"),
    *(
        ({"dropout": rate, "seed": 0}, TypeError, "dropout must be a real number")
        for rate in (True, np.True_, np.array(False), "0.1", None, [0.1], floats(4) / 2)
    ),
    ({"dropout": 0.1}, ValueError, "dropout needs a seed"),
    *(({"dropout": 0.1, "seed": seed}, *rest) for seed, *rest in BAD_SEEDS),
    ({"seed": -1}, ValueError, "seed must be at least 0"),
]
SINKS = [
    ({"sinks": floats(2)}, ValueError, r"sinks must have shape \(q_heads,\)"),
    ({"sinks": ints(4)}, TypeError, "sinks must be float16"),
]
OUT = [
    ({"out": Q.tolist()}, TypeError, "out must be an array"),
    ({"out": Q.astype("f8")}, TypeError, "out must be float32, got float64"),
    ({"out": floats(2, 3, 4, 8)}, ValueError, r"out must have shape \(2, 4, 3, 8\)"),
    ({"out": read_only(Q)}, ValueError, "out must be writable"),
    ({"out": np.ma.array(Q)}, TypeError, "out is a masked array"),
    ({"out": as_strided(Q, strides=(0, 96, 32, 4))}, ValueError, "overlap itself"),
    ({"out": as_strided(Q, strides=(384, 96, 28, 4))}, ValueError, "overlap itself"),
]
BLOCKS = {"block_size": (2, 2), "indices": ints(2, 4)}
LISTS = [
    ({"indices": floats(2, 2, 3, 2)}, TypeError, "indices must hold integers"),
    ({"indices": ints(3, 2) > 0}, TypeError, "indices must hold integers, got bool"),
    ({"indices": np.ma.array(ints(3, 2))}, TypeError, r"indices.filled\(-1\)$"),
    ({"indices": None}, TypeError, "indices must be an array or a list"),
    ({"indices": [[0], [1, 2], [3]]}, ValueError, "rectangular"),
    *(
        ({"indices": ints(*shape)}, ValueError, r"indices must have shape.* \(3, n\)")
        for shape in [(), (3,), (1, 2), (4, 2), (2, 3, 2), (2, 4, 3, 2), (3, 2, 3, 2)]
    ),
    ({"indices": ints(2, 1, 3, 40) + 5}, ValueError, "below kv_len, 5"),
    ({"indices": np.full((3, 1), 2**64 - 1, np.uint64)}, ValueError, "below kv_len"),
    ({"block_size": (2, 2)}, ValueError, r"ceil\(q_len / 2\).* shape \(2, n\)"),
    (BLOCKS | {"indices": ints(2, 4) + 3}, ValueError, "below 3, the number of blocks"),
    (BLOCKS | {"indices": ints(2, 4) + 2**62}, ValueError, "below 3"),
    (BLOCKS | {"bias": floats(4)}, ValueError, r"bias needs block_size=\(1, 1\)"),
    ({"block_size": 2}, TypeError, r"block_size must be a pair \(queries, keys\)"),
    ({"block_size": None}, TypeError, "block_size must be a pair"),
    ({"block_size": (1, 1, 1)}, ValueError, "block_size must be a pair"),
    ({"block_size": (1, 2.0)}, TypeError, r"block_size\[1\] must be an int"),
    ({"block_size": (True, 1)}, TypeError, r"block_size\[0\] must be an int"),
    ({"block_size": (1, ints(1))}, TypeError, r"block_size\[1\] must be an int"),
    ({"block_size": (0, 1)}, ValueError, "block_size must be positive"),
    ({"block_size": (1, -1)}, ValueError, "block_size must be positive"),
    ({"block_size": (1, 2**64)}, ValueError, r"at most 2\*\*56 tokens in a block"),
    ({"bias": floats(3, 5)}, ValueError, r"\(2, 4, 3, 2\).* each slot of indices"),
    ({"bias": floats(2, 3, 2)}, ValueError, "bias must broadcast"),
    ({"bias": floats(1, 1, 1, 3, 2)}, ValueError, "bias must broadcast"),
    ({"bias": ints(2)}, TypeError, "bias must be float16.* got int64"),
    ({"bias": ints(2) > 0}, TypeError, "bias must hold floats.*make its index -1"),
]
SAVED = [
    ({"dout": Q[..., :4]}, ValueError, "dout must have the shape"),
    ({"out": K}, ValueError, "out must have the shape"),
    ({"lse": floats(2, 3, 4)}, ValueError, "lse must have shape.*either layout"),
    ({"dlse": floats(3)}, ValueError, "dlse must have shape"),
    ({"return_dbias": True}, ValueError, "return_dbias needs a bias"),
]
OWN_ROWS = {"cos": floats(2, 3, 4), "sin": floats(2, 3, 4)}
ROTATION = [
    ({"cos": ints(6, 4)}, TypeError, "cos must be float16"),
    ({"sin": floats(5, 4)}, ValueError, "sin must have the shape of cos"),
    (dict.fromkeys(TABLES, floats(6, 8)), ValueError, "doubled tables"),
    (dict.fromkeys(TABLES, floats(6, 2)), ValueError, "pass rotary_dim=4"),
    (dict.fromkeys(TABLES, floats(2, 4)), ValueError, "build longer tables"),
    (dict.fromkeys(TABLES, floats(4)), ValueError, "cos must have shape"),
    (dict.fromkeys(TABLES, floats(3, 3, 4)), ValueError, "cos must have shape"),
    (dict.fromkeys(TABLES, floats(2, 4, 4)), ValueError, "cos must cover the 3 tokens"),
    (OWN_ROWS | {"offset": 1}, ValueError, "its own row"),
    (OWN_ROWS | {"positions": ints(3)}, ValueError, "its own row"),
    ({"rotary_dim": 7}, ValueError, "rotary_dim.* even"),
    ({"rotary_dim": 10}, ValueError, "rotary_dim.* between 0 and"),
    ({"rotary_dim": 8.0}, TypeError, "rotary_dim must be an int"),
    ({"offset": 4}, ValueError, "offset must keep every token.* from 4 to 6"),
    ({"offset": -1}, ValueError, "offset must keep every token"),
    ({"offset": [0, 4]}, ValueError, "offset must keep every token"),
    ({"offset": ints(3)}, ValueError, "offset must have shape"),
    ({"offset": 1, "positions": ints(3)}, ValueError, "not both"),
    ({"positions": 3}, TypeError, "pass offset="),
    ({"positions": floats(3)}, TypeError, "positions must hold integers"),
    ({"positions": ints(4)}, ValueError, "positions must cover.*layout='bshd'"),
    ({"positions": ints(2, 1)}, ValueError, "positions must cover"),
    ({"positions": ints(3, 3)}, ValueError, "positions must have shape"),
    ({"positions": [0, 1, -1]}, ValueError, "positions must keep"),
    ({"interleaved": None}, TypeError, "interleaved must be True or False"),
]
BAD = {
    pk.rope: [
        *COMMON + ROTATION + OUT,
        ({"x": Q[..., :7]}, ValueError, "rotary_dim, which defaults to the head size"),
    ],
    pk.qk_norm_rope: [
        *COMMON + QUERIES + ROTATION,
        ({"k": K}, ValueError, "k must have q's length"),
        ({"k_weight": floats(32)}, ValueError, r"k_weight must have shape \(8,\)"),
        ({"q_weight": None}, TypeError, "q_weight must be an array"),
        ({"eps": -1e-6}, ValueError, "eps must not be negative"),
        ({"eps": np.nan}, ValueError, "eps must be finite"),
        ({"out": Q}, TypeError, "out must be a pair"),
        ({"out": (Q, Q[:, 2:])}, ValueError, "must not overlap each other"),
        ({"out": (Q, K)}, ValueError, r"out\[1\] must have shape"),
    ],
    pk.attention: COMMON
    + QUERIES
    + KEYS
    + VALUES
    + RANGES
    + WINDOWS
    + SCORES
    + SINKS
    + OUT,
    pk.attention_backward: [
        *COMMON + QUERIES + KEYS + VALUES + RANGES + WINDOWS + SCORES + SAVED,
        ({"return_dbias": True, "mask": floats(5)}, ValueError, "pass it as bias="),
        ({"return_dbias": "yes", "bias": floats(5)}, TypeError, "return_dbias must be"),
    ],
    pk.attention_weights: [
        COMMON[0],
        *QUERIES + KEYS + RANGES + WINDOWS + SCORES + SINKS,
    ],
    pk.merge_attention: [
        *SINKS,
        ({"outs": [], "lses": []}, ValueError, "at least one"),
        ({"lses": [LSE]}, ValueError, "got 2 and 1"),
        ({"outs": np.stack([Q, Q])}, TypeError, r"pass list\(outs\)"),
        ({"outs": [Q, K]}, ValueError, r"outs\[1\] must have shape"),
        ({"outs": [Q, Q.astype("f2")]}, TypeError, r"outs\[1\] must be float32"),
        ({"layout": "bshd"}, ValueError, r"lses\[0\] must have shape"),
    ],
    pk.lightning_indexer: [
        *COMMON + QUERIES + KEYS + RANGES,
        ({"q": Q[0, 0], "k": K[0, 0]}, ValueError, "q must have shape"),
        ({"weights": floats(2, 3, 4)}, ValueError, "weights must have q's shape"),
        ({"top_k": -1}, ValueError, "top_k must be between"),
        ({"top_k": 2**63}, ValueError, "top_k must be between"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"k": np.broadcast_to(Q[0, 0, 0], (2, 2, 2**31, 8))}, ValueError, "int32"),
    ],
    pk.sparse_attention: [
        *COMMON + QUERIES + KEYS + VALUES + RANGES + LISTS + SINKS + OUT,
    ],
    pk.sparse_attention_backward: [
        *COMMON + QUERIES + KEYS + VALUES + RANGES + LISTS + SAVED,
        (dict.fromkeys("kv", K.astype("i1")), TypeError, "int8"),
    ],
    pk.neighborhood_indices: [
        ({"grid": ()}, ValueError, "grid must have at least one axis"),
        ({"grid": (5, 0)}, ValueError, r"grid\[1\] must be positive, got 0"),
        ({"grid": (5, 6.0)}, TypeError, r"grid\[1\] must be an int"),
        ({"grid": floats(5, 6)}, TypeError, r"grid\[0\] must be an int"),
        ({"grid": None}, TypeError, "grid must be an int"),
        ({"grid": (2**15, 2**15 + 1)}, ValueError, r"at most 2\*\*30 tokens"),
        ({"grid": (2**64, 2**64)}, ValueError, r"at most 2\*\*30 tokens"),
        ({"grid": (2**15, 2**15)}, ValueError, r"at most 2\*\*32 indices"),
        ({"kernel_size": 0}, ValueError, "kernel_size must be positive"),
        ({"kernel_size": True}, TypeError, "kernel_size must be an int"),
        ({"kernel_size": (3,)}, ValueError, "one for each of the grid's 2 axes, got 1"),
        ({"kernel_size": (3, 7)}, ValueError, r"7 \* 1 on axis 1, of length 6"),
        ({"kernel_size": 6, "periodic": True}, ValueError, "must not exceed the grid"),
        ({"dilation": 2}, ValueError, r"3 \* 2 on axis 0, of length 5"),
        ({"dilation": (1, -1)}, ValueError, r"dilation\[1\] must be positive"),
        ({"dilation": 1.5}, TypeError, "dilation must be an int"),
        ({"periodic": "x"}, TypeError, "periodic must be True or False"),
        ({"periodic": [True] * 3}, ValueError, "periodic must be one value, or one"),
        ({"like": [1]}, TypeError, "like must be an array"),
    ],
    pk.packed_key_range: [
        *WINDOWS,
        ({"cu_seqlens_q": [2, 5]}, ValueError, "start at 0.*cumsum"),
        ({"cu_seqlens_q": [0, 5, 2]}, ValueError, "never fall"),
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q must have shape"),
        ({"cu_seqlens_q": [0.0, 2.0]}, TypeError, "must hold integers"),
        ({"cu_seqlens_k": [0, 5]}, ValueError, "cu_seqlens_k must have 3 entries"),
    ],
}


@pytest.mark.parametrize(
    ("function", "change", "error", "words"),
    [
        pytest.param(function, *row, id=f"{function.__name__}-{'-'.join(row[0])}")
        for function, rows in BAD.items()
        for row in rows
    ],
)
def test_bad_input(function, change, error, words):
    outs = np.full_like(Q, 7), np.full_like(Q[:, :2], 7)
    arguments = GOOD[function].copy()
    if function in (pk.rope, pk.attention, pk.sparse_attention, pk.qk_norm_rope):
        arguments["out"] = outs if function is pk.qk_norm_rope else outs[0]
    with spy_on("numba") as calls, pytest.raises(error, match=words):
        function(**arguments | change)
    assert not calls
    assert all((out == 7).all() for out in outs)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", "array_api_strict"])
def test_a_bad_seed_after_a_good_one(library):
    """They share a plan, so the check must be one of its steps."""
    xp = importlib.import_module("jax.numpy" if library == "jax" else library)
    inputs = [xp.asarray(x) for x in QKV.values()]
    out = np.full_like(Q, 7)
    options = {"dropout": 0.5} | ({} if library == "jax" else {"out": xp.asarray(out)})
    arrays = [[make([x]) for x in (1, -1)] for make in (np.array, xp.asarray)]
    for good, bad in (1, -1), (1, 2**63), ([1], [-1]), *arrays:
        pk.attention(*inputs, **options, seed=good)
        out[...] = 7
        with pytest.raises(ValueError, match="seed must be at least 0"):
            pk.attention(*inputs, **options, seed=bad)
        assert (out == 7).all()
    for bad in 1.0, True:
        with pytest.raises(TypeError, match="seed must be an int"):
            pk.attention(*inputs, **options, seed=bad)


@pytest.mark.parametrize("function", GOOD)
def test_the_unchanged_arguments_are_good(function):
    assert function(**GOOD[function]) is not None


def test_mixed_devices_and_libraries():
    import array_api_strict as xp

    q, k = xp.asarray(Q), xp.asarray(K, device=xp.Device("device1"))
    with pytest.raises(TypeError, match=r"k must be on .*CPU.* got .*device1"):
        pk.attention(q, k, k)
    with pytest.raises(TypeError, match="k must be a numpy array, as q is"):
        pk.attention(Q, k, k)
    with pytest.raises(TypeError, match="mask must be on"):
        pk.attention(k, k, k, mask=xp.ones(5))
