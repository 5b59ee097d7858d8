"""The top-k across chunks of keys, on scores that float32 holds exactly."""

import numpy as np
import pytest

import portakern as pk
from tests.backends.nki.targets import TARGET
from tests.support.cases import Shape, indexer_inputs
from tests.support.checks import check_indexer


@pytest.mark.parametrize("kv_len", [8193, 16385, 40_000])
def test_more_keys_than_one_search_takes(nki, rng, kv_len):
    inputs = indexer_inputs(rng, Shape((), 3, 1, 4, kv_len, 4), "bfloat16")
    starts = np.array([0, 8000, kv_len - 30, kv_len])
    indices, _ = check_indexer(nki, *inputs, 77, key_range=(starts, None))
    assert (indices[0] >= 0).sum(-1).tolist() == [77, 77, 30, 0]


def test_ties_across_chunks_go_to_the_lower_index(nki):
    k = np.zeros((1, 20_000, 1), np.float32)
    k[0, 19_990:], k[0, 8190:8194] = 2, 1
    q, weights = np.ones((1, 1, 1), np.float32), np.ones((1, 1), np.float32)
    indices, _ = check_indexer(nki, q, k, weights, 20)
    expected = [*range(19_990, 20_000), *range(8190, 8194), *range(6)]
    assert indices[0, 0].tolist() == expected


def test_largest_top_k_and_head_size_fit_the_chip(nki, rng):
    check_indexer(nki, *indexer_inputs(rng, Shape((), 2, 1, 1, 10_300, 1024)), 4096)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_causal_rows_across_tiles(nki, rng, layout):
    inputs = indexer_inputs(rng, Shape((), 4, 2, 700, 560, 130), layout=layout)
    check_indexer(nki, *inputs, 9, causal=True, layout=layout)


def test_the_lowest_scores_keep_their_order(nki):
    largest = np.finfo(np.float32).max
    k = np.array([np.nan, np.inf, largest, 1, -1, 0, -np.inf, 7], np.float32)
    q, weights = np.ones((1, 1, 1), np.float32), -np.ones((1, 1), np.float32)
    options = {"key_range": (None, 7), "return_scores": True, "backend": "nki"}
    indices, scores = pk.lightning_indexer(q, k[None, :, None], weights, 9, **options)
    assert indices[0, 0].tolist() == [4, 5, 6, 3, 2, 1, 0, -1, -1]
    expected = [0, 0, 0, -1, -largest, -np.inf, np.nan, -np.inf, -np.inf]
    np.testing.assert_allclose(scores[0, 0], expected, rtol=2e-7)


def test_a_new_decode_position_compiles_nothing(chip, rng):
    inputs = indexer_inputs(rng, Shape((), 2, 1, 1, 1100, 4))
    for offset in 0, 3, 512, 1099:
        check_indexer(TARGET, *inputs, 8, causal=True, q_offset=offset)
    assert chip.launches == ["lightning_indexer"] * 4
    assert len(chip.programs) == 1
