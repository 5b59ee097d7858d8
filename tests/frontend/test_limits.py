"""No size that a broadcast array or an int can claim crashes, wraps or hangs a call."""

from contextlib import nullcontext
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from tests.support.spies import forget_plans, intercept, no_new_plans


def ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


def make(name, *, batch=(), heads=1, q_len=1, kv_len=2, dim=2, value_dim=2, slots=1):
    """Return the arguments of a public call with these sizes."""
    rows, keys = (*batch, heads, q_len), (*batch, 1, kv_len)
    q, k, v, lse = (
        ones(*rows, dim),
        ones(*keys, dim),
        ones(*keys, value_dim),
        ones(*rows),
    )
    out, table = ones(*rows, value_dim), ones(q_len, dim // 2)
    indices = ones(*batch, 1, q_len, slots, dtype=np.int32)
    return {
        "rope": (q, table, table),
        "qk_norm_rope": (q, q, ones(dim), ones(dim), table, table),
        "attention": (q, k, v),
        "attention_backward": (out, q, k, v, out, lse),
        "attention_weights": (q, k),
        "merge_attention": ([out], [lse]),
        "lightning_indexer": (q, k, lse, slots),
        "sparse_attention": (q, k, v, indices),
        "sparse_attention_backward": (out, q, k, v, indices, out, lse),
    }[name]


class StartedError(Exception):
    pass


@pytest.fixture
def no_kernels():
    """Stop a call where its work would begin."""

    def stop(run, call):
        raise StartedError

    with intercept("numba", stop), intercept("portable", stop):
        yield


DENSE = ["attention", "attention_backward"]
SPARSE = ["sparse_attention", "sparse_attention_backward"]
KEYED = [*DENSE, *SPARSE, "attention_weights", "lightning_indexer"]
ROPES = ["rope", "qk_norm_rope"]
ALL = [*KEYED, *ROPES, "merge_attention"]
PAST = [
    (KEYED + ROPES, {"dim": 2**57}, r"2\*\*24 channels in a head, got 1441"),
    (KEYED + ROPES, {"dim": 2**24 + 2}, "channels in a head"),
    ([*DENSE, *SPARSE, "merge_attention"], {"value_dim": 2**57}, "channels"),
    (ALL, {"heads": 2**32 + 1}, r"2\*\*32 heads"),
    (ALL, {"q_len": 2**57}, r"2\*\*56 tokens"),
    (KEYED, {"kv_len": 2**57}, r"k must have at most 2\*\*56 tokens"),
    (ALL, {"batch": (2**57,)}, r"2\*\*56 elements"),
    (ALL, {"batch": (2**14, 2**14), "heads": 2**14, "q_len": 2**15}, "elements"),
    (SPARSE, {"slots": 2**57}, r"indices must have at most 2\*\*32"),
    (["lightning_indexer"], {"slots": 2**31 - 1, "q_len": 2**29}, "the result must"),
    (["attention_weights"], {"kv_len": 2**29, "q_len": 2**28}, "the result must"),
    (["attention"], {"kv_len": 2**36 + 1}, r"2\*\*36 keys in range"),
    (["attention"], {"kv_len": 2**35, "q_len": 2**24}, r"2\*\*62 multiply-adds"),
    (["lightning_indexer"], {"kv_len": 2**30, "heads": 2**30}, "multiply-adds"),
    (SPARSE, {"slots": 2**32, "q_len": 2**25}, "multiply-adds"),
]


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("name", "sizes", "words"),
    [(name, *row) for names, *row in PAST for name in names],
    ids=str,
)
def test_a_size_past_its_limit_is_refused(name, sizes, words):
    with pytest.raises(ValueError, match=words):
        getattr(pk, name)(*make(name, **sizes))


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    "sizes",
    [{"dim": 2**24}, {"value_dim": 2**24}, {"kv_len": 2**36}, {"heads": 2**26}],
    ids=str,
)
def test_a_size_within_its_limit_is_taken(sizes):
    with pytest.raises(StartedError):
        pk.attention(*make("attention", **sizes))


@pytest.mark.usefixtures("no_kernels")
def test_a_block_counts_its_keys_at_every_length():
    def attend(kv_len):
        q, k, v, indices = make("sparse_attention", kv_len=kv_len, slots=2**10)
        pk.sparse_attention(q, k, v, 0 * indices, block_size=(1, 2**30))

    with pytest.raises(StartedError):
        attend(5)
    with pytest.raises(ValueError, match=r"2\*\*36 keys in range.*list fewer"):
        attend(2**30)


def test_tables_may_have_rows_up_to_the_limit():
    x, table = ones(1, 2), ones(2**56, 1)
    assert pk.rope(x, table, table, offset=2**56 - 1).tolist() == [[0, 2]]
    with pytest.raises(ValueError, match=r"cos must have at most 2\*\*56 rows"):
        pk.rope(x, *[ones(2**56 + 1, 1)] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (3, 0)},
        {"causal": True, "q_offset": 3},
        {"causal": True, "q_offset": [3]},
        {"key_range": (2**56 - 4, None)},
        {"key_range": ([[2**55]], [[2**55 + 4]])},
    ],
    ids=str,
)
def test_only_the_keys_in_range_count(options):
    inputs = make("attention", batch=(1,), kv_len=2**56)
    out, lse = pk.attention(*inputs, **options, scale=0, return_lse=True)
    np.testing.assert_allclose(out, 1)
    np.testing.assert_allclose(lse, np.log(4), 1e-6)


@pytest.mark.usefixtures("no_kernels")
def test_ranges_are_counted_at_every_call():
    inputs = make("attention", kv_len=2**40)
    for few, many in [(4, 2**40), (np.array([4]), np.array([2**40]))]:
        with pytest.raises(StartedError):
            pk.attention(*inputs, key_range=(0, few))
        with no_new_plans(), pytest.raises(ValueError, match="keys in range"):
            pk.attention(*inputs, key_range=(0, many))
    # Array code goes through the keys that only an array rules out.
    with pytest.raises(ValueError, match="keys in range"):
        pk.attention(*inputs, key_range=(0, few), backend="portable")


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("name", ["attention", "lightning_indexer"])
def test_a_shared_plan_warns_and_then_refuses_as_the_keys_grow(name):
    def call(kv_len):
        getattr(pk, name)(*make(name, q_len=2**26, kv_len=kv_len))

    with pytest.raises(StartedError):
        call(2)
    with no_new_plans():
        warned = pytest.warns(RuntimeWarning, match="hours")
        with warned as caught, pytest.raises(StartedError):
            call(2**20)
        assert caught[0].filename == __file__
        with pytest.raises(ValueError, match="multiply-adds"):
            call(2**31 - 1)


@pytest.mark.usefixtures("no_kernels")
def test_the_keys_between_the_ranges_of_neighbours_count():
    starts, k = np.array([0, 2**49]), ones(2**50, 8)
    with pytest.raises(ValueError, match="keys in range"):
        pk.attention(ones(2, 8), k, k, key_range=(starts, starts + 4))


def test_a_small_plan_holds_no_check():
    forget_plans()
    with mock.patch("portakern._arguments.limits._check_work") as check:
        pk.attention(*make("attention", heads=32, dim=128, value_dim=128))
    check.assert_not_called()
    forget_plans()


@pytest.mark.usefixtures("no_kernels")
def test_a_result_that_would_be_made_in_parts_fails_before_the_first():
    x = np.broadcast_to(np.ones((2**12, 1, 1, 1, 2), "f4"), (2**12, 2**38, 1, 1, 2))
    with pytest.raises(MemoryError):
        pk.rope(x, ones(1, 1), ones(1, 1))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": (0,), "q_len": 2**50},
        {"batch": (2**50,), "q_len": 0},
        {"batch": (0,), "kv_len": 2**31 - 1, "slots": 2**31 - 1},
    ],
    ids=str,
)
def test_a_long_call_with_nothing_to_compute_ends(name, sizes):
    if name.endswith("backward") and sizes["batch"] != (0,):
        sizes = sizes | {"kv_len": 0}  # Or else dk has elements.
    results = getattr(pk, name)(*make(name, **sizes))
    first = results[0] if isinstance(results, tuple) else results
    assert first.shape[:-1] == (*sizes["batch"], 1, sizes.get("q_len", 1))
    assert first.dtype == ("int32" if name == "lightning_indexer" else "float32")


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(("size", "error"), [(2**26, MemoryError), (2**29, ValueError)])
def test_a_result_for_every_pair_counts_in_full(size, error):
    """Even where the range leaves little to compute."""
    sizes, options = {"q_len": size, "kv_len": size}, {"window": (0, 0)}
    with pytest.raises(error):
        pk.attention_weights(*make("attention_weights", **sizes), **options)
    options |= {"bias": ones(size, size), "return_dbias": True}
    with pytest.raises(error):
        pk.attention_backward(*make("attention_backward", **sizes), **options)


@pytest.mark.parametrize(
    ("name", "sizes", "error"),
    [
        ("attention", {"batch": (2**50,)}, MemoryError),
        ("attention", {"batch": (2**26,), "kv_len": 2**35}, ValueError),
        ("attention_backward", {"batch": (2**25, 2**25)}, MemoryError),
        ("attention_weights", {"batch": (2**50,)}, MemoryError),
        ("attention", {"batch": (2**50,), "q_len": 0}, None),
        ("attention_backward", {"batch": (2**50,), "q_len": 0, "kv_len": 0}, None),
        ("attention_weights", {"batch": (2**50,), "kv_len": 0}, None),
    ],
    ids=str,
)
def test_dropout_numbers_no_rows_of_a_refused_or_empty_call(name, sizes, error):
    numbering = mock.patch("portakern._arguments.batch_rows._number_rows")
    forget_plans()
    with numbering as number_rows, pytest.raises(error) if error else nullcontext():
        getattr(pk, name)(*make(name, **sizes), dropout=0.5, seed=1)
    forget_plans()
    number_rows.assert_not_called()


def test_dbias_of_a_long_call_with_nothing_to_compute():
    inputs = make("attention_backward", batch=(0,), q_len=2**50)
    *_, dbias = pk.attention_backward(*inputs, bias=ones(2), return_dbias=True)
    assert dbias.tolist() == [0, 0]


def test_an_empty_result_keeps_its_dtype():
    x = ones(0, 1, 2**50, 2, dtype=ml_dtypes.bfloat16)
    out, lse = pk.attention(x, x, x, return_lse=True)
    assert (out.dtype, lse.dtype) == (x.dtype, np.float32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([0, 2**32 + 1],), r"cu_seqlens_q must have at most 2\*\*32 tokens"),
        (([0, 1], [0, 2**62]), r"cu_seqlens_k must have at most 2\*\*56 tokens"),
        ((np.array([0, 2**64 - 1], np.uint64),), "tokens"),
        ((np.broadcast_to(0, 2**50),), r"2\*\*32 entries"),
    ],
)
def test_packed_lengths_past_their_limits_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        pk.packed_key_range(*arguments)


def test_a_long_pack_has_every_range():
    lengths = [70_000, 0, 3, 70_000]
    ends = np.cumsum([0, *lengths])
    start, stop = pk.packed_key_range(ends, causal=True)
    np.testing.assert_array_equal(start, np.repeat(ends[:-1], lengths))
    np.testing.assert_array_equal(stop, np.arange(ends[-1]) + 1)


def test_packed_ranges_do_not_wrap_in_32_bits():
    import jax.numpy as jnp

    with pytest.raises(ValueError, match="must fit int32"):
        pk.packed_key_range(jnp.array([0, 1]), [0, 2**31])


def test_too_many_pairs_of_dask_chunks_are_refused():
    import dask.array as da

    x = da.ones((2**13, 2), chunks=(1, 2))
    with pytest.raises(ValueError, match=r"2\*\*25 pairs of chunks"):
        pk.attention(x, x, x)
    with pytest.raises(ValueError, match=r"weights must have at most 2\*\*25 chunks"):
        pk.attention_weights(x, x, window=(0, 0))
    options = {"bias": ones(2**13, 2**13), "window": (0, 0), "return_dbias": True}
    with pytest.raises(ValueError, match=r"dbias must have at most 2\*\*25 chunks"):
        pk.attention_backward(x, x, x, x, x, x[:, 0], **options)


def test_dropout_on_a_huge_dask_batch_stays_lazy():
    import dask.array as da

    x = da.ones((2**34, 1, 1, 2), chunks=(2**26, 1, 1, 2))
    assert pk.attention(x, x, x, dropout=0.5, seed=1).chunks == x.chunks


def test_a_compiled_function_is_checked_at_every_call():
    import torch

    attend = torch.compile(
        lambda q: pk.attention(q, q, q), backend="eager", dynamic=True
    )
    assert attend(torch.ones(1).expand(2, 8)).shape == (2, 8)
    with pytest.raises(ValueError, match="channels in a head"):
        attend(torch.ones(1).expand(2, 2**57))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_size_gets_no_bound(strict):
    import torch

    class Attend(torch.nn.Module):
        def forward(self, q):
            return pk.attention(q, q, q, scale=1.0)

    Attend()(torch.ones(2, 2))  # Strict export objects to loading the adapter.
    axes = {i: torch.export.Dim(f"axis{i}") for i in (0, 2, 3)}
    program = torch.export.export(
        Attend(), (torch.ones(2, 3, 4, 8),), dynamic_shapes=(axes,), strict=strict
    )
    q = torch.ones(5, 3, 6, 16)
    torch.testing.assert_close(program.module()(q), q)
