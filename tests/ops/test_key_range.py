"""`packed_key_range`, and how options become ranges before a back end sees them."""

import numpy as np
import pytest

import portakern as pk
from portakern._contract.fields import arrays_of
from portakern._contract.key_range import band_of
from tests.support.spies import spy_on


@pytest.mark.parametrize(
    ("options", "start", "stop"),
    [
        ({}, [0, 0, 4, 4, 4], [3, 3, 5, 5, 5]),
        ({"causal": True}, [0, 0, 4, 4, 4], [2, 3, 4, 4, 5]),
        ({"window": (0, 1)}, [1, 2, 4, 4, 4], [3, 3, 4, 5, 5]),
        ({"window": (2**63, 2**70)}, [0, 0, 4, 4, 4], [3, 3, 5, 5, 5]),
    ],
    ids=str,
)
def test_queries_are_aligned_with_the_end_of_their_keys(options, start, stop):
    q_ends = np.array([0, 2, 2, 5], np.uint8)
    ranges = pk.packed_key_range(q_ends, [0, 3, 4, 5], **options)
    assert [x.tolist() for x in ranges] == [start, stop]


def test_no_sequences():
    assert [x.shape for x in pk.packed_key_range([0])] == [(0,), (0,)]


def test_scalar_options_make_no_array():
    x = np.zeros((9, 4), np.float32)
    with spy_on("numba") as calls:
        pk.attention(x, x, x, causal=True, window=(2, 5), q_offset=1, key_range=(1, 99))
    assert arrays_of(calls[0]).keys() == {"q", "k", "v"}
    assert band_of(calls[0])[:4] == (-1, 2, 1, 9)
