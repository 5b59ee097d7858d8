"""``out=`` receives the result, wherever it lies."""

import numpy as np
import pytest

import portakern as pk
from tests.support import cases, oracle
from tests.support.accuracy import assert_rows_close, assert_same, tolerance
from tests.support.cases import SMALL, VIEWS, Shape, normal, qkv, tables

WRITABLE_VIEWS = [name for name in VIEWS if name != "read-only"]


def example(name, rng, shape=SMALL, dtype="float32", layout="bhsd"):
    """Return a function, its arguments and its exact result."""
    q, k, v = qkv(rng, shape, dtype, layout=layout)
    arguments = {
        "rope": (q, *tables(rng, (shape.q_len, shape.dim // 2))),
        "attention": (q, k, v),
        "sparse_attention": (q, k, v, cases.key_lists(rng, shape)),
    }[name]
    expected = getattr(oracle, name)(*arguments, layout=layout)
    return getattr(pk, name), arguments, expected if name == "rope" else expected[0]


def fill(target, function, arguments, out, **options):
    """Call with arrays that are on the target already, and return `out`'s values."""
    target.require(function, target.get(arguments[0]).dtype.name)
    if target.name == "jax":
        pytest.skip("JAX arrays are immutable")
    returned = function(*arguments, out=out, backend=target.backend, **options)
    if function is pk.qk_norm_rope:
        assert [id(x) for x in returned] == [id(x) for x in out]
        return tuple(map(target.get, out))
    assert returned is out
    return target.get(out)


functions = pytest.mark.parametrize("name", ["rope", "attention", "sparse_attention"])


@functions
@pytest.mark.parametrize("view", WRITABLE_VIEWS)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        (SMALL, "bhsd"),
        (Shape((), 4, 2, 1, 70), "bshd"),
        (Shape((2, 3), 2, 1, 4, 9), "bshd"),
    ],
    ids=str,
)
def test_any_view(target, rng, name, view, shape, layout):
    function, arguments, expected = example(name, rng, shape, layout=layout)
    out = target.put(VIEWS[view](np.full(expected.shape, np.nan, np.float32)))
    result = fill(target, function, target.put_all(arguments), out, layout=layout)
    assert_rows_close(result, expected, tolerance(target, "float32"))


@pytest.mark.frameworks
@functions
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("q_len", [1, 19])
def test_nothing_around_it_is_touched(target, rng, name, dtype, q_len):
    shape = Shape((2,), 4, 2, q_len, 30, 22)
    function, arguments, expected = example(name, rng, shape, dtype)
    target.require(function, dtype)
    larger = target.put(np.full([n + 2 for n in expected.shape], 7, dtype))
    inner = (slice(1, -1),) * 4
    result = fill(target, function, target.put_all(arguments), larger[inner])
    assert_rows_close(result, expected, tolerance(target, dtype))
    around = target.get(larger).copy()
    around[inner] = 7
    assert (around == 7).all()


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["attention", "sparse_attention"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [SMALL, Shape(q_len=1, kv_len=301)], ids=str)
def test_float32_keeps_a_half_result_unrounded(target, rng, name, dtype, shape):
    function, arguments, expected = example(name, rng, shape, dtype)
    target.require(function, dtype)
    out = target.put(np.zeros(expected.shape, np.float32))
    result = fill(target, function, target.put_all(arguments), out)
    assert_rows_close(result, expected, tolerance(target, dtype))
    assert np.mean(result != result.astype(dtype)) > 0.9
    if target.backend in ("numba", "portable"):  # They have no matrix units.
        assert_rows_close(result, expected, tolerance(target, "float32"))


@pytest.mark.frameworks
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("view", ["contiguous", "sliced", "stepped", "transposed"])
@pytest.mark.parametrize("dim", [22, 64])
def test_rope_in_place(target, rng, view, interleaved, dim):
    x, rows = normal(rng, (2, 3, 9, dim + 5)), tables(rng, (9, dim // 2))
    options = {"rotary_dim": dim, "interleaved": interleaved}
    held = target.put(VIEWS[view](x))
    result = fill(target, pk.rope, (held, *rows), held, **options)
    expected = oracle.rope(x, *rows, **options)
    assert_rows_close(result, expected, tolerance(target, "float32"))


@pytest.mark.frameworks
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("across_heads", [False, True])
def test_norm_and_rope_in_place_on_a_fused_array(target, rng, dtype, across_heads):
    target.require(pk.qk_norm_rope, dtype)
    fused = normal(rng, (150, 4 + 2 + 2, 128), dtype)
    weights = (normal(rng, 128 * heads**across_heads) for heads in (4, 2))
    others = *weights, *tables(rng, (150, 32))
    options = {"rotary_dim": 64, "layout": "bshd"}
    expected = oracle.qk_norm_rope(fused[:, :4], fused[:, 4:6], *others, **options)
    held = target.put(fused.copy())
    q, k = held[:, :4, :], held[:, 4:6, :]
    fill(target, pk.qk_norm_rope, (q, k, *others), (q, k), **options)
    after = target.get(held)
    assert_rows_close(after[:, :6], np.concat(expected, 1), tolerance(target, dtype))
    assert_same(after[:, 6:], fused[:, 6:])


@pytest.mark.frameworks
@pytest.mark.parametrize("overlap", ["shifted", "flipped", "transposed", "swapped"])
def test_rope_into_memory_that_overlaps_its_input(target, rng, overlap):
    memory = normal(rng, (2, 9, 9, 32))
    others = *normal(rng, (2, 32)), *tables(rng, (8, 16))
    expected = oracle.qk_norm_rope(*memory[:, :8, :8], *others)
    held = target.put(memory.copy())
    q, k = held[0, :8, :8, :], held[1, :8, :8, :]
    if overlap == "flipped" and target.name.startswith("torch"):
        pytest.skip("PyTorch has no negative strides")
    out = {
        "shifted": lambda: (held[0, 1:, 1:, :], k),
        "flipped": lambda: (q, k[::-1, ...]),
        "transposed": lambda: (
            q,
            k.swapaxes(0, 1) if hasattr(k, "swapaxes") else held[1, 1:, :8, :],
        ),
        "swapped": lambda: (k, q),
    }[overlap]()
    results = fill(target, pk.qk_norm_rope, (q, k, *others), out)
    for result, wanted in zip(results, expected, strict=True):
        assert_rows_close(result, wanted, tolerance(target, "float32"))


@pytest.mark.frameworks
def test_rope_into_its_own_tables(target, rng):
    x, packed = normal(rng, (2, 40, 32)), normal(rng, (2, 40, 32))
    expected = oracle.rope(x, packed[0, :, :16], packed[0, :, 16:])
    held = target.put(packed.copy())
    arguments = target.put(x), held[0, :, :16], held[0, :, 16:]
    result = fill(target, pk.rope, arguments, held)
    assert_rows_close(result, expected, tolerance(target, "float32"))


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["attention", "sparse_attention"])
@pytest.mark.parametrize("position", [0, 1, 2], ids=list("qkv"))
def test_attention_into_one_of_its_inputs(target, rng, name, position):
    function, arguments, expected = example(name, rng, Shape((), 1, 1, 300, 300))
    held = target.put_all(arguments)
    result = fill(target, function, held, held[position])
    assert_rows_close(result, expected, tolerance(target, "float32"))


def test_it_is_returned_beside_lse(target, rng):
    inputs = qkv(rng)
    out = target.put(np.zeros_like(inputs[0]))
    on = {"return_lse": True, "backend": target.backend}
    returned, lse = pk.attention(*target.put_all(inputs), out=out, **on)
    assert returned is out
    expected = target.run(pk.attention, *inputs, return_lse=True)
    for actual, wanted in zip((out, lse), expected, strict=True):
        assert_same(target.get(actual), wanted)


@functions
@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_big_endian(rng, name, backend):
    function, arguments, expected = example(name, rng)
    out = np.zeros(expected.shape, ">f4")
    assert function(*arguments, out=out, backend=backend) is out
    assert_rows_close(out, expected, tolerance(None, "float32"))


def test_a_slot_of_a_cache(target, rng):
    k, rows = normal(rng, (2, 3, 1, 32)), tables(rng, (9, 16))
    cache = target.put(np.zeros((2, 3, 9, 32), np.float32))
    fill(target, pk.rope, (target.put(k), *rows), cache[:, :, 5:6, :], offset=5)
    expected = np.zeros((2, 3, 9, 32))
    expected[:, :, 5:6] = oracle.rope(k, *rows, offset=5)
    assert_rows_close(target.get(cache), expected, tolerance(target, "float32"))
