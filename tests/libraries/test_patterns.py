"""Sparse patterns under the transformations of PyTorch and JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import portakern as pk
from tests.libraries.test_gradients import jax_pull, torch_pull
from tests.libraries.torch.leaves import example, results_and_gradients, tensors
from tests.libraries.torch.saved.write import Program
from tests.ops.test_patterns import pattern
from tests.support import cases, differentiable, oracle
from tests.support.accuracy import GRADIENT_FACTOR, assert_rows_close, tolerance
from tests.support.checks import assert_gradients
from tests.support.spies import spy_on
from tests.support.targets import to_torch

# PyTorch warns about its own use of TorchScript as it loads these parts.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SHAPE = cases.Shape((2,), 4, 2, 5, 9, 8)
PASSES = ["sparse_attention", "sparse_attention_backward"]
frameworks = pytest.mark.parametrize("pull", [torch_pull, jax_pull])


@frameworks
@pytest.mark.parametrize("block_size", [(1, 1), (2, 4)], ids=str)
def test_autograd_runs_the_backward_kernel(pull, rng, block_size):
    shape = SHAPE._replace(batch=(2, 3))
    dout, *inputs, indices = pattern(rng, shape, block_size, 4, dtype="bfloat16")
    indices, dlse = indices[:, :1], cases.normal(rng, shape.lse)
    options = {"block_size": block_size, "causal": True}
    options["q_offset"] = rng.integers(9, size=shape.batch)
    learnt = {"bias": cases.bias(rng, (4, 1, 4))} if block_size == (1, 1) else {}

    def attend(q, k, v, bias=None):
        inputs = q, k, v, indices
        return pk.sparse_attention(*inputs, bias=bias, return_lse=True, **options)

    with spy_on("numba") as native, spy_on("portable") as portable:
        results = pull(attend, [*inputs, *learnt.values()], [dout, dlse])
    assert ({call.name for call in native}, portable) == ({*PASSES}, [])
    options |= learnt | {"dlse": dlse, "return_dbias": bool(learnt)}
    assert_gradients(None, results, dout, *inputs, indices, **options)


@frameworks
def test_a_sink_as_large_as_the_scores(pull, rng):
    """It has a share that ``lse`` cannot show."""
    dout, q, k, v, indices = pattern(rng, SHAPE, slots=4)

    def gradients(level):
        def attend(v, sinks):
            inputs = pull.put(0 * q), pull.put(k), v, indices
            return (pk.sparse_attention(*inputs, bias=[level], sinks=sinks),)

        return pull(attend, [v, np.full(4, level, np.float32)], [dout])

    for actual, wanted in zip(gradients(-(2.0**30)), gradients(0.0), strict=True):
        assert_rows_close(actual, wanted, GRADIENT_FACTOR * tolerance(None, "float32"))


@pytest.mark.parametrize("name", ["sparse_attention", "blocks"])
def test_an_exported_program_trains_on_the_kernels(rng, name, tmp_path):
    function, inputs = example(name, rng)
    program = torch.export.export(Program(function), tuple(x.detach() for x in inputs))
    torch.export.save(program, tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    with spy_on("numba") as calls:
        results = results_and_gradients(loaded, inputs)
    assert [call.name for call in calls] == PASSES
    torch.testing.assert_close(results, results_and_gradients(function, inputs))


def test_blocks_compile_once_for_many_lengths(rng, request):
    request.addfinalizer(torch.compiler.reset)

    def layer(x, indices):
        return (pk.sparse_attention(x, x, x, indices, block_size=(4, 4), causal=True),)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(18, "default"), (28, "fail_on_recompile")]:
        inputs = tensors([cases.normal(rng, (2, length, 8))], grad=True)
        indices = pk.neighborhood_indices(-(-length // 4), 3, like=inputs[0])
        expected = results_and_gradients(partial(layer, indices=indices), inputs)
        with torch.compiler.set_stance(stance):
            results = results_and_gradients(partial(compiled, indices=indices), inputs)
        torch.testing.assert_close(results, expected)


@pytest.mark.filterwarnings("ignore::portakern.FallbackWarning")
@pytest.mark.parametrize("name", ["sparse_attention", "blocks"])
def test_torch_func_and_forward_mode(rng, name):
    function, inputs = example(name, rng)
    out = function(*inputs)[0]
    pull = partial(torch.autograd.grad, out, inputs, retain_graph=True)
    dout, expected = out.detach(), pull(out)

    _, back = torch.func.vjp(lambda *x: function(*x)[0], *inputs)
    for each in back, pull:
        mapped = torch.vmap(each)(torch.stack([-dout, dout]))
        torch.testing.assert_close([x[1] for x in mapped], [*expected])
    with forward_ad.dual_level():
        duals = pull(forward_ad.make_dual(2 * dout, dout))
        tangents = [forward_ad.unpack_dual(x).tangent for x in duals]
    torch.testing.assert_close(tangents, [*expected])


@differentiable.may_replay
def test_jax_differentiates_a_backward_pass_in_either_mode(rng):
    dout, q, k, v, indices = pattern(rng, SHAPE, slots=4, dtype="bfloat16")

    def gradient(dout, k):
        attend = partial(pk.sparse_attention, q, indices=indices)
        return jax.vjp(attend, k, v)[1](dout)[1]

    @jax.jit
    def derivatives(dout, k):
        dv, tangent = jax.jvp(lambda x: gradient(x, k), [dout], [2 * dout])
        return dv, tangent, jax.vjp(lambda x: gradient(dout, x), k)[1](v)[0]

    # The product of dv with v is that of dout with out, whose gradient is dk.
    _, dk, dv = oracle.sparse_attention_backward(dout, q, k, v, indices)
    q, v = jnp.asarray(q), jnp.asarray(v)
    limit = GRADIENT_FACTOR * tolerance(None, "bfloat16")
    for actual, wanted in zip(derivatives(dout, k), (dv, 2 * dv, dk), strict=True):
        assert_rows_close(np.asarray(actual), wanted, limit)


@differentiable.may_replay
def test_jax_transposes_a_backward_pass(rng):
    _, q, k, v, indices = pattern(rng, SHAPE, slots=4)

    @jax.jit
    def tangent(v, moves):
        out, pull = jax.vjp(lambda v: pk.sparse_attention(q, k, v, indices), v)
        return jax.linear_transpose(jax.vmap(pull), out[None])((moves[None],))[0][0]

    q, k = jnp.asarray(q), jnp.asarray(k)
    expected, _ = oracle.sparse_attention(np.asarray(q), np.asarray(k), 2 * v, indices)
    limit = GRADIENT_FACTOR * tolerance(None, "float32")
    assert_rows_close(np.asarray(tangent(v, 2 * v)), expected, limit)


@pytest.mark.filterwarnings("ignore::portakern.FallbackWarning")
@pytest.mark.parametrize(
    ("put", "trace"), [(jnp.asarray, jax.jit), (to_torch, torch.func.functionalize)]
)
def test_a_traced_block_past_the_keys_gives_nan(rng, put, trace):
    def train(x, indices):
        inputs, options = (x, x, x, indices), {"block_size": (2, 2)}
        out, lse = pk.sparse_attention(*inputs, return_lse=True, **options)
        return out, pk.sparse_attention_backward(x, *inputs, out, lse, **options)[0]

    x, indices = cases.normal(rng, (1, 7, 8)), np.int32([[3], [4], [2**31 - 1], [0]])
    for result in trace(train)(put(x), put(indices)):
        is_nan = np.isnan(result.tolist())[0]
        assert (is_nan.T == [False] * 2 + [True] * 4 + [False]).all()
