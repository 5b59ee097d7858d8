"""The arrays that ``python -m portakern check`` runs on."""

from functools import cache
from typing import NamedTuple

import numpy as np

import portakern as pk
from portakern._contract.dtypes import FLOATS, Array
from portakern._libraries.numpy import numpy_dtype

# Back ends have one kernel for many queries, and another for few.
SHAPES = {"prefill": (150, 150), "decode": (1, 1100)}
Q_HEADS, KV_HEADS, DIM, TOP_K = 4, 2, 64, 32
GROUP = Q_HEADS // KV_HEADS
EPS = 1e-6
PAGE_SIZE = 10  # It divides every kv_len, but no vector.
KERNEL_SIZE, BLOCK_SIZE = (3, 5), (32, 24)  # Each last block is short.
DROPOUT, SEED = 0.25, 2**62 + 2**31 + 5


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    dout: Array
    cos: Array
    sin: Array
    norm_weight: Array
    head_weights: Array
    indices: Array
    offsets: Array  # one for each query
    slopes: Array
    bias: Array  # shared by the heads
    fill: Array  # a float mask of zeros, but for one row that outweighs any score
    kept: Array  # 1 for the weights that dropout keeps
    neighbors: Array  # shared by the heads
    slot_bias: Array  # shared by the queries
    blocks: Array
    positions: Array
    token_weight: Array  # of a norm across heads
    visible: Array
    bounds: Array  # Beside `offsets`, they leave each query over TOP_K keys.
    seeds: Array
    block_table: Array
    pools: Array  # those of k and v, stacked as in the fields below
    int8_pools: Array
    int8_scales: Array
    float8_bits: Array  # as int8, since CuPy has no float8
    float8_values: Array
    float8_scales: Array


@cache
def make_inputs(shape: str, dtype: str) -> Inputs:
    q_len, kv_len = SHAPES[shape]
    rng = np.random.default_rng(0)

    def draw(*sizes: int) -> Array:
        return rng.standard_normal(sizes).astype(numpy_dtype(dtype))

    q, dout = draw(2, Q_HEADS, q_len, DIM)
    k, v = draw(2, KV_HEADS, kv_len, DIM)
    cos, sin = pk.rope_tables(np.arange(kv_len - q_len, kv_len), DIM)
    indices = rng.integers(kv_len, size=(KV_HEADS, q_len, TOP_K), dtype=np.int32)
    plain = q, k, v, dout, cos, sin, draw(DIM), draw(Q_HEADS, q_len), indices

    places = rng.integers(kv_len // 2, kv_len, q_len, dtype=np.int32)
    offsets = places - np.arange(q_len, dtype=np.int32)
    wide = FLOATS[dtype].acc_dtype
    slopes = (0.25 ** np.arange(1, Q_HEADS + 1)).astype(wide)
    fill = np.zeros((Q_HEADS, q_len, 1), wide)
    fill[-1, -1] = -1e9 if wide == "float32" else -1e18
    kept = _draws(q_len, kv_len) >= DROPOUT * 2**16
    added = offsets, slopes, draw(q_len, kv_len), fill, kept.astype(np.int8)
    pages = _in_pages(rng, np.stack([k, v]))

    grid = pk.neighborhood_indices((kv_len // 10, 10), KERNEL_SIZE, periodic=True)
    patterns = grid[-q_len:], draw(Q_HEADS, 1, grid.shape[1])
    blocks = _blocks(rng, q_len, kv_len)

    positions = np.arange(q_len, dtype=np.int32)[::-1].copy()
    bounds = rng.integers(kv_len // 5, size=(2, q_len)) + np.array([[0], [kv_len // 2]])
    visible = rng.random((q_len, kv_len)) < 0.7
    others = positions, draw(Q_HEADS * DIM), visible, bounds, np.array([SEED])
    return Inputs(*plain, *added, *patterns, blocks, *others, *pages)


def _blocks(rng: np.random.Generator, q_len: int, kv_len: int) -> Array:
    """List the last block of keys, the first, an unused slot and two at random."""
    lists, count = -(-q_len // BLOCK_SIZE[0]), -(-kv_len // BLOCK_SIZE[1])
    blocks = rng.integers(count, size=(KV_HEADS, lists, 5), dtype=np.int32)
    blocks[..., :3] = count - 1, 0, -1
    return blocks


def _in_pages(rng: np.random.Generator, cache: Array) -> tuple[Array, ...]:
    """Scatter k and v over pools. Page 0 is unused, and it and its scales are NaN."""
    pages = cache.reshape(2, KV_HEADS, -1, PAGE_SIZE, DIM).swapaxes(1, 2)
    table = 1 + rng.permutation(pages.shape[1]).astype(np.int32)
    pools = np.full((2, 1 + len(table), *pages.shape[2:]), np.nan, cache.dtype)
    pools[:, table] = pages
    float8, scales = pk.quantize(pools, "float8_e4m3fn")
    float8_forms = float8.view(np.int8), float8.astype(np.float32), scales
    return table, pools, *pk.quantize(pools, "int8"), *float8_forms


def _draws(q_len: int, kv_len: int) -> Array:
    """Give dropout's 16 bits for each weight, by Philox4x32-10."""
    head, query, key = np.indices((Q_HEADS, q_len, kv_len), np.uint64)
    words, keys = [key // 8, query, head, head * 0], [SEED % 2**32, SEED // 2**32]
    for _ in range(10):
        high0, low0 = divmod(words[0] * 0xD2511F53, 2**32)
        high2, low2 = divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    halves = [half for word in words for half in (word % 2**16, word // 2**16)]
    return np.choose((key % 8).astype(int), halves)


def newest_keys(x: Inputs) -> Array:
    return x.k[:, -x.q.shape[1] :]
