"""The porting tables' calls mean what their originals do.

FlexAttention is run. Each other original is stated in plain NumPy, a key at a time.
"""

import doctest
import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn
from torch.nn.attention import flex_attention as flex

import portakern as pk

PAGES, PAGE_SIZE, HEADS, KV_HEADS, DIM = 9, 4, 4, 2, 16
POOL = PAGES, PAGE_SIZE, KV_HEADS, DIM
TABLE = np.int32([[7, 2, 5], [7, 1, 0], [3, 0, 0]])  # padded with zeros, as is usual
LENGTHS = np.int32([10, 8, 3])

masks = pytest.mark.parametrize(
    ("causal", "left"), [(False, None), (True, None), (True, 2), (False, 2)]
)


@pytest.fixture(scope="module")
def page():
    """The functions that the pages define."""
    docs = Path(__file__).parents[2] / "docs"
    text = "".join(
        (docs / f"{x}.rst").read_text("utf-8") for x in ("migrating", "patterns")
    )
    names = {"np": np, "pk": pk, "torch": torch}
    for example in doctest.DocTestParser().get_examples(text):
        if example.source.startswith("def "):
            exec(example.source, names)
    return SimpleNamespace(**names)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, equal_nan=False)


def one_request(q, k, v, causal=False, left=None):
    """All three align the last query with the last key. The sum is (tokens, heads)."""
    k, v = (np.repeat(np.float64(x), HEADS // KV_HEADS, axis=1) for x in (k, v))
    weights = np.exp(np.einsum("ihd,jhd->ihj", q, k) / np.sqrt(DIM))
    for i, j in np.ndindex(len(q), len(k)):
        behind = i + len(k) - len(q) - j
        if (causal and behind < 0) or (left is not None and behind > left):
            weights[i, :, j] = 0
    total = weights.sum(-1)
    return np.einsum("ihj,jhd->ihd", weights, v) / total[..., None], total


def gather(pool, pages, length):
    return np.array([pool[pages[j // PAGE_SIZE], j % PAGE_SIZE] for j in range(length)])


@masks
@pytest.mark.parametrize("form", ["rows", "block_table", "batch_idx", "leftpad"])
def test_flash_attn_with_kvcache(page, rng, form, causal, left):
    q, index, pad = (
        normal(rng, 3, 2, HEADS, DIM),
        np.int32([2, 0, 2]),
        np.int32([3, 0, 1]),
    )
    caches = normal(rng, 2, *(POOL if form == "block_table" else (3, 12, *POOL[2:])))
    options, keys_of = {
        "rows": ({}, lambda x, b: x[b, : LENGTHS[b]]),
        "block_table": (
            {"block_table": TABLE},
            lambda x, b: gather(x, TABLE[b], LENGTHS[b]),
        ),
        "batch_idx": (
            {"block_table": index[:, None]},
            lambda x, b: x[index[b], : LENGTHS[b]],
        ),
        "leftpad": ({"start": pad[:, None]}, lambda x, b: x[b, pad[b] : LENGTHS[b]]),
    }[form]
    options |= {"causal": causal, "window": (left, None), "return_lse": True}
    out, lse = page.with_kvcache(q, *caches, LENGTHS, **options)
    for b in range(3):
        expected, total = one_request(
            q[b], *(keys_of(x, b) for x in caches), causal, left
        )
        assert_close(out[b], expected)
        assert_close(lse[b], np.log(total).T)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_appends_and_rotates(page, rng, causal):
    q, (k, v) = normal(rng, 3, 2, HEADS, DIM), normal(rng, 2, 3, 2, KV_HEADS, DIM)
    k_cache, v_cache = normal(rng, 2, 3, 12, KV_HEADS, DIM)
    cos, sin = pk.rope_tables(12, dim=DIM)
    k_places = LENGTHS[:, None] + np.arange(2)
    q_places = k_places if causal else np.repeat(LENGTHS[:, None], 2, axis=1)

    def turn(x, places):  # Neighbouring channels are one complex number.
        return (x.view(np.complex64) * (cos + 1j * sin)[places, None]).view(np.float32)

    expected = [
        one_request(
            turn(q[b], q_places[b]),
            np.concat([k_cache[b, :n], turn(k[b], k_places[b])]),
            np.concat([v_cache[b, :n], v[b]]),
            causal,
        )[0]
        for b, n in enumerate(LENGTHS)
    ]
    q, k = (
        pk.rope(x, cos, sin, positions=places, interleaved=True, layout="bshd")
        for x, places in ((q, q_places), (k, k_places))
    )
    slots = np.arange(3)[:, None], k_places
    k_cache[slots], v_cache[slots] = k, v
    out = page.with_kvcache(q, k_cache, v_cache, LENGTHS + 2, causal=causal)
    assert_close(out, expected)


@masks
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("wrapper", ["decode", "prefill", "float8"])
def test_flashinfer_wrappers(page, rng, wrapper, kv_layout, causal, left):
    # The third request has no pages, and the second's last page is full.
    indptr, indices = np.int32([0, 3, 5, 5, 6]), np.int32([7, 2, 5, 7, 1, 3])
    last_page_len = np.int32([2, 4, 0, 3])
    qo_indptr = np.arange(len(indptr)) if wrapper == "decode" else [0, 5, 6, 6, 9]
    q, cache = normal(rng, qo_indptr[-1], HEADS, DIM), normal(rng, PAGES, 2, *POOL[1:])
    scales = {}
    if wrapper == "float8":
        cache, scales = cache.astype(float8_e4m3fn), {"k_scale": 0.5, "v_scale": 2.0}
    true = [
        np.float32(cache[:, i]) * scales.get(f"{x}_scale", 1)
        for i, x in enumerate("kv")
    ]
    k, v = cache[:, 0], cache[:, 1]
    if kv_layout == "HND":
        cache = np.ascontiguousarray(cache.transpose(0, 1, 3, 2, 4))
        k, v = cache[:, 0].swapaxes(1, 2), cache[:, 1].swapaxes(1, 2)

    ranges = page.flashinfer_ranges(
        qo_indptr, indptr, last_page_len, PAGE_SIZE, causal=causal, window=(left, None)
    )
    options = {"key_range": ranges, "layout": "bshd", "return_lse": True}
    out, lse = pk.attention(q, k, v, block_table=indices, **options, **scales)
    for b in 0, 1, 3:
        *full, last = indices[indptr[b] : indptr[b + 1]]
        keys = (np.concat([*x[full], x[last, : last_page_len[b]]]) for x in true)
        own = slice(qo_indptr[b], qo_indptr[b + 1])
        expected, total = one_request(q[own], *keys, causal, left)
        assert_close(out[own], expected)
        assert_close(lse.T[own] / np.log(2), np.log2(total))
    assert not out[qo_indptr[2] : qo_indptr[3]].any()


def test_flashinfer_merge_state(rng):
    (v_a, v_b), (s_a, s_b) = normal(rng, 2, 5, HEADS, DIM), normal(rng, 2, 5, HEADS)
    a, b, ln2 = 2 ** s_a[..., None], 2 ** s_b[..., None], np.float32(np.log(2))
    out, lse = pk.merge_attention([v_a, v_b], [s_a.T * ln2, s_b.T * ln2], layout="bshd")
    assert_close(out, (a * v_a + b * v_b) / (a + b))
    assert_close(lse.T / ln2, np.log2(a + b)[..., 0])


@masks
@pytest.mark.parametrize("float8", [False, True])
def test_vllm_varlen(page, rng, float8, causal, left):
    cu_q, q = np.int32([0, 5, 6, 9]), normal(rng, 9, HEADS, DIM)
    pools, descale, scales = normal(rng, 2, *POOL), np.ones((3, KV_HEADS)), {}
    if float8:
        pools = pools.astype(float8_e4m3fn)
        descale = np.broadcast_to(np.float32([0.5, 0.25]), (3, KV_HEADS))
        scales = {"k_scale": descale[None, :1], "v_scale": descale[None, :1]}
    ranges = page.vllm_ranges(
        cu_q, LENGTHS, TABLE, PAGE_SIZE, causal=causal, window=(left, None)
    )
    options = {"key_range": ranges, "layout": "bshd", "return_lse": True}
    out, lse = pk.attention(
        q, *pools, block_table=TABLE.reshape(-1), **options, **scales
    )
    for b, own in enumerate(map(slice, cu_q[:-1], cu_q[1:])):
        keys = (gather(np.float32(x), TABLE[b], LENGTHS[b]) for x in pools)
        keys = (x * descale[b, :, None] for x in keys)
        expected, total = one_request(q[own], *keys, causal, left)
        assert_close(out[own], expected)
        assert_close(lse[:, own], np.log(total).T)


@pytest.mark.parametrize("scale", [None, 2.0**-9])
def test_vllm_reshape_and_cache(page, rng, scale):
    key, slots = normal(rng, 5, KV_HEADS, DIM), np.array([30, -1, 4, 5, -1])
    pool = np.zeros(POOL, float8_e4m3fn if scale else np.float32)
    expected = pool.copy()
    for token, slot in zip(key, slots, strict=True):
        if slot >= 0:
            stored = np.clip(token / scale, -448, 448) if scale else token
            expected.reshape(-1, KV_HEADS, DIM)[slot] = stored
    page.write(pool, key, slots, scale)
    assert_close(np.float32(pool), np.float32(expected))
    assert (np.float32(pool).max() == 448) == bool(scale)


def natten_axis(length, size, dilation=1, stride=1, is_causal=False):
    """Say which keys each query sees along one axis."""
    seen = np.zeros((length, length), bool)
    for query in range(length):
        group, own = range(query % dilation, length, dilation), query // dilation
        if is_causal:
            seen[query, group[: own + 1][-size:]] = True
        else:
            leader = min(own - own % stride + stride // 2, len(group) - 1)
            first = min(max(leader - size // 2, 0), len(group) - size)
            seen[query, group[first : first + size]] = True
    return seen


def natten(q, k, v, axes, added=0.0):
    seen = functools.reduce(np.kron, axes)
    flat = [x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(1, 2) for x in (q, k, v)]
    odds = seen * np.exp(flat[0] @ flat[1].mT / np.sqrt(DIM) + added)
    out = odds / odds.sum(-1, keepdims=True) @ flat[2]
    return out.swapaxes(1, 2).reshape(q.shape)


@pytest.mark.parametrize(
    ("grid", "size", "dilation", "stride"),
    [
        ((11,), 4, 2, 1),
        ((7, 8), 3, 2, 1),
        ((3, 4, 5), 3, 1, 1),
        ((7, 8), 4, 1, 2),
        ((7, 8), 5, 1, 3),
    ],
)
def test_natten_windows(page, rng, grid, size, dilation, stride):
    arrays = normal(rng, 3, 2, *grid, HEADS, DIM)
    indices = pk.neighborhood_indices(grid, size, dilation=dilation)
    if stride > 1:
        indices = page.strided(grid, size, stride)
    expected = natten(*arrays, [natten_axis(n, size, dilation, stride) for n in grid])
    np.testing.assert_allclose(page.na(*arrays, indices), expected, atol=1e-5)


def test_natten_with_a_causal_axis(page, rng):
    video, line = (normal(rng, 3, 2, *grid, HEADS, DIM) for grid in ((5, 4, 6), (5,)))
    axes = natten_axis(5, 3, is_causal=True), natten_axis(4, 3), natten_axis(6, 3)
    indices = page.with_past(5, 3, pk.neighborhood_indices((4, 6), 3))
    np.testing.assert_allclose(
        page.na(*video, indices), natten(*video, axes), atol=1e-5
    )
    out = pk.attention(*line, window=(2, 0), layout="bshd")
    np.testing.assert_allclose(out, natten(*line, axes[:1]), atol=1e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_natten_rpb(page, rng, dilation):
    grid, rpb = (6, 7), normal(rng, HEADS, 5, 5)
    arrays, added = normal(rng, 3, 2, *grid, HEADS, DIM), np.zeros((HEADS, 42, 42))
    axes = [natten_axis(n, 3, dilation) for n in grid]
    for i, j in np.argwhere(np.kron(*axes)):
        down, right = np.subtract(divmod(j, 7), divmod(i, 7)) // dilation
        added[:, i, j] = rpb[:, 2 + down, 2 + right]
    indices = pk.neighborhood_indices(grid, 3, dilation=dilation)
    out = page.na(*arrays, indices, bias=rpb[None, :, *page.offsets(grid, 3, dilation)])
    np.testing.assert_allclose(out, natten(*arrays, axes, added), atol=1e-5)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention(page, rng):
    def mask_mod(batch, head, query, key):
        return (query >= key) & ((query // 8 + key // 4 + head) % 3 > 0)

    def score_mod(score, batch, head, query, key):
        return score - 0.1 * (query - key)

    q, k, v = torch.from_numpy(normal(rng, 3, 2, HEADS, 30, DIM))
    sizes = mask_mod, None, HEADS, 30, 30, "cpu"
    block_mask = flex.create_block_mask(*sizes, BLOCK_SIZE=(8, 4))
    expected = flex.flex_attention(q, k, v, block_mask=block_mask)
    torch.testing.assert_close(page.causal_flex(q, k, v, block_mask), expected)

    indices = torch.from_numpy(page.listed(flex.create_mask(*sizes)))
    bias = score_mod(0, None, None, torch.arange(30)[:, None], indices)
    expected = flex.flex_attention(q, k, v, score_mod, block_mask)
    torch.testing.assert_close(
        pk.sparse_attention(q, k, v, indices, bias=bias), expected
    )
