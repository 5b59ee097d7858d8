"""Dask's query planning, which must be chosen before dask.array is imported."""

SCRIPT = """
    import dask
    import dask.array as da
    import numpy as np

    import portakern as pk
    from tests.libraries.dask.chunking import assert_close, normal
    from tests.support import cases, checks, oracle
    from tests.support.every_call import CHECKS, pages, plain_target

    def put(array):
        return da.from_array(array, tuple(max(1, n * 2 // 3) for n in array.shape))

    assert hasattr(put(np.ones(1)), "expr")
    for check in [x for x in CHECKS if x is not pages]:  # Dask refuses those.
        target = plain_target("numba", put, lambda x: x.compute())
        check(target, np.random.default_rng(0), "float32")

    rng = np.random.default_rng(0)
    inputs = cases.backward_inputs(rng, cases.Shape((2, 3), 1, 1, 2, 3, 4))
    options = {"bias": np.ones((), "f4"), "dlse": cases.normal(rng, (2, 3, 1, 2))}
    checks.check_backward(target, *inputs, **options, dropout=0.5, seed=np.array(3))

    # Expressions in, and results that feed more expressions and calls.
    (x,) = normal((2, 6, 4))
    doubled = (put(x) * 2).rechunk(3)[:, 1:]
    once = pk.attention(doubled, doubled, doubled)
    twice = pk.attention(once, doubled, once + 1)
    wide = 2 * x[:, 1:]
    first, _ = oracle.attention(wide, wide, wide)
    second, _ = oracle.attention(first, wide, first + 1)
    assert_close(dask.compute(once, twice[1:]), (first, second[1:]))
    assert_close([twice.persist().compute()], [second])
    print("checked")
"""


def test_every_call_works_under_query_planning(python):
    assert python(SCRIPT, DASK_ARRAY__QUERY_PLANNING="True") == "checked\n"
