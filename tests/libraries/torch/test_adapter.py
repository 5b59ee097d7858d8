"""What is special to eager PyTorch. The shared suite checks the values."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import portakern as pk
from tests.libraries.torch.leaves import example, results_and_gradients, tensors
from tests.support import cases, differentiable, oracle
from tests.support.accuracy import assert_rows_close, tolerance
from tests.support.cases import SMALL, Shape, normal, qkv, tables
from tests.support.checks import assert_gradients
from tests.support.spies import spy_on
from tests.support.targets import DTYPES, from_torch, to_torch

# PyTorch warns about its own use of TorchScript as it loads these parts.
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
    differentiable.may_replay,
]

every_function = pytest.mark.parametrize("name", differentiable.NAMES)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_get_the_tensors_own_memory(rng, dtype):
    q, k, v = (x[:, :, 1:] for x in tensors(qkv(rng, SMALL, dtype)))
    out = torch.empty_like(q)
    with spy_on("numba") as calls:
        pk.attention(q, k, v, out=out)
    (call,) = calls
    views = call.q, *call.kv[:2], call.out
    for lent, tensor in zip(views, (q, k, v, out), strict=True):
        assert (lent.ctypes.data, lent.dtype.name) == (tensor.data_ptr(), dtype)


@every_function
def test_gradcheck(rng, name):
    assert gradcheck(*example(name, rng), fast_mode=True)


@pytest.mark.parametrize("name", differentiable.NATIVE)
def test_second_derivatives(rng, name):
    assert gradgradcheck(*example(name, rng), fast_mode=True)


def test_second_derivatives_of_sinks_where_values_are_zero(rng):
    q, k, v = qkv(rng, Shape((), 1, 1, 2, 3, 4), "float64")
    inputs = tensors([q, k, v * 0, np.ones(1)], grad=True)
    assert gradgradcheck(lambda *x: pk.attention(*x[:3], sinks=x[3]), inputs)


@pytest.mark.parametrize("name", differentiable.NATIVE)
def test_the_backward_pass_is_native(rng, name):
    function, inputs = example(name, rng)
    loss = sum(x.sum() for x in function(*inputs))
    with spy_on("numba") as native, spy_on("portable") as portable:
        loss.backward()
    assert (len(native), len(portable)) == (differentiable.NATIVE[name], 0)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_of_every_dtype(rng, dtype, backend):
    dout, *inputs = cases.backward_inputs(rng, SMALL, dtype, layout="bshd")
    options = cases.attention_options(rng, SMALL)["everything"] | {"layout": "bshd"}
    leaves = tensors(inputs, grad=True)
    pk.attention(*leaves, **options, backend=backend).backward(to_torch(dout))
    results = [from_torch(x.grad) for x in leaves]
    assert_gradients(None, results, dout, *inputs, **options)


@pytest.mark.parametrize("learnt", ["sinks", "mask", "bias"])
def test_padding_that_holds_nan_has_no_gradient(rng, learnt):
    dout, q, k, v = cases.backward_inputs(rng)
    dout[:, :, :4] = q[:, :, :4] = k[:, :, 40:] = v[:, :, 40:] = np.nan
    extra = normal(rng, 4 if learnt == "sinks" else (SMALL.q_len, SMALL.kv_len))
    leaves = tensors((q, k, v, extra), grad=True)
    options = {"causal": True, "q_offset": -4, "key_range": (0, 40), learnt: leaves[3]}
    pk.attention(*leaves[:3], **options).backward(to_torch(dout))
    assert all(x.grad.isfinite().all() and x.grad.any() for x in leaves)


def test_a_learnt_scale_is_refused_and_not_dropped(rng):
    scale = torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match="multiply q"):
        pk.attention(*tensors(qkv(rng)), scale=scale)


@pytest.mark.parametrize("backend", [None, "portable"])
def test_learnt_slopes_are_refused_and_not_dropped(backend):
    x, slopes = torch.ones(2, 3, 4), torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"detach.*bias="):
        pk.attention(x, x, x, alibi_slopes=slopes, backend=backend)
    with torch.no_grad():
        out = pk.attention(x, x, x, alibi_slopes=slopes, backend=backend)
    torch.testing.assert_close(out, x)


def test_learnt_positions_are_refused_and_not_dropped():
    with pytest.raises(TypeError, match="positions must be constant"):
        pk.rope_tables(torch.ones(3, requires_grad=True), 8)


def test_a_numpy_argument_may_change_before_the_backward_pass(rng):
    (x,), positions = tensors([normal(rng, (3, 8))], grad=True), np.arange(3)
    loss = pk.rope(x, *tables(rng, (6, 4)), positions=positions).sum()
    before = torch.autograd.grad(loss, x, retain_graph=True)
    positions += 3
    torch.testing.assert_close(torch.autograd.grad(loss, x), before)


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_overwriting_a_saved_tensor_is_noticed(rng, backend, grad_mode):
    x, weight = tensors(normal(rng, (2, 3, 8)))
    loss = (x * weight.requires_grad_()).sum()
    with torch.set_grad_enabled(grad_mode):
        pk.rope(x[1:], *tables(rng, (2, 4)), out=x[1:], backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_gradients_flow_through_out(rng, layout):
    rows = tables(rng, (3, 2), "float64")

    def function(fused, weight):
        fused = fused * 1
        q, k, v = fused[0], fused[1], fused[2]
        pk.qk_norm_rope(q, k, weight, weight, *rows, out=(q, k), layout=layout)
        turned = pk.rope(q, *rows, layout=layout)
        pk.rope(turned, *rows, out=turned, layout=layout)
        return pk.attention(turned, k, v, out=torch.empty_like(v), layout=layout)

    arrays = normal(rng, (3, 3, 3, 4), "float64"), normal(rng, 4, "float64")
    assert gradcheck(function, tensors(arrays, grad=True), fast_mode=True)


def test_overwriting_a_tensor_cuts_its_gradient(rng):
    (leaf,) = tensors([normal(rng, (3, 8))], grad=True)
    out = pk.rope(torch.ones(3, 8), *tables(rng, (3, 4)), out=leaf * 2)
    out.sum().backward()
    assert not leaf.grad.any()


def test_a_leaf_is_written_only_without_grad(rng):
    x, rows = normal(rng, (3, 8)), tables(rng, (3, 4))
    leaf = torch.nn.Parameter(torch.tensor(x))
    with pytest.raises(ValueError, match="out must not be a leaf"):
        pk.rope(leaf, *rows, out=leaf)
    with torch.no_grad():
        pk.rope(leaf, *rows, out=leaf)
    assert_rows_close(from_torch(leaf), oracle.rope(x, *rows), tolerance(None, "f4"))


def test_inference_mode(rng):
    x, rows = normal(rng, (3, 8)), tables(rng, (3, 4))
    with torch.inference_mode():
        held = torch.tensor(x)
        pk.rope(held, *rows, out=held)
    assert_rows_close(from_torch(held), oracle.rope(x, *rows), tolerance(None, "f4"))


@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_autocast_does_not_narrow_the_sums(rng, backend):
    inputs = qkv(rng)
    with torch.autocast("cpu"):
        out = pk.attention(*tensors(inputs), backend=backend)
    expected, _ = oracle.attention(*inputs)
    assert_rows_close(from_torch(out), expected, tolerance(None, "float32"))


@pytest.mark.parametrize("name", ["sinks", "bias", "qk_norm_rope", "merge_attention"])
@pytest.mark.parametrize(
    "setting", [torch.autograd.graph.save_on_cpu, lambda: torch.autocast("cpu")]
)
def test_gradients_inside_hooks_and_autocast(rng, name, setting):
    function, inputs = example(name, rng, dtype="float32")
    expected = results_and_gradients(function, inputs)
    with setting():
        torch.testing.assert_close(results_and_gradients(function, inputs), expected)


@pytest.mark.parametrize("name", ["qk_norm_rope", "merge_attention", "rope-tables"])
def test_a_backward_pass_in_inference_mode(rng, name):
    function, inputs = example(name, rng)
    loss = sum(x.sum() for x in function(*inputs))
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with torch.inference_mode():
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


@pytest.mark.parametrize("name", ["sinks", "bias", "qk_norm_rope", "merge_attention"])
def test_checkpointing(rng, name):
    function, inputs = example(name, rng)
    torch.testing.assert_close(
        results_and_gradients(
            lambda *x: checkpoint(function, *x, use_reentrant=False), inputs
        ),
        results_and_gradients(function, inputs),
    )


def test_distributed_tensors_can_be_merged(python):
    python("""
        import torch, torch.distributed as dist, portakern as pk
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))
        whole = torch.ones(2, 3, 4, requires_grad=True), torch.ones(2, 3)
        out, lse = (DTensor.from_local(x, mesh, [Shard(0)]) for x in whole)
        merged, _ = pk.merge_attention([out, out], [lse, lse])
        assert merged.to_local().equal(whole[0])
        merged.to_local().sum().backward()
        assert whole[0].grad.equal(whole[0])
        dist.destroy_process_group()
    """)


def test_function_transforms_use_array_code(rng):
    q, k, v = tensors(qkv(rng, Shape((3,), 2, 1, 4, 5, 8), "float64"), grad=True)

    def loss(q, k, v, backend="portable"):
        return pk.attention(q, k, v, causal=True, backend=backend).sin().sum()

    (expected,) = torch.autograd.grad(loss(q, k, v, "numba"), q)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(q, k, v), expected)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.detach(), torch.ones_like(q))
        tangent = forward_ad.unpack_dual(loss(dual, k, v)).tangent
        with pytest.raises(pk.BackendError, match="forward-mode"):
            loss(dual, k, v, "numba")
    torch.testing.assert_close(tangent, expected.sum())


def test_other_devices_use_the_portable_back_end(rng):
    q, k, v = (x.to("meta").requires_grad_() for x in tensors(qkv(rng)))
    options = {"mask": normal(rng, SMALL.kv_len, "float64"), "key_range": ([[1]], None)}
    with torch.no_grad(), spy_on("portable") as calls:
        out = pk.attention(q, k, v, **options)
    assert (len(calls), out.device, out.shape) == (1, q.device, q.shape)
    pk.attention(q, k, v, **options).sum().backward()
    assert k.grad.device == q.device
    with torch.no_grad(), pytest.raises(pk.BackendError, match="arrays on meta"):
        pk.attention(q, k, v, backend="numba")


def test_mixtures_are_refused(rng):
    q, k, v = tensors(qkv(rng))
    with pytest.raises(TypeError, match="k must be on cpu"):
        pk.attention(q, k.to("meta"), v)
    with pytest.raises(TypeError, match="v must be a torch array"):
        pk.attention(q, k, v.numpy())
    with pytest.raises(TypeError, match="q must be a dense tensor"):
        pk.attention(q.to_sparse(), k, v)
    with pytest.raises(ValueError, match="must not overlap itself"):
        pk.attention(q, k, v, out=torch.zeros(1).expand(q.shape))


def test_a_sparse_bfloat16_tensor_is_refused():
    x = torch.ones(3, 4, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="k must be a dense tensor"):
        pk.attention(x, x.to_sparse(), x)


def test_a_lazily_negated_view(rng):
    x, rows = normal(rng, (3, 8)), tables(rng, (3, 4))
    negated = torch.complex(torch.zeros(3, 8), torch.tensor(-x)).conj().imag
    assert negated.is_neg()
    for out in (None, negated):
        result = pk.rope(negated, *rows, out=out).resolve_neg()
        assert_rows_close(result.numpy(), oracle.rope(x, *rows), tolerance(None, "f4"))


def test_a_second_derivative_of_attention_warns(rng):
    function, inputs = example("sinks", rng)
    loss = function(*inputs)[0].sin().sum()
    (dq,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
    with (
        differentiable.nothing_reported(),
        pytest.warns(pk.FallbackWarning, match="second derivative.*q, k, v, out, dout"),
    ):
        dq.sum().backward()
