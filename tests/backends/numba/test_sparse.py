"""What the front end's check of the indices hides from the shared suite."""

import numpy as np
import pytest

from portakern._contract.calls import AttentionCall, KeyValues, Scoring
from tests.backends.numba.calls import run
from tests.support import cases
from tests.support.cases import Shape


@pytest.mark.parametrize(
    ("shape", "slots"),
    [
        (Shape((1,), 4, 2, 3), 200),
        (Shape((1,), 24, 2, 3), 200),
        (Shape((1,), 4, 2, 3), 1100),
        (Shape((1,), 48, 4, 128), 5),
    ],
    ids=["decode", "tiled", "split", "several-heads"],
)
@pytest.mark.parametrize("slot", [0, -1])
def test_an_index_past_the_end_spoils_only_its_own_rows(rng, shape, slots, slot):
    indices = cases.key_lists(rng, shape, slots)
    indices[0, 1, 2, slot] = shape.kv_len
    q, k, v = cases.qkv(rng, shape)
    call = AttentionCall(q, KeyValues(k, v), Scoring(1.0), indices, return_lse=True)
    out, lse = run(call)
    spoilt, group = np.zeros(shape.lse, bool), shape.q_heads // shape.kv_heads
    spoilt[0, group : 2 * group, 2] = True
    np.testing.assert_array_equal(np.isnan(lse), spoilt)
    np.testing.assert_array_equal(np.isnan(out).sum(-1), spoilt * shape.dim)
