"""Torch tensors and JAX arrays reach NKI as they are, and fall back when declined."""

import dataclasses
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import portakern as pk
from portakern._libraries.jax.adapter import LIBRARY as JAX
from portakern._libraries.torch.adapter import LIBRARY as TORCH
from tests.backends.nki.stand_ins import exposed_kernels, on_neuron
from tests.backends.nki.targets import TARGET
from tests.support import cases, checks
from tests.support.cases import (
    Shape,
    backward_inputs,
    indexer_inputs,
    normal,
    qkv,
    tables,
)
from tests.support.targets import from_torch, to_torch

SHAPE = Shape((2,), 4, 2, 5, 9, 8)
FRAMEWORKS = {
    "torch": (to_torch, from_torch),
    "jax": (jax.numpy.asarray, np.asarray),
}


@pytest.fixture(params=FRAMEWORKS)
def neuron(request, chip):
    """A target that names no back end, so that the arrays choose."""
    put, get = FRAMEWORKS[request.param]
    with on_neuron(request.param):
        operations = (*TARGET.operations, "sparse_attention")
        yield dataclasses.replace(
            TARGET, backend=None, put=put, get=get, operations=operations
        )


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "bhsd"), ("bfloat16", "bshd")]
)
def test_every_kernel_runs(neuron, chip, rng, dtype, layout):
    dout, q, k, v = backward_inputs(rng, SHAPE, dtype, layout=layout)
    rows, weights = tables(rng, (20, 4)), (normal(rng, 8), normal(rng, 32))
    positions = rng.integers(0, 20, (2, 5))
    checks.check_rope(neuron, q, *rows, offset=3, layout=layout)
    checks.check_qk_norm_rope(
        neuron, q, dout, *weights, *rows, positions=positions, layout=layout
    )
    checks.check_attention(neuron, q, k, v, sinks=normal(rng, 4), layout=layout)
    ranges = {"causal": True, "q_offset": np.array([1, 4]), "layout": layout}
    mask = rng.random((2, 4, 5, 9)) < 0.7
    added = {"bias": cases.bias(rng, (5, 9)), "alibi_slopes": cases.alibi_slopes(4)}
    checks.check_backward(neuron, dout, q, k, v, mask=mask, **added, **ranges)
    inputs = indexer_inputs(rng, SHAPE, dtype, layout=layout)
    checks.check_indexer(neuron, *inputs, 12, **ranges)
    assert chip.launches == [
        *("rope", "qk_norm_rope", "attention"),
        *("visibility", "attention"),
        *("visibility", "softmax_sums", "attention_backward"),
        "lightning_indexer",
    ]


@pytest.mark.parametrize("q_offset", [2, np.int32([[-3], [4]]) + np.arange(5) % 2])
def test_a_coarse_lse_is_refined_on_the_device(neuron, rng, q_offset):
    dout, q, k, v = backward_inputs(rng, SHAPE)
    mask = np.where(np.arange(5)[:, None] % 2, -3e38, 0).astype(np.float32)
    options = {"alibi_slopes": cases.alibi_slopes(4), "q_offset": q_offset}
    checks.check_backward(neuron, dout, q, k, v, mask=mask, **options)


@pytest.mark.parametrize("q_offset", [2**31 - 1, -(2**31)])
def test_alibi_at_the_ends_of_int32(neuron, rng, q_offset):
    options = {"alibi_slopes": np.float32([1e-9] * 4), "q_offset": np.int32([q_offset])}
    checks.check_attention(neuron, *qkv(rng, SHAPE._replace(q_len=20)), **options)


@pytest.mark.parametrize("neuron", ["torch"], indirect=True)
def test_dropout_falls_back(neuron, chip, rng):
    neuron = dataclasses.replace(neuron, lacks=())
    with pytest.warns(pk.FallbackWarning, match="64-bit products"):
        checks.check_backward(neuron, *backward_inputs(rng, SHAPE), dropout=0.5, seed=1)
    assert not chip.launches


def test_a_bad_position_on_the_device_gives_nan(neuron, rng):
    arrays = normal(rng, (4, 8)), *tables(rng, (20, 4))
    result = neuron.run(pk.rope, *arrays, positions=np.array([-1, 0, 19, 20]))
    assert np.isnan(result).all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("neuron", ["torch"], indirect=True)
def test_torch_autograd_uses_the_backward_kernel(neuron, chip, rng):
    dout, *arrays = backward_inputs(rng, SHAPE)
    leaves = [to_torch(x).requires_grad_() for x in arrays]
    pk.attention(*leaves, causal=True).backward(to_torch(dout))
    results = [from_torch(leaf.grad) for leaf in leaves]
    checks.assert_gradients(neuron, results, dout, *arrays, causal=True)
    assert chip.launches == ["attention", "softmax_sums", "attention_backward"]


@pytest.mark.parametrize("neuron", ["torch"], indirect=True)
def test_torch_rotates_in_place(neuron, rng):
    x, rows = normal(rng, (2, 5, 8)), tables(rng, (5, 4))
    expected, tensor = neuron.run(pk.rope, x, *rows), to_torch(x)
    assert pk.rope(tensor, *rows, out=tensor) is tensor
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("neuron", ["jax"], indirect=True)
def test_jax_differentiates_under_jit_with_a_traced_position(neuron, chip, rng):
    @jax.jit
    def gradients(dout, q, k, v, position):
        def attend(*arrays):
            return pk.attention(*arrays, causal=True, q_offset=position)

        return jax.vjp(attend, q, k, v)[1](dout)

    inputs = backward_inputs(rng, SHAPE)
    for position in 0, 4:
        results = [np.asarray(x) for x in gradients(*inputs, position)]
        checks.assert_gradients(
            neuron, results, *inputs, causal=True, q_offset=position
        )
    kernels = sorted(program[0] for program in chip.programs)
    assert kernels == ["attention", "attention_backward", "softmax_sums", "visibility"]


def test_a_declined_call_falls_back_with_one_warning(neuron, chip, rng):
    inputs = *qkv(rng, SHAPE), cases.key_lists(rng, SHAPE)
    with pytest.warns(pk.FallbackWarning, match="no kernel for sparse attention"):
        checks.check_sparse(neuron, *inputs)
    checks.check_sparse(neuron, *inputs)  # A second warning would be an error.
    assert not chip.launches


def test_a_kernel_that_does_not_build_falls_back(neuron, chip, rng):
    chip.generation = 2
    with pytest.warns(pk.FallbackWarning, match="could not build .* needs Trn2"):
        checks.check_attention(neuron, *qkv(rng, SHAPE))
    checks.check_attention(neuron, *qkv(rng, SHAPE))
    assert chip.launches == ["attention"], "a build that failed is not tried again"


def compile_recording(function):
    """Give a compiled function, and the operators that its compiler has to lower."""
    operators = set()

    def record(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)
    return torch.compile(function, backend=backend, fullgraph=True), operators


@pytest.mark.parametrize("neuron", ["torch"], indirect=True)
def test_torch_compile_sees_kernels_in_place_of_the_operator(neuron, rng):
    def layer(q, k, v, cos, sin, position):
        out = pk.attention(pk.rope(q, cos, sin), k, v, causal=True, q_offset=position)
        return out, pk.lightning_indexer(q, k, q[..., 0], 3)

    arrays = *qkv(rng, SHAPE), *tables(rng, (5, 4)), np.array([1, 4])
    q, *others = map(to_torch, arrays)
    q.requires_grad_()
    compiled, operators = compile_recording(layer)
    with exposed_kernels():
        results = [run(q, *others) for run in (layer, compiled)]
        results = [(*x, *torch.autograd.grad(x[0].sum(), q)) for x in results]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert "nki_model.launch.default" in operators
    assert not any("portakern" in name for name in operators)


@pytest.mark.parametrize("neuron", ["torch"], indirect=True)
def test_torch_compile_sees_the_fallback_too(neuron, chip, rng):
    chip.generation, tensors = 2, [*map(to_torch, qkv(rng, SHAPE))]
    compiled, operators = compile_recording(lambda *x: pk.attention(*x, causal=True))
    with exposed_kernels(), pytest.warns(pk.FallbackWarning, match="needs Trn2"):
        out = compiled(*tensors)
    expected = pk.attention(*tensors, causal=True, backend="portable")
    torch.testing.assert_close(out, expected)
    assert not any("portakern" in name or "nki" in name for name in operators)


def test_torch_compile_keeps_the_operator_on_other_devices(rng):
    tensors = [*map(to_torch, qkv(rng, SHAPE))]
    compiled, operators = compile_recording(
        lambda *x: pk.attention(*x, backend="portable")
    )
    with exposed_kernels():
        out = compiled(*tensors)
    torch.testing.assert_close(out, pk.attention(*tensors, backend="portable"))
    assert "portakern.run.default" in operators


@pytest.mark.parametrize(
    ("device", "kind", "backend"),
    [("neuron", None, "nki"), ("xla", "NC_v3", "nki"), ("xla", "TPU v5", "portable")],
)
def test_torch_devices_are_recognised(device, kind, backend):
    tensor = mock.Mock(torch.Tensor, is_cpu=False, is_cuda=False)
    tensor.device.type = device
    xla_model = SimpleNamespace(xla_device_kind=lambda: kind)
    with mock.patch.dict(sys.modules, {"torch_xla.core.xla_model": xla_model}):
        assert TORCH.native_backend(tensor) == backend


def test_jax_devices_are_recognised():
    array = SimpleNamespace(devices=lambda: [SimpleNamespace(platform="neuron")])
    backends = [JAX.native_backend(array)]
    with mock.patch.object(jax, "default_backend", return_value="neuron"):
        jax.eval_shape(lambda tracer: backends.append(JAX.native_backend(tracer)), 1.0)
    assert backends == ["nki", "nki"]
