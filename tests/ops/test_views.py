"""Any view of any argument works, at any size, and the usual ones are not copied."""

import tracemalloc

import numpy as np
import pytest

import portakern as pk
from tests.support import cases, checks
from tests.support.accuracy import assert_same
from tests.support.cases import VIEWS, Shape, normal, tables, viewed

OPERATIONS = ["rope", "qk_norm_rope", "attention", "backward", "indexer", "sparse"]
PREFILL, DECODE = Shape(q_len=19, kv_len=23), Shape(q_len=1, kv_len=70)

every_operation = pytest.mark.parametrize("operation", OPERATIONS)


def example(operation, rng, shape, dtype="float32"):
    """Return the arguments and options of a call that has every array it can."""
    dout, q, k, v = cases.backward_inputs(rng, shape, dtype)
    queries = (*shape.batch, shape.q_len)
    ranges = {
        "causal": True,
        "q_offset": rng.integers(0, shape.kv_len + 1, shape.batch),
        "key_range": (rng.integers(0, 4, queries), rng.integers(9, 99, queries)),
    }
    sinks = {"sinks": normal(rng, shape.q_heads)}
    mask = {"mask": cases.float_mask(rng, (*shape.lse, shape.kv_len))}
    if operation == "attention":
        return (q, k, v), ranges | mask | sinks
    if operation == "backward":
        return (dout, q, k, v), ranges | mask | {"dlse": normal(rng, shape.lse)}
    if operation == "indexer":
        return (*cases.indexer_inputs(rng, shape, dtype), 5), ranges
    if operation == "sparse":
        return (q, k, v, cases.key_lists(rng, shape)), sinks
    rows = tables(rng, (30, shape.dim // 2))
    positions = {"positions": rng.integers(0, 30, queries)}
    if operation == "rope":
        return (q, *rows), positions
    k = normal(rng, (*k.shape[:-2], *q.shape[-2:]), dtype)
    return (q, k, *normal(rng, (2, shape.dim)), *rows), positions


def check(operation, target, arguments, options):
    return getattr(checks, f"check_{operation}")(target, *arguments, **options)


@every_operation
@pytest.mark.parametrize("shape", [PREFILL, DECODE], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_view(target, rng, view, shape, operation):
    for dtype in (target.dtypes[0], target.dtypes[-1]):
        call = example(operation, rng, shape, dtype)
        check(operation, target, *viewed(VIEWS[view], call))


@every_operation
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_broadcast_view(target, rng, axis, operation):
    def broadcast(array):
        if array.ndim < 2:
            return array
        return np.broadcast_to(array.take([0], axis), array.shape)

    check(operation, target, *viewed(broadcast, example(operation, rng, PREFILL)))


@pytest.mark.parametrize("view", VIEWS)
def test_view_of_saved_results(target, rng, view):
    dout, q, k, v = cases.backward_inputs(rng, PREFILL)
    saved = viewed(VIEWS[view], checks.check_attention(target, q, k, v))
    results = target.run(pk.attention_backward, dout, q, k, v, *saved)
    checks.assert_gradients(target, results, dout, q, k, v)


@every_operation
@pytest.mark.parametrize("kind", ["big-endian", "memory-mapped", "subclass"])
def test_kinds_of_numpy_array(target, rng, tmp_path, kind, operation):
    if type(target.put(np.zeros(1))) is not np.ndarray:
        pytest.skip("only NumPy has these")

    def convert(array):
        if kind == "big-endian":
            return array.astype(array.dtype.newbyteorder(">"))
        if kind == "subclass":
            return array.view(np.recarray)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    check(operation, target, *viewed(convert, example(operation, rng, PREFILL)))


@pytest.mark.frameworks
@every_operation
@pytest.mark.parametrize("view", ["contiguous", "sliced", "transposed"])
def test_many_batch_axes(target, rng, view, operation):
    call = example(operation, rng, Shape((2, 1, 3), 2, 1, 5, 12))
    check(operation, target, *viewed(VIEWS[view], call))


def test_many_batch_axes_that_broadcast(target, rng):
    shape = Shape((2, 3), 2, 1, 5, 12)
    options = {
        "mask": rng.random((2, 1, 1, 5, 12)) < 0.7,
        "key_range": (rng.integers(0, 4, (1, 3, 1)), None),
        "causal": True,
        "q_offset": np.array([[7], [4]]),
    }
    checks.check_attention(target, *cases.qkv(rng, shape), **options)


@pytest.mark.frameworks
@every_operation
@pytest.mark.parametrize(
    "empty",
    [
        {"batch": (0,)},
        {"batch": (2, 0, 3)},
        {"q_heads": 0},
        {"q_heads": 0, "kv_heads": 0},
        {"q_len": 0},
        {"kv_len": 0},
        {"q_len": 0, "kv_len": 0},
        {"dim": 0, "value_dim": 4},
        {"value_dim": 0},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy")  # the oracle's empty mean
def test_size_zero(target, rng, empty, operation):
    shape = Shape(q_len=3, kv_len=5)._replace(**empty)
    arguments, options = example(operation, rng, shape._replace(kv_len=5))
    if shape.kv_len == 0 and operation != "sparse":
        arguments, options = example(operation, rng, shape)
    elif shape.kv_len == 0:
        q, k, v, indices = arguments
        arguments = q, k[:, :, :0], v[:, :, :0], np.full_like(indices, -1)
    check(operation, target, arguments, options)


def test_no_slots(target, rng):
    checks.check_sparse(target, *cases.qkv(rng), cases.key_lists(rng, slots=0))


@every_operation
def test_inputs_are_left_alone(target, rng, operation):
    call = example(operation, rng, PREFILL)
    originals, copies = [], []
    viewed(originals.append, call)
    viewed(lambda array: copies.append(array.copy()), call)
    check(operation, target, *call)
    for original, copy in zip(originals, copies, strict=True):
        assert_same(original, copy)


def peak_bytes(call):
    call()  # Compiling allocates too.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["numba", "portable"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", ["sliced", "bshd", "broadcast", "batch-axes"])
def test_keys_and_values_are_not_copied(backend, dtype, view):
    cache = np.zeros((3, 2, 2, 32_768, 64), dtype)
    k = {
        "sliced": cache[:, 0, :, 5:-5],
        "bshd": cache.reshape(3, 32_768, 4, 64)[:, :, :2].swapaxes(1, 2),
        "broadcast": np.broadcast_to(cache[:1, 0, :1], cache[:, 0].shape),
        "batch-axes": cache.swapaxes(0, 1),
    }[view]
    q = np.zeros((*k.shape[:-3], 8, 1, 64), dtype)
    indices = np.zeros((*k.shape[:-2], 1, 64), np.int32)

    def call():
        pk.attention(q, k, k, backend=backend)
        pk.sparse_attention(q, k, k, indices, backend=backend)

    assert peak_bytes(call) < k.nbytes / 2


@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_no_array_of_all_scores_is_made(backend):
    x = np.zeros((1, 4096, 4), np.float32)
    mask = np.broadcast_to(np.ones(4096, bool), (4096, 4096))
    options = {"causal": True, "mask": mask, "backend": backend}

    def call():
        saved = pk.attention(x, x, x, return_lse=True, **options)
        pk.attention_backward(x, x, x, x, *saved, **options)

    assert peak_bytes(call) < 4096 * 4096


def test_rope_in_place_needs_no_copy():
    x, table = np.zeros((8, 4096, 64), np.float16), np.zeros((4096, 32), np.float32)
    peak = peak_bytes(lambda: pk.rope(x, table, table, out=x, backend="numba"))
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("backend", ["numba", "portable"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_are_64_bit(rng, tmp_path, backend, axis):
    """The second half of each array lies 2**32 elements after the first."""
    shape = Shape((2,), 2, 2, 2, 2)
    memory = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=(2**32 + 4096,))
    inputs = cases.backward_inputs(rng, shape, "float16")
    strides = list(inputs[0].strides)
    strides[axis] = 2**33
    spread = [
        np.ndarray(x.shape, x.dtype, memory, 1024 * i, strides)
        for i, x in enumerate(inputs)
    ]
    for view, x in zip(spread, inputs, strict=True):
        view[...] = x

    def results(dout, q, k, v):
        on = {"backend": backend}
        saved = pk.attention(q, k, v, return_lse=True, **on)
        indices = pk.lightning_indexer(q, k, dout[..., 0], 2, **on)
        return (
            *saved,
            *pk.attention_backward(dout, q, k, v, *saved, **on),
            pk.sparse_attention(q, k, v, indices, **on),
            pk.rope(q, k[:, 0, :, :16], v[:, 0, :, :16], out=q, **on),
        )

    for actual, expected in zip(results(*spread), results(*inputs), strict=True):
        assert_same(actual, expected)
