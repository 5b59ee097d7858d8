"""What is special to PyTorch. The shared suite checks the values."""

import copy

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import portakern as pk
from tests.libraries.torch.saved.write import Program
from tests.support import arguments, cases, differentiable, oracle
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


def tensors(arrays, grad=False):
    return [to_torch(x).requires_grad_(grad) for x in arrays]


def example(name, rng, **options):
    function, arrays = differentiable.example(name, rng, to_torch, **options)
    return function, tensors(arrays, grad=True)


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


def rotate_in_place(fused, weight, cos, sin, backend=None):
    fused = fused * 1
    q, k, v = fused[0], fused[1], fused[2]
    pk.qk_norm_rope(q, k, weight, weight, cos, sin, out=(q, k), backend=backend)
    pk.rope(v[:, 1:], cos, sin, out=v[:, :2], backend=backend)
    return (fused,)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", ["eager", "export", "strict export", "compile", "func"])
def test_gradients_flow_through_rope_in_place(rng, way):
    def apart(fused, weight, cos, sin):
        q, k, v = fused
        v = torch.cat([pk.rope(v[:, 1:], cos, sin), v[:, 2:]], 1)
        return (torch.stack([*pk.qk_norm_rope(q, k, weight, weight, cos, sin), v]),)

    def loss(*inputs):
        return rotate_in_place(*inputs, backend="portable")[0].sin().sum()

    arrays = normal(rng, (3, 2, 3, 4)), normal(rng, 4), *tables(rng, (3, 2))
    function, inputs = rotate_in_place, tensors(arrays, grad=True)
    if "export" in way:
        examples, strict = tuple(tensors(arrays)), "strict" in way
        program = torch.export.export(Program(function), examples, strict=strict)
        function = program.module()
    elif way == "compile":
        function = torch.compile(function, fullgraph=True, backend="eager")
    if way == "func":
        gradients = torch.func.grad(loss, (0, 1, 2, 3))(*inputs)
    else:
        _, gradients = results_and_gradients(function, inputs)
    torch.testing.assert_close(gradients, results_and_gradients(apart, inputs)[1])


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


def results_and_gradients(function, inputs):
    results = function(*inputs)
    loss = sum(x.sin().sum() for x in results)
    return results, torch.autograd.grad(loss, inputs)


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


def self_attention(x):
    return pk.attention(x, x, x, causal=True)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_holds_the_call_and_not_its_result(rng, pre_dispatch):
    first, second = tensors(normal(rng, (2, 3, 8)))
    traced = make_fx(self_attention, pre_dispatch=pre_dispatch)(first)
    torch.testing.assert_close(traced(second), self_attention(second))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_torchscript_tracing_is_refused():
    x = self_attention(torch.ones(3, 8))
    with pytest.raises(TypeError, match="record the result as a constant"):
        torch.jit.trace(self_attention, x)


@every_function
@pytest.mark.usefixtures("compiler")
def test_compile_captures_one_graph(rng, name):
    function, inputs = example(name, rng)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    expected = results_and_gradients(function, inputs)
    torch.testing.assert_close(results_and_gradients(compiled, inputs), expected)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("function", arguments.FUNCTIONS)
def test_compile_follows_every_parameter(function):
    def as_tensors(value):
        if type(value) is np.ndarray:
            return torch.tensor(value)
        return (
            type(value)(map(as_tensors, value))
            if isinstance(value, list | tuple)
            else value
        )

    given = arguments.good_arguments(function)
    for name in given.keys() - {"rotary_dim", "offset"}:  # These would not fit.
        given[name] = arguments.other_values(function, name)[0]
    given = {name: as_tensors(value) for name, value in given.items()}
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(copy.deepcopy(compiled(**given)), function(**given))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("batch", [(), (3, 2)], ids=str)
def test_compile_with_any_batch_axes(rng, batch):
    (x,) = tensors([normal(rng, (*batch, 2, 3, 8))])
    compiled = torch.compile(self_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), self_attention(x))


@pytest.mark.usefixtures("compiler")
def test_a_size_may_be_symbolic_in_one_argument_and_fixed_in_another(rng):
    x, mask, weight = tensors([normal(rng, n) for n in [(2, 3, 5, 8), (5, 5), 8]])
    rows, at = tensors(tables(rng, (9, 4))), torch.arange(10).view(2, 5) % 5

    def layer(x):
        q, k = pk.qk_norm_rope(x, x, weight, weight, *rows, positions=at)
        out = pk.attention(q, k, x, mask=mask, key_range=(0, at + 1))
        return pk.sparse_attention(out, k, x, at[:, None, :, None])

    torch._dynamo.maybe_mark_dynamic(x, [0, 1, 2, 3])
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), layer(x))


@pytest.mark.usefixtures("compiler")
def test_training_compiles_once_for_many_lengths(rng):
    rows = tensors(tables(rng, (20, 4)))

    def layer(x, weight):
        q, k = pk.qk_norm_rope(x, x, weight, weight, *rows)
        return (pk.attention(q, k, x, window=(3, 0)),)

    self_attention(rows[0])  # Meeting a new type of array also compiles again, once.
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(6, "default"), (13, "fail_on_recompile")]:
        inputs = tensors([normal(rng, (2, length, 8)), normal(rng, 8)], grad=True)
        with torch.compiler.set_stance(stance):
            results = results_and_gradients(compiled, inputs)
        torch.testing.assert_close(results, results_and_gradients(layer, inputs))


@pytest.mark.usefixtures("compiler")
@pytest.mark.filterwarnings("ignore::portakern.FallbackWarning")
def test_forward_mode_under_compile(rng):
    def tangent(x):
        return torch.func.jvp(self_attention, (x,), (x,))[1]

    (x,) = tensors([normal(rng, (3, 8))])
    torch.testing.assert_close(torch.compile(tangent, backend="eager")(x), tangent(x))


def decoder_layer(x, cache, cos, sin, length):
    q = pk.rope(x * 2, cos, sin, offset=length, layout="bshd")
    slot = cache[:, length : length + x.shape[1]]
    pk.rope(x[:, :, :2], cos, sin, offset=length, layout="bshd", out=slot)
    k = cache[:, : length + x.shape[1]]
    return pk.attention(q, k, k, causal=True, layout="bshd").flatten(2) + 1


@pytest.mark.usefixtures("compiler")
def test_inductor_with_a_growing_cache(rng):
    compiled = torch.compile(decoder_layer, fullgraph=True, dynamic=True)
    x, *rows = tensors([normal(rng, (2, 3, 4, 16)), *tables(rng, (40, 8))])
    ours, theirs = torch.zeros(2, 40, 2, 16), torch.zeros(2, 40, 2, 16)
    for length, stance in [(3, "default"), *((n, "fail_on_recompile") for n in (6, 9))]:
        with torch.compiler.set_stance(stance), spy_on("numba") as calls:
            out = compiled(x, ours, *rows, length)
        assert len(calls) == 3
        expected = decoder_layer(x, theirs, *rows, length)
        torch.testing.assert_close((out, ours), (expected, theirs))


@pytest.mark.usefixtures("compiler")
def test_a_bad_position_under_compile_gives_nan(rng):
    rope = torch.compile(pk.rope, fullgraph=True, backend="eager")
    inputs = tensors([normal(rng, (2, 8)), *tables(rng, (3, 4))])
    out = rope(*inputs, positions=torch.tensor([3, 2]))
    assert out.isnan().all(-1).tolist() == [True, False]


def test_compiling_gives_no_warning(python):
    python("""
        import warnings, torch, portakern as pk
        x, offset = torch.ones(2, 4), torch.tensor(1)

        def merged(x):
            options = {"window": (2**40, 0), "q_offset": offset, "return_lse": True}
            part = pk.attention(x, x, x, **options)
            scores = {"bias": x[:, :2], "alibi_slopes": x[0, :1], "dropout": 0.5}
            other = pk.attention(x, x, x, **options, **scores)
            weights = pk.attention_weights(x, x, **scores, seed=offset)
            return *pk.merge_attention(*zip(part, other)), weights

        with warnings.catch_warnings(record=True) as caught:
            torch.compile(merged, fullgraph=True, backend="eager")(x)
        assert not [x for x in caught if x.category is UserWarning], caught[0].message
    """)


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


def test_compile_as_the_first_use(python):
    python("""
        import torch, portakern as pk
        x = torch.ones(2, 4)
        attend = torch.compile(pk.attention, fullgraph=True, backend="eager")
        assert attend(x, x, x, backend="portable").equal(x)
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


@pytest.mark.usefixtures("compiler")
def test_a_replay_warns_under_compile(rng):
    function, inputs = example("rope-tables", rng)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with (
        differentiable.nothing_reported(),
        pytest.warns(pk.FallbackWarning, match="cos, sin"),
    ):
        results_and_gradients(compiled, inputs)
