"""Origins, offset arrays and destinations, given straight to the back end."""

import sys

import numpy as np
import pytest

import portakern_numba
from portakern._contract.calls import KeyRange, Origin, RopeCall
from portakern._contract.fields import FIELDS
from tests.backends.numba.calls import run
from tests.backends.numba.records import check_key_range
from tests.support import cases
from tests.support.accuracy import assert_same
from tests.support.cases import Shape

SHAPES = {
    "decode": Shape((2,), 4, 2, 3, 70),
    "split": Shape((2,), 2, 1, 2, 1100, 8),
    "tiled": Shape((2,), 4, 2, 37, 130),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "origin", [Origin(2, 9, 0), Origin(0, 5, 40), Origin(0, 2**40, 2**40)], ids=str
)
@pytest.mark.parametrize("name", ["band", "numbers", "offsets", "gaps", "arrays"])
def test_ranges_count_from_the_origin(rng, shape, origin, name):
    first, middle = origin.first_key, origin.first_key + shape.kv_len // 2
    offset = middle - origin.first_query
    scattered = rng.integers(-40, 40, (2, shape.q_len))
    keys = {
        "band": KeyRange(offset, behind=20, ahead=1),
        "numbers": KeyRange(0, start=first + 3, stop=first + shape.kv_len - 9),
        "offsets": KeyRange(ahead=0, q_offsets=np.array([[offset], [offset - 30]])),
        "gaps": KeyRange(behind=1, ahead=0, q_offsets=offset + scattered),
        "arrays": KeyRange(
            0, starts=middle + scattered, stops=np.array([[middle + 9]])
        ),
    }[name]
    unseen = check_key_range(rng, shape, keys, origin)
    assert 0 < unseen.mean() < 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_extreme_index_arrays_stay_between_guard_pages(python):
    script = (
        "from tests.backends.numba import records as r; print(r.between_guard_pages())"
    )
    assert int(python(script)) > 200


@pytest.mark.parametrize("given", [0, 1], ids=["q_out", "k_out"])
def test_rope_with_one_destination_of_two(rng, given):
    q, k = (cases.normal(rng, (2, heads, 5, 16)) for heads in (4, 2))
    call = RopeCall(q, *cases.tables(rng, (1, 9, 8)), 3, k=k)
    out = np.zeros_like((q, k)[given])
    results = run(call._replace(**{("q_out", "k_out")[given]: out}))
    assert results[given] is out
    for actual, expected in zip(results, run(call), strict=True):
        assert_same(actual, expected)


def test_operations_claim_only_fields_that_exist_and_are_honoured():
    claimed = {n: set(x.fields.split()) for n, x in portakern_numba.OPERATIONS.items()}
    assert set().union(*claimed.values()) <= set().union(*FIELDS.values())
    for name in ("sparse_attention", "sparse_attention_backward", "lightning_indexer"):
        assert claimed[name].isdisjoint({"mask", "softcap", "dropout"})
