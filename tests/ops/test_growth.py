"""A cache that grows keeps its plan, on every back end, and the results stay right."""

from contextlib import nullcontext

import numpy as np
import pytest

from tests.support import cases, checks
from tests.support.cases import Shape, qkv
from tests.support.spies import no_new_plans


@pytest.mark.frameworks
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_growing_cache_keeps_its_plan(target, rng, layout):
    for length in (2, 3, 32, 33, 600):
        shape = Shape((2,), 4, 2, 1, length)
        inputs = qkv(rng, shape, layout=layout)
        padding = np.arange(length) >= np.array([0, 1]).reshape(2, 1, 1, 1)
        moving = {"q_offset": length - 2, "key_range": (length // 3, length)}
        with no_new_plans() if length > 2 else nullcontext():
            for options in ({}, {"mask": padding}, moving):
                checks.check_attention(
                    target, *inputs, window=(20, 0), layout=layout, **options
                )


def test_a_growing_cache_keeps_the_plans_of_sparse_attention(target, rng):
    for length in (4, 5, 70):
        shape = Shape((2,), 4, 2, 1, length)
        inputs, indices = qkv(rng, shape), cases.key_lists(rng, shape, 3)
        with no_new_plans() if length > 4 else nullcontext():
            checks.check_indexer(
                target, *cases.indexer_inputs(rng, shape), 6, causal=True
            )
            checks.check_sparse(target, *inputs, indices)
