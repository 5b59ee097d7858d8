"""No length of scratch memory wraps around to a small one."""

import numpy as np
import pytest

from portakern._contract.calls import AttentionCall, KeyValues, Scoring
from portakern_numba.jobs import MergeJob, MergeScratch
from portakern_numba.runtime import team
from portakern_numba.runtime.loading import load_kernel
from tests.backends.numba.calls import run

# In bytes, these wrap to zero, wrap only in their sum, or fit no word at all.
LENGTHS = [(2**61, 1, 1, 1), (1, 2**62, 1, 1), (2**59, 2**60, 2**60, 2**60)]
LENGTHS += [(1, 1, 1, 2**64 + 1), (1, -1, 1, 1), (2**48,) * 4]


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("work", [0, 3e6, 1e8, 1e12])
def test_every_kind_of_launch_refuses_impossible_lengths(lengths, work):
    parts, out = np.ones((2, 1, 1, 1), np.float32), np.zeros((1, 1, 1, 1), np.float32)
    kernel = load_kernel("merge.merge", "float32")
    job = MergeJob(parts, np.zeros((2, 1, 1, 2), np.float32), None, out, None, 2)
    with pytest.raises(MemoryError):
        team.launch(kernel, job, MergeScratch(*lengths, 1, 1), 1, work)
    assert out == 0
    team.launch(kernel, job, MergeScratch(2, 2, 2, 1, 1, 1), 1, work)
    assert out == 1


@pytest.mark.parametrize("power", [50, 55, 57, 60])
def test_a_head_too_wide_for_any_memory(power):
    q = np.broadcast_to(np.float32(1), (1, 1, 1, 2**power))
    with pytest.raises(MemoryError, match="scratch memory"):
        run(AttentionCall(q, KeyValues(q, q[..., :1]), Scoring(1.0)))
