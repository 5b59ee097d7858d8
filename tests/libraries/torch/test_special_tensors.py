"""Tensors that have no memory of their own, or whose memory must not be written."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import portakern as pk
from tests.libraries.torch.saved.write import Program
from tests.libraries.torch.test_views import escaped
from tests.support import arguments, differentiable
from tests.support.spies import spy_on
from tests.support.targets import to_torch

either_backend = pytest.mark.parametrize("backend", ["numba", "portable"])


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype)


def converted(value, make):
    if isinstance(value, list | tuple):
        return type(value)(converted(x, make) for x in value)
    return make(torch.tensor(value)) if type(value) is np.ndarray else value


def test_the_gradient_of_a_sign_is_taken():
    x = torch.ones(2, 3, 8, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros._is_zerotensor()
    v = torch.arange(48.0).reshape(2, 3, 8)
    out = pk.attention(zeros[:, 1:], zeros, v, backend="numba")
    torch.testing.assert_close(out, v.mean(1, keepdim=True).expand(2, 2, 8))


@pytest.mark.parametrize("function", arguments.FUNCTIONS)
def test_any_argument_may_be_a_zero_tensor(function):
    tried = 0
    for given in arguments.every_call(function):
        tensors = {name: converted(x, torch.clone) for name, x in given.items()}
        for name in given.keys() - {"out"}:
            zeros = converted(given[name], torch.zeros_like)
            if not isinstance(zeros, torch.Tensor | tuple | list):
                continue
            try:
                expected = function(**copy.deepcopy(tensors) | {name: zeros})
            except (TypeError, ValueError, pk.BackendError):
                continue
            special = {name: converted(given[name], zero_tensor)}
            results = function(**copy.deepcopy(tensors) | special)
            torch.testing.assert_close(results, expected, equal_nan=True)
            tried += 1
    assert tried > 5


@either_backend
def test_a_result_from_zero_tensors_can_be_written_to(backend):
    x, cos = zero_tensor(torch.ones(3, 8)), torch.ones(3, 4)
    assert pk.rope(x, cos, cos, backend=backend).add_(1).equal(torch.ones(3, 8))


@differentiable.may_replay
@pytest.mark.parametrize("name", differentiable.NAMES)
def test_zero_tensors_as_incoming_gradients_and_as_leaves(rng, name):
    function, arrays = differentiable.example(name, rng, to_torch)
    inputs = [to_torch(x).requires_grad_() for x in arrays]
    loss = sum(x.sgn().sum() for x in function(*inputs))
    assert not any(x.any() for x in torch.autograd.grad(loss, inputs))

    def gradients(make):
        leaves = [make(inputs[0]).requires_grad_(), *inputs[1:]]
        return torch.autograd.grad(sum(x.sum() for x in function(*leaves)), leaves)

    torch.testing.assert_close(gradients(zero_tensor), gradients(torch.zeros_like))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_zero_tensor_reaches_the_operator(way):
    x = torch.arange(24.0).reshape(1, 1, 3, 8)
    if way == "compile":
        function = torch.compile(pk.attention, fullgraph=True, backend="eager")
    else:
        inputs = x.clone(), x.clone(), x
        function = torch.export.export(Program(pk.attention), inputs).module()
    with spy_on("numba") as calls:
        out = function(zero_tensor(x), x.clone(), x)
    assert len(calls) == 1
    torch.testing.assert_close(out, x.mean(2, keepdim=True).expand_as(x))


@pytest.mark.parametrize("read", [pk.packed_key_range, partial(pk.rope_tables, dim=4)])
def test_calls_that_read_values(read):
    ends = torch.tensor([0, 2, 5])
    torch.testing.assert_close(read(zero_tensor(ends)), read(ends * 0))
    functional = escaped(torch.func.functionalize, ends)
    torch.testing.assert_close(read(functional), read(ends))
    for unreadable in (ends.to("meta"), TwoTensor(ends, ends.clone())):
        with pytest.raises(TypeError, match=r"values (to|that can be) read"):
            read(unreadable)


def test_a_sparse_incoming_gradient():
    def gradient(sparse):
        x = torch.arange(24.0).reshape(1, 1, 3, 8).sin().requires_grad_()
        picks = torch.tensor([[[[0, 5]]]])
        pk.attention(x, x, x).gather(3, picks, sparse_grad=sparse).sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(True), gradient(False))


UNWRITABLE = {
    "immutable tensor of zeros": zero_tensor,
    "inference tensor outside": torch.inference_mode()(torch.zeros_like),
    "or a view of one": lambda x: torch.zeros_like(x, requires_grad=True)[:],
}


@either_backend
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("message", UNWRITABLE)
def test_what_pytorch_would_not_write_to_is_refused(message, grad, backend):
    x, cos = torch.ones(1, 3, 8, requires_grad=grad), torch.ones(3, 4)
    out, other, weight = UNWRITABLE[message](x), torch.zeros_like(x), torch.ones(8)
    for function, inputs, into in [
        (pk.rope, (x, cos, cos), out),
        (pk.rope, (x[:, 1:], cos, cos), out[:, 1:]),
        (pk.qk_norm_rope, (x, x, weight, weight, cos, cos), (other, out)),
        (pk.attention, (x, x, x), out),
        (pk.sparse_attention, (x, x, x, torch.zeros(1, 3, 1).int()), out),
    ]:
        with pytest.raises(ValueError, match=f"^out.* {message}"):
            function(*inputs, out=into, backend=backend)
        assert not out.any()
        assert not other.any()


def test_an_inference_tensor_may_be_read_outside_inference_mode():
    x = torch.inference_mode()(torch.ones)(3, 8)
    assert pk.attention(x, x, x, out=torch.zeros(3, 8)).equal(x)
