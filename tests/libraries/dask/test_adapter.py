"""Arguments, ``out=`` and errors."""

import dask.array as da
import numpy as np
import pytest

import portakern as pk
from portakern._contract.backend import DeclinedError
from tests.libraries.dask.chunking import assert_close, computed, normal
from tests.support import oracle
from tests.support.spies import intercept

(WHOLE,) = normal((2, 6, 4))
TABLES = normal((6, 2), (6, 2), seed=1)


@pytest.fixture
def x():
    return da.from_array(WHOLE, chunks=(1, 4, 4))


def test_out_stands_for_the_result_and_its_old_values_are_not_computed(x):
    def refuse(_):
        raise AssertionError("computed")

    out = da.empty(x.shape, chunks=3).map_blocks(refuse, meta=WHOLE)
    chunks = out.chunks
    assert pk.attention(x, x, x, out=out, backend="numba") is out
    assert out.chunks == chunks
    assert_close(computed(out), oracle.attention(WHOLE, WHOLE, WHOLE)[:1])


def test_a_float32_out_keeps_a_half_result_unrounded(x):
    half = x.astype(np.float16)
    expected = oracle.attention(*[half.compute()] * 3)[:1]
    indices = np.broadcast_to(np.arange(6), (1, 6, 6))
    dense, sparse = da.empty_like(x), da.empty_like(x)
    pk.attention(half, half, half, out=dense, backend="numba")
    pk.sparse_attention(half, half, half, indices, out=sparse, backend="numba")
    assert dense.dtype == sparse.dtype == np.float32
    assert_close(computed((dense, sparse)), expected * 2)


def test_rope_in_place_spares_what_was_built_before(x):
    q, k, earlier = x, x * 2, x + 0
    rest = [1, 2, 3, 4], [4, 3, 2, 1], *TABLES
    pk.qk_norm_rope(q, k, *rest, out=(k, q), backend="numba")
    assert_close(computed((k, q)), oracle.qk_norm_rope(WHOLE, WHOLE * 2, *rest))
    np.testing.assert_array_equal(earlier.compute(), WHOLE)


def test_small_arguments_may_change_after_the_call(x):
    cos, sin = (table.copy() for table in TABLES)
    stops = np.arange(1, 7)
    results = pk.rope(x, cos, sin), pk.attention(x, x, x, key_range=(None, stops))
    cos[:], stops[:] = 0, 0
    attended, _ = oracle.attention(WHOLE, WHOLE, WHOLE, causal=True)
    assert_close(computed(results), [oracle.rope(WHOLE, *TABLES), attended])


def test_a_mask_and_its_transpose_in_one_graph(x):
    masks = np.tri(6, dtype=bool), np.tri(6, dtype=bool).T
    results = tuple(pk.attention(x, x, x, mask=mask) for mask in masks)
    expected = [oracle.attention(WHOLE, WHOLE, WHOLE, mask=mask)[0] for mask in masks]
    assert_close(computed(results), expected)


def test_big_endian_chunks():
    x = da.from_array(WHOLE.astype(">f4"), chunks=3)
    out = pk.rope(x, *TABLES, backend="numba")
    assert_close(computed(out), [oracle.rope(WHOLE, *TABLES)])


def test_packed_ranges_come_back_as_dask_arrays():
    ranges = pk.packed_key_range(da.from_array(np.array([0, 2, 5]), 2), causal=True)
    assert [x.tolist() for x in computed(ranges)] == [[0, 0, 2, 2, 2], [1, 2, 3, 4, 5]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda **form: pk.rope_tables(6, 4, **form),
        lambda **form: pk.axial_rope_tables(
            np.arange(12).reshape(6, 2), (2, 2), **form
        ),
        lambda **form: pk.rope_tables_from_config({"head_dim": 4}, 6, **form),
    ],
)
def test_tables_like_a_dask_array(x, build, dtype):
    tables, expected = build(like=x, dtype=dtype), build(dtype=dtype)
    np.testing.assert_array_equal(computed(tables), expected, strict=True)
    out = pk.rope(x, *tables, backend="numba")
    assert_close(computed(out), [oracle.rope(WHOLE, *expected)])


def test_tables_follow_dask_positions():
    tables = pk.rope_tables(da.arange(6, chunks=4), 4)
    np.testing.assert_array_equal(computed(tables), pk.rope_tables(6, 4))


def test_mixed_libraries_are_refused(x):
    with pytest.raises(TypeError, match="k must be a dask array, as q is, got a numpy"):
        pk.attention(x, WHOLE, x)
    with pytest.raises(TypeError, match="out must be a dask array"):
        pk.rope(x, *TABLES, out=WHOLE.copy())
    with pytest.raises(TypeError, match="mask must be a numpy array"):
        pk.attention(WHOLE, WHOLE, WHOLE, mask=da.ones((6, 6)))


def test_unknown_chunk_sizes_are_refused(x):
    k = x[:, x[0, :, 0] > 0]
    with pytest.raises(ValueError, match=r"call k\.compute_chunk_sizes\(\)"):
        pk.attention(x, k, k)


def test_masked_chunks_are_refused(x):
    with pytest.raises(TypeError, match="v must have plain NumPy chunks"):
        pk.attention(x, x, da.ma.masked_less(x, 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x[:, :1], ValueError, "a chunk of v must be as its Dask array"),
        (lambda x: x.astype("f2"), TypeError, "a chunk of v must be as its Dask array"),
        (np.ma.masked_array, TypeError, "v is a masked array"),
    ],
)
def test_a_chunk_that_is_not_as_declared_reaches_no_kernel(
    x, change, error, message, kernel_calls
):
    out = pk.attention(x, x, x.map_blocks(change, meta=WHOLE))
    with pytest.raises(error, match=message):
        out.compute()
    assert not kernel_calls


def test_the_cupy_back_end_is_refused_at_once(x):
    with pytest.raises(pk.BackendError, match="does not take Dask arrays"):
        pk.attention(x, x, x, backend="cupy")


def test_a_back_end_that_declines_in_a_task(x):
    def decline(run, call):
        raise DeclinedError("it was told not to run in a Dask task")

    with intercept("numba", decline):
        with pytest.raises(pk.BackendError, match="told not to run"):
            pk.rope(x, *TABLES, backend="numba").compute()
        with pytest.warns(pk.FallbackWarning, match="told not to run"):
            results = computed(pk.rope(x, *TABLES))
    assert_close(results, [oracle.rope(WHOLE, *TABLES)])
