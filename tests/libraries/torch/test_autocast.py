"""Autocast mixes dtypes, which calls accept. It narrows none of their sums."""

from functools import partial

import pytest
import torch

import portakern as pk
from tests.libraries.torch.saved.write import Program
from tests.support.differentiable import may_replay
from tests.support.spies import no_new_plans, spy_on

pytestmark = may_replay
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def draw(*dtypes, shape=(2, 3, 8)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for dtype in dtypes]


def dense(q, k, v):
    return pk.attention(q, k, v, causal=True, return_lse=True)


def sparse(q, k, v):
    return (pk.sparse_attention(q, k, v, torch.tensor([[[0, 2], [1, -1], [2, 1]]])),)


def into(q, k, v):
    return (pk.attention(q, k, v, out=torch.empty_like(q)),)


def backward(q, k, v):
    out, lse = dense(q.detach(), k.detach(), v.detach())
    return pk.attention_backward(q, q, k, v, out, lse, causal=True)


def merge(q, k, v):
    return pk.merge_attention((k, v), (q[..., 0], q[..., 1]))


def widened(function, q, k, v):
    """Give what is expected: float32 holds k and v without rounding."""
    results = function(q, k.float(), v.float())
    if function is not backward:
        return results
    return tuple(x.to(like.dtype) for x, like in zip(results, (q, k, v), strict=True))


def with_gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    results = function(*leaves)
    loss = sum(x.float().sin().sum() for x in results)
    return results, torch.autograd.grad(loss, leaves)


def under_autocast(function):
    return torch.autocast("cpu")(function)


every_call = pytest.mark.parametrize("function", [dense, sparse, into, backward, merge])


@every_call
@pytest.mark.parametrize(
    "dtypes", [(F32, F32, BF16), (BF16, BF16, F32), (F32, F16, BF16)], ids=str
)
def test_mixed_dtypes_are_widened(function, dtypes):
    inputs, expected = draw(*dtypes), partial(widened, function)
    assert_equal(under_autocast(function)(*inputs), expected(*inputs))
    assert_equal(
        with_gradients(under_autocast(function), inputs),
        with_gradients(expected, inputs),
    )


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("function", [dense, backward, merge])
def test_mixed_dtypes_under_compile(function):
    inputs = draw(F32, F32, BF16)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_equal(
        with_gradients(under_autocast(compiled), inputs),
        with_gradients(under_autocast(function), inputs),
    )


@pytest.mark.parametrize("grad", [False, True])
def test_a_plan_made_under_autocast_serves_only_there(grad):
    q, k, v = draw(F32, F32, BF16)
    with spy_on("numba") as calls:
        under_autocast(dense)(q.requires_grad_(grad), k, v)
        with pytest.raises(TypeError, match="v must have k's dtype"):
            dense(q, k, v)
        if grad:
            with no_new_plans():
                under_autocast(dense)(q, k, v)
    assert len(calls) == 1 + grad


def test_what_pytorch_refuses_under_autocast_is_refused():
    q, k, v, double = draw(F32, F32, BF16, torch.float64)
    with torch.autocast("cpu"):
        with pytest.raises(TypeError, match="v must have k's dtype"):
            pk.attention(q, k, double)
        with pytest.raises(TypeError, match="out must be float32"):
            pk.attention(q, k, k, out=v)
        with pytest.raises(TypeError, match="v must be a torch array"):
            pk.attention(q, k, v.half().numpy())


@pytest.mark.parametrize(
    "dtypes", [(F32, F32, F32), (F32, BF16, BF16), (F16, F32, F32)], ids=str
)
@every_call
def test_autocast_changes_no_call_that_works_without_it(function, dtypes):
    inputs = draw(*dtypes)
    assert_equal(under_autocast(function)(*inputs), function(*inputs))


def test_the_other_half_dtype_with_batch_axes_that_do_not_fold():
    inputs = [x.transpose(0, 1) for x in draw(F16, F16, F16, shape=(3, 2, 1, 4, 8))]
    assert_equal(
        with_gradients(under_autocast(dense), inputs), with_gradients(dense, inputs)
    )


@pytest.mark.usefixtures("compiler")
def test_a_program_exported_in_float32_runs_under_autocast():
    def layer(q, k, x):
        v = x @ torch.eye(8)
        out, lse = pk.attention(q, k, v, sinks=v[:, 0, 0], return_lse=True)
        return out, *pk.attention_backward(v, q, k, v, out, lse, dlse=v[..., 0])

    inputs = draw(F32, F32, F32)
    program = torch.export.export(Program(layer), tuple(inputs)).module()
    with spy_on("numba") as calls:
        results = with_gradients(under_autocast(program), inputs)
    forward, gradients, *_ = calls
    lent = *forward.kv[:2], *gradients.kv[:2]
    lent += forward.sinks, gradients.dout, gradients.dlse
    assert {x.dtype.name for x in lent} == {"float32"}
    expected = with_gradients(under_autocast(layer), inputs)
    assert_equal(results[0], expected[0])
    torch.testing.assert_close(results[1][:2], expected[1][:2])
