"""Packed sequences that do not fill their room."""

import numpy as np
import pytest
import torch

import portakern as pk
from tests.support import oracle

ENDS, ROOM = [0, 1, 4], [0, 16, 48]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, (2, 1), (None, 0), (0, None)])
def test_each_sequence_sees_what_it_would_alone(rng, causal, window):
    q_lens, rooms = rng.integers(5, size=(2, 40))
    lengths, options = rng.integers(rooms + 1), {"causal": causal, "window": window}
    q_ends, k_ends = (np.cumsum([0, *x]) for x in (q_lens, rooms))
    start, stop = pk.packed_key_range(q_ends, k_ends, k_lengths=lengths, **options)
    expected = np.zeros((q_ends[-1], k_ends[-1]), bool)
    for b, length in enumerate(lengths):
        seen = oracle.visible(
            np.ones((1, q_lens[b], 1)), np.ones((1, length, 1)), **options
        )
        expected[q_ends[b] : q_ends[b + 1], k_ends[b] : k_ends[b] + length] = seen[0]
    keys = np.arange(k_ends[-1])
    assert (((start[:, None] <= keys) & (keys < stop[:, None])) == expected).all()


@pytest.mark.parametrize("form", [list, tuple, np.uint8, np.uint64, torch.tensor])
def test_any_integers(form):
    ranges = pk.packed_key_range(ENDS, ROOM, causal=True, k_lengths=form([9, 20]))
    assert [x.tolist() for x in ranges] == [[0, 16, 16, 16], [9, 34, 35, 36]]
    assert isinstance(ranges[0], torch.Tensor) == (form is torch.tensor)


def test_the_room_is_the_queries_by_default():
    ranges = pk.packed_key_range(ENDS, k_lengths=[0, 2])
    assert [x.tolist() for x in ranges] == [[0, 1, 1, 1], [0, 3, 3, 3]]


def test_no_sequences():
    assert [x.shape for x in pk.packed_key_range([0], [0], k_lengths=[])] == [(0,)] * 2


@pytest.mark.parametrize(
    ("lengths", "error", "words"),
    [
        (3, TypeError, "k_lengths must be an array or a list"),
        ([1.0, 2.0], TypeError, "k_lengths must hold integers"),
        ([True, True], TypeError, "k_lengths must hold integers"),
        ([0, 1, 2], ValueError, r"shape \(sequences,\) = \(2,\), got \(3,\)"),
        ([[1, 2]], ValueError, r"shape \(sequences,\)"),
        ([-1, 2], ValueError, r"k_lengths\[0\] must be between 0 and 16, .* got -1"),
        ([16, 33], ValueError, r"k_lengths\[1\] .* 32, .* got 33; .* not pages"),
        (np.uint64([1, 2**64 - 1]), ValueError, f"got {2**64 - 1}"),
    ],
)
def test_bad_lengths(lengths, error, words):
    with pytest.raises(error, match=words):
        pk.packed_key_range(ENDS, ROOM, k_lengths=lengths)
