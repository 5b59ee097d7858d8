"""How CPU tensors and NumPy arrays come to share memory, and for how long."""

import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import portakern as pk
from portakern._libraries.numpy import numpy_dtype
from portakern._libraries.torch.views import check_storage, exchange, view_for_kernel
from tests.support.cases import SMALL, qkv
from tests.support.spies import no_new_plans
from tests.support.targets import DTYPES, to_torch

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LAYOUTS = {
    "whole": lambda x: x,
    "scalar": lambda x: x[2, 3, ...],
    "strided": lambda x: x.T[1:, ::2],
    "unit axes": lambda x: x[None, 1:2, None, 3:],
}

every_dtype = pytest.mark.parametrize("dtype", [*DTYPES, *INTEGERS, "bool"])
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def native_view(tensor):
    return exchange().view(tensor, tensor.untyped_storage(), tensor.storage_offset())


def own_tensors(rng, dtype="float32"):
    """Return q, k and v in storage that can be resized."""
    return [to_torch(x).clone() for x in qkv(rng, SMALL, dtype)]


@every_dtype
@every_layout
def test_a_view_is_the_tensors_memory(dtype, layout):
    tensor = layout(torch.arange(48).reshape(6, 8).to(getattr(torch, dtype)))
    view = native_view(tensor)
    assert (view.dtype.name, view.ctypes.data) == (dtype, tensor.data_ptr())
    assert view.flags.writeable
    assert view.astype(np.float64).tolist() == tensor.double().tolist()


@every_dtype
@every_layout
def test_an_adopted_tensor_is_the_arrays_memory(dtype, layout):
    array = layout(np.arange(48).reshape(6, 8).astype(numpy_dtype(dtype)))
    tensor = exchange().adopt(array)
    assert tensor.dtype is getattr(torch, dtype)
    assert tensor.data_ptr() == array.ctypes.data
    assert tensor.double().tolist() == array.astype(np.float64).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_calls_do_without_pytorchs_conversions(rng, dtype):
    arrays = qkv(rng, SMALL, dtype)
    inputs = [to_torch(x) for x in arrays]
    expected = tuple(map(to_torch, pk.attention(*arrays, return_lse=True)))
    with (
        mock.patch.object(torch.Tensor, "numpy", side_effect=AssertionError),
        mock.patch.object(torch, "from_numpy", side_effect=AssertionError),
    ):
        results = pk.attention(*inputs, return_lse=True)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_repeated_calls_in_place_reuse_their_plans():
    q, k, weight, cos = map(torch.randn, [(3, 2, 8), (1, 2, 8), (8,), (2, 4)])
    spare = torch.empty_like(q), torch.empty_like(k)
    expected = pk.qk_norm_rope(q, k, weight, weight, cos, cos, out=spare)
    turned = pk.rope(expected[0], cos, cos, out=torch.empty_like(q))
    with no_new_plans():
        results = pk.qk_norm_rope(q, k, weight, weight, cos, cos, out=(q, k))
        assert pk.rope(q, cos, cos, out=q) is q is results[0]
    torch.testing.assert_close((q, k), (turned, expected[1]), rtol=0, atol=0)
    assert (q._version, k._version) == (2, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:0],
        lambda x: x.T[1:, ::2],
        lambda x: x[1, 1].expand(3, 4),
        torch._neg_view,
        torch.nn.Parameter,
    ],
    ids=["empty", "strided", "expanded", "negated", "parameter"],
)
def test_a_view_outlives_its_tensor(change, dtype):
    def make():
        return change(torch.arange(48, dtype=dtype).reshape(6, 8))

    view = view_for_kernel(make())
    torch.zeros(48, dtype=dtype)  # It would reuse freed memory.
    assert f"torch.{view.dtype.name}" == str(dtype)
    assert view.astype(np.float32).tolist() == make().tolist()


def test_a_view_holds_storage_that_its_tensor_lets_go():
    tensor = torch.ones(8, dtype=torch.bfloat16)
    storage, view = StorageWeakRef(tensor.untyped_storage()), view_for_kernel(tensor)
    tensor.data = torch.empty(0, dtype=tensor.dtype)
    assert not storage.expired()
    del view
    assert storage.expired()


def test_an_adopted_array_lives_until_any_thread_drops_the_last_view():
    array = np.ones(8)
    alive, views = weakref.ref(array), [exchange().adopt(array)[2:]]
    del array
    assert alive() is not None
    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()
    assert alive() is None


def test_nothing_is_leaked_or_dropped_twice():
    tensor, refused = torch.ones(3, dtype=torch.bfloat16), torch.ones(3).cfloat()
    array = native_view(tensor)
    watched = tensor, array, array.dtype, array.base, refused.untyped_storage()

    def counts():
        return [sys.getrefcount(x) for x in watched]

    before, blocks, nones = counts(), sys.getallocatedblocks(), sys.getrefcount(None)
    for _ in range(5000):
        exchange().adopt(native_view(tensor))
        exchange().adopt(array)
        assert native_view(refused) is None
    assert counts() == before
    assert sys.getallocatedblocks() - blocks < 1000
    assert abs(sys.getrefcount(None) - nones) < 1000


def test_results_may_live_until_python_exits(python):
    printed = python("""
        import builtins, torch, portakern as pk
        x = torch.ones(2, 4, dtype=torch.bfloat16)
        kept = builtins.kept = torch.kept = [pk.attention(x, x, x)]
        kept.append(kept)
        print(kept[0].sum().item())
    """)
    assert printed == "8.0\n"


@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.modules['numba'] = None",
        "sys.modules['llvmlite'] = None",
        "os.environ['NUMBA_DISABLE_JIT'] = '1'",
    ],
)
def test_without_numba_pytorch_converts(python, tmp_path, obstacle):
    python(f"""
        import os, sys
        os.environ["PORTAKERN_CACHE_DIR"] = {str(tmp_path)!r}
        {obstacle}
        import pytest, torch, portakern as pk

        x, out = torch.ones(2, 4).bfloat16(), torch.zeros(2, 4).bfloat16()
        with pytest.warns(pk.FallbackWarning):
            assert pk.attention(x, x, x).equal(x)
        assert pk.attention(x, x, x, out=out).equal(x)
    """)


def test_a_pytorch_without_the_exchange_api_still_reaches_the_kernels(python):
    python("""
        import torch, portakern as pk
        del torch.Tensor.__dlpack_c_exchange_api__
        x, out = torch.ones(2, 4).bfloat16(), torch.zeros(2, 4).bfloat16()
        assert pk.attention(x, x, x, backend="numba").equal(x)
        assert pk.attention(x, x, x, backend="numba", out=out).equal(x)
    """)


def test_the_portable_back_end_loads_no_compiler(python):
    python("""
        import sys, torch, portakern as pk
        x, cos, positions = torch.ones(2, 4), torch.ones(3, 2), torch.arange(2)
        pk.rope(x, cos, cos, positions=positions, out=x, backend="portable")
        assert "llvmlite" not in sys.modules
    """)


@pytest.mark.parametrize("grad", [False, True])
def test_a_call_leaves_storage_resizable(rng, grad):
    q, k, v = own_tensors(rng)
    pk.attention(q.requires_grad_(grad), k, v)
    assert all(x.untyped_storage().resizable() for x in (q, k, v))


@given(
    axes=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=4),
    offset=st.integers(0, 9),
    dtype=st.sampled_from([torch.bool, torch.bfloat16, torch.float64]),
)
def test_storage_is_checked_to_the_byte(axes, offset, dtype):
    geometry = [size for size, _ in axes], [step for _, step in axes], offset
    last = int(torch.arange(128).as_strided(*geometry).max())
    tensor = torch.zeros(128, dtype=dtype).as_strided(*geometry)
    storage = tensor.untyped_storage().resize_((last + 1) * dtype.itemsize)
    check_storage("x", tensor)
    assert native_view(tensor).shape == tensor.shape
    storage.resize_(len(storage) - 1)
    with pytest.raises(ValueError, match=f"needs {len(storage) + 1} bytes"):
        view_for_kernel(tensor)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "out"])
def test_freed_storage_is_refused(rng, name, grad, backend):
    q, k, v = own_tensors(rng)
    out = pk.attention(q, k, v).clone()
    options = {"mask": torch.zeros(SMALL.kv_len + 1)[1:], "out": out}
    freed = {"q": q.requires_grad_(grad), "k": k, "v": v, **options}[name]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name}, .* resized to 0; restore"):
        pk.attention(q, k, v, **options, backend=backend)


@pytest.mark.parametrize("learnt_mask", [False, True], ids=["native", "portable"])
def test_storage_freed_before_the_backward_pass_is_refused(rng, learnt_mask):
    q, k, v = own_tensors(rng)
    mask = torch.zeros(SMALL.kv_len, requires_grad=learnt_mask)
    loss = pk.attention(q.requires_grad_(), k, v, mask=mask).sum()
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"a saved tensor, .* resized to 0"):
        loss.backward()


@pytest.mark.parametrize("learnt_mask", [False, True], ids=["native", "portable"])
def test_a_freed_gradient_is_refused(rng, learnt_mask):
    q, k, v = own_tensors(rng)
    mask = torch.zeros(SMALL.kv_len, requires_grad=learnt_mask)
    out = pk.attention(q.requires_grad_(), k, v, mask=mask)
    dout = torch.ones_like(out)
    dout.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"a gradient, .* resized to 0"):
        out.backward(dout)


def escaped(transform, tensor):
    """Return a copy that was made inside a transform, and so is still wrapped."""
    kept = []
    transform(lambda x: kept.append(x * 1) or x.sum())(tensor)
    return kept[0]


@pytest.mark.parametrize("backend", ["numba", "portable"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_outlive_a_transform(rng, dtype, backend):
    def twice(function):
        return torch.func.grad(lambda x: torch.func.grad(function)(x).sum())

    inputs = own_tensors(rng, dtype)
    expected = pk.attention(*inputs, backend=backend)
    *wrapped, out = (escaped(twice, x) for x in (*inputs, expected * 0))
    with torch.no_grad():
        assert pk.attention(*wrapped, backend=backend).equal(expected)
        assert pk.attention(*wrapped, backend=backend, out=out).equal(expected)


@pytest.mark.parametrize("start", [0, 1])
def test_functional_tensors_use_array_code(rng, start):
    whole = own_tensors(rng)
    inputs = [x[..., start:, :] for x in whole]
    wrapped = [escaped(torch.func.functionalize, x)[..., start:, :] for x in whole]
    assert all(native_view(x) is None for x in wrapped)
    with pytest.raises(pk.BackendError, match="functionalize"):
        pk.attention(*wrapped, backend="numba")
    with (
        mock.patch("portakern._dispatch._reported", set()),
        pytest.warns(pk.FallbackWarning, match="functionalize"),
    ):
        out = pk.attention(*wrapped)
    assert out.equal(pk.attention(*inputs, backend="portable"))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e5m2])
def test_other_dtypes_are_named_in_the_error(dtype):
    x = torch.ones(2, 4)
    with pytest.raises(TypeError, match=f"k must be .*, got {str(dtype)[6:]}"):
        pk.attention(x, x.to(dtype), x)


def test_errors_of_either_library_come_through():
    with pytest.raises(RuntimeError, match="Bit types"):
        native_view(torch.empty(3, dtype=torch.bits8))
    with pytest.raises(ValueError, match="dimensions"):
        native_view(torch.ones([1] * 65))
    with pytest.raises(KeyError):
        exchange().adopt(np.ones(3, np.complex64))
