import dask.array as da
import numpy as np
import pytest

import portakern as pk
from tests.libraries.dask.chunking import DTYPES, computed, normal
from tests.support import oracle
from tests.support.checks import assert_attended


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sinks", [None, [0.5, 2.0, -1.0]])
def test_parts_chunked_differently(chunked, dtype, sinks):
    q, k, v = normal((2, 9, 3, 4), (2, 12, 3, 4), (2, 12, 3, 5), dtype=dtype)
    ranges = (0, 3), (3, 3), (3, 4), (4, 6), (6, 11), (11, 12)
    parts = [oracle.attention(q, k, v, key_range=r, layout="bshd") for r in ranges]
    outs = [chunked.put(out.astype(dtype)) for out, _ in parts]
    lses = [chunked.put(lse) if i else lse for i, (_, lse) in enumerate(parts)]

    results = computed(pk.merge_attention(outs, lses, sinks=sinks, layout="bshd"))
    expected = oracle.attention(q, k, v, sinks=sinks, layout="bshd")
    assert_attended(None, q, results, expected)


@pytest.mark.parametrize("count", [1, 2])
def test_parts_that_saw_no_key_are_neutral(count):
    out, lse = da.full((3, 2), np.nan, chunks=2), da.full(3, -np.inf, chunks=1)
    out, lse = computed(pk.merge_attention([out] * count, [lse] * count))
    assert (out == 0).all()
    assert (lse == -np.inf).all()
