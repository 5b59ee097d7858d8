"""MLX, ndonnx, pydata/sparse, and arrays that follow the standard only in part."""

import platform
import sys
from types import SimpleNamespace

import ml_dtypes
import ndonnx
import numpy as np
import onnxruntime
import pytest
import scipy.sparse
import sparse

import portakern as pk
from tests.support import oracle
from tests.support.accuracy import GRADIENT_FACTOR, assert_rows_close, tolerance
from tests.support.cases import normal, qkv, tables
from tests.support.every_call import CHECKS, SHAPE, plain_target


@pytest.fixture
def mx():
    if (sys.platform, platform.machine()) not in [
        ("linux", "x86_64"),
        ("darwin", "arm64"),
    ]:
        pytest.skip("MLX is not a requirement on this platform")
    import mlx.core

    with mlx.core.stream(mlx.core.cpu):
        yield mlx.core


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("check", CHECKS)
def test_mlx(mx, rng, check, dtype):
    def put(array):
        return mx.array(array, getattr(mx, array.dtype.name, mx.bool_))

    def get(array):
        if array.dtype == mx.bfloat16:
            return np.array(array.view(mx.uint16)).view(ml_dtypes.bfloat16)
        return np.array(array)

    check(plain_target("portable", put, get), rng, dtype)


def test_mlx_transformations_see_through_a_call(mx, rng):
    def attend(*inputs):
        return pk.attention(*inputs, causal=True)

    inputs, limit = qkv(rng, SHAPE), tolerance(None, "float32")
    arrays, (out, _) = [*map(mx.array, inputs)], oracle.attention(*inputs, causal=True)
    assert_rows_close(np.array(mx.vmap(attend)(*arrays)), out, limit)
    cos, sin = tables(rng, (3, 4))  # RoPE gives the C++ compiler the least to do.
    rotated = mx.compile(lambda x: pk.rope(x, cos, sin))(arrays[0])
    assert_rows_close(np.array(rotated), oracle.rope(inputs[0], cos, sin), limit)
    gradients = mx.grad(lambda *x: attend(*x).sum(), (0, 1, 2))(*arrays)
    expected = oracle.attention_backward(np.ones_like(out), *inputs, causal=True)
    for actual, wanted in zip(gradients, expected, strict=True):
        assert_rows_close(np.array(actual), wanted, GRADIENT_FACTOR * limit)
    with pytest.raises(pk.BackendError, match="mlx could not record"):
        pk.attention(*arrays, backend="numba")


def test_mlx_has_no_gradient_of_quantize_and_no_float8(mx):
    def scales(x):
        return pk.quantize(x, mx.int8)[1].sum()

    x = mx.ones((2, 4))
    for differentiate in mx.grad(scales), lambda y: mx.jvp(scales, [y], [y]):
        with pytest.raises(TypeError, match="quantize has no gradient"):
            differentiate(x)
    assert mx.vmap(scales)(127 * x).tolist() == [1, 1]
    assert mx.grad(lambda y: y * scales(127 * x))(mx.ones(())).item() == 2
    with pytest.raises(TypeError, match="one that mlx has, got float8_e4m3fn"):
        pk.quantize(x, "float8_e4m3fn")


@pytest.mark.parametrize("check", CHECKS)
def test_ndonnx(rng, check):
    target = plain_target("portable", ndonnx.asarray, ndonnx.Array.unwrap_numpy)
    check(target, rng, "float32")


@pytest.mark.parametrize(("kv_len", "stop"), [(0, None), (5, 0)])
def test_ndonnx_with_no_key_to_choose(rng, kv_len, stop):
    inputs = (
        ndonnx.asarray(normal(rng, x)) for x in [(1, 2, 8), (1, kv_len, 8), (1, 2)]
    )
    options = {"causal": False, "key_range": (0, stop), "return_scores": True}
    indices, scores = pk.lightning_indexer(*inputs, 3, **options)
    assert indices.unwrap_numpy().tolist() == [[[-1] * 3] * 2]
    assert np.isneginf(scores.unwrap_numpy()).all()


def test_an_ndonnx_graph_runs_in_onnx_runtime(rng):
    values = dict(zip("qkv", qkv(rng, SHAPE), strict=True))
    inputs = {
        name: ndonnx.argument(shape=x.shape, dtype=ndonnx.float32)
        for name, x in values.items()
    }
    model = ndonnx.build(inputs, {"out": pk.attention(**inputs, causal=True)})
    (out,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, values)
    expected, _ = oracle.attention(**values, causal=True)
    assert_rows_close(out, expected, tolerance(None, "float32"))


def test_what_an_ndonnx_graph_does_not_know_is_named():
    x = ndonnx.argument(shape=("tokens", 4), dtype=ndonnx.float32)
    with pytest.raises(TypeError, match="q must have a known shape"):
        pk.attention(x, x, x)
    with pytest.raises(TypeError, match="must read the values of a ndonnx array"):
        pk.packed_key_range(ndonnx.argument(shape=(3,), dtype=ndonnx.int64))


CALLS = {
    "rope": lambda x: pk.rope(x, x, x),
    "quantize": pk.quantize,
    "qk_norm_rope": lambda x: pk.qk_norm_rope(x, x, x, x, x, x),
    "attention": lambda x: pk.attention(x, x, x),
    "attention_backward": lambda x: pk.attention_backward(x, x, x, x, x, x),
    "merge_attention": lambda x: pk.merge_attention([x], [x]),
    "lightning_indexer": lambda x: pk.lightning_indexer(x, x, x, 1),
    "sparse_attention": lambda x: pk.sparse_attention(x, x, x, x),
    "sparse_attention_backward": lambda x: pk.sparse_attention_backward(*[x] * 7),
}
SMALL_ARGUMENTS = {
    "mask": lambda x: pk.attention(*[np.eye(2)] * 3, mask=x),
    "packed_key_range": pk.packed_key_range,
    "rope_tables": lambda x: pk.rope_tables(x, 2),
}


@pytest.mark.parametrize("name", CALLS | SMALL_ARGUMENTS)
@pytest.mark.parametrize("kind", [sparse.COO, sparse.GCXS, sparse.DOK])
def test_pydata_sparse_is_refused_with_the_cure(name, kind):
    with pytest.raises(TypeError, match=r"must be a dense array.*\.todense\(\)"):
        (CALLS | SMALL_ARGUMENTS)[name](kind.from_numpy(np.eye(2)))


class Convertible:
    shape, dtype = (2, 2), np.dtype("float32")

    def __array__(self, dtype=None, copy=None):
        return np.eye(2)


class Bare:
    def __array_namespace__(self, api_version=None):
        return SimpleNamespace(__name__="bare")


class Nameless:
    def __array_namespace__(self, api_version=None):
        return SimpleNamespace()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (scipy.sparse.csr_array(np.eye(2)), r"which is sparse; pass .*\.toarray\(\)"),
        (Convertible(), "no __array_namespace__; convert it with numpy.asarray"),
        (memoryview(b"ab"), "got memoryview; convert it with numpy.asarray"),
        (Bare(), "bare arrays cannot be used in this call: they lack shape"),
        (Nameless(), "Nameless arrays cannot be used in this call"),
        (None, "must be an array, got NoneType$"),
    ],
)
def test_other_objects_are_refused_with_the_reason(name, value, words):
    with pytest.raises(TypeError, match=words):
        CALLS[name](value)


@pytest.mark.parametrize("missing", ["exp", "full", "astype", "mT"])
def test_what_a_library_lacks_is_named(rng, missing):
    functions = {n: x for n, x in vars(np).items() if n != missing}

    class Partial:
        """Just enough of an array for a call to reach what is missing."""

        def __init__(self, values):
            self.values = values
            self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

        def __array_namespace__(self, api_version=None):
            return SimpleNamespace(**functions | {"__name__": "partial"})

        def __getitem__(self, index):
            return Partial(self.values[index])

        def __mul__(self, other):
            return self.values * other

    if missing != "astype":
        kept = missing == "mT"
        functions["astype"] = lambda x, *_, **__: x if kept else getattr(x, "values", x)
    x = Partial(normal(rng, (2, 4)))
    with pytest.raises(TypeError, match=f"partial arrays .* lack {missing},"):
        pk.attention(x, x, x)
