"""Paged and 8-bit caches of tensors: eager, compiled, exported and differentiated."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import portakern as pk
from portakern._libraries.torch.adapter import LIBRARY
from tests.libraries.cached_calls import (
    OPERATIONS,
    assert_close,
    assert_gradients,
    differentiable,
    example,
    floats_of,
)
from tests.support.caches import EIGHT_BITS
from tests.support.cases import normal
from tests.support.differentiable import may_replay, nothing_reported
from tests.support.spies import spy_on
from tests.support.targets import from_torch, to_torch

FLOAT8 = "float8_e4m3fn"
every_operation = pytest.mark.parametrize("operation", OPERATIONS)
transforms = pytest.mark.filterwarnings(
    "ignore:.*need array code", "ignore:.*torch.jit.script"
)


def tensors(arrays, learnt=()):
    return {n: to_torch(x).requires_grad_(n in learnt) for n, x in arrays.items()}


def assert_lent(call, given):
    for name in "k", "v", "k_scale", "v_scale", "block_table":
        if name in given:
            assert getattr(call.kv, name).ctypes.data == given[name].data_ptr()


@every_operation
@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_kernels_get_the_tensors_own_memory(rng, operation, stored):
    arrays, options = example(rng, operation, stored, "bshd")
    attend, given = floats_of(pk, operation, options), tensors(arrays)
    attend(given)  # The first call on tensors is the one that finds the adapter.
    slow = mock.patch.object(LIBRARY, "run", side_effect=AssertionError)
    with spy_on("numba") as calls:
        with slow, torch.autocast("cpu"):
            results = [attend(given)]
        results.append(attend(given | {"q": given["q"].clone().requires_grad_()}))
    for call, result in zip(calls, results, strict=True):
        assert_lent(call, given)
        assert_close(from_torch(result), operation, arrays, options)


@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_autocast_does_not_widen_8_bits(rng, stored):
    arrays, options = example(rng, "attention", stored)
    given = tensors(arrays)
    with torch.autocast("cpu"):
        out = pk.attention(**given, **options, backend="portable")
        with pytest.raises(TypeError, match="v must have k's dtype"):
            pk.attention(**given | {"v": given["v"].bfloat16()}, **options)
    assert_close(from_torch(out), "attention", arrays, options)


class Step(torch.nn.Module):
    """Store a token's key and value, and attend to its row's pages."""

    def forward(self, x, pool, scales, table, lengths):
        values, scale = pk.quantize(x[:, 0, :2], pool.dtype)
        pool[1:3, 0], scales[1:3, 0] = values, scale
        cache = {"block_table": table, "k_scale": scales, "layout": "bshd"}
        place = {"causal": True, "q_offset": lengths - 1}
        out = pk.attention(x, pool, pool, v_scale=0.5, **cache, **place)
        indices = pk.lightning_indexer(x, pool, x[..., 0], 3, **cache, **place)
        return out + pk.sparse_attention(
            x, pool, pool, indices, v_scale=scales, **cache
        )


def step_inputs(rng, stored, entries):
    pool, scales = pk.quantize(normal(rng, (9, 4, 2, 8)), stored)
    table, lengths = rng.integers(3, size=(2, entries)), np.array([3, 4 * entries])
    return (*map(to_torch, (normal(rng, (2, 1, 4, 8)), pool, scales, table, lengths)),)


def assert_runs_a_step(program, inputs):
    copies = [x.clone() for x in inputs]
    with spy_on("numba") as calls:
        out = program(*inputs)
    assert len(calls) == 3
    assert out.equal(Step()(*copies))
    assert inputs[1].view(torch.int8).equal(copies[1].view(torch.int8))


@pytest.mark.usefixtures("compiler")
def test_one_graph_serves_a_growing_table(rng):
    counter = CompileCounterWithBackend("aot_eager")
    program = torch.compile(Step(), fullgraph=True, backend=counter)
    for entries in 3, 5, 6:
        inputs = step_inputs(rng, FLOAT8, entries)
        torch._dynamo.mark_dynamic(inputs[3], 1)
        assert_runs_a_step(program, inputs)
    inputs[3][0, 0] = 2**40  # A graph cannot check it.
    is_nan = program(*inputs).isnan()
    assert is_nan[0].all()
    assert not is_nan[1].any()
    assert counter.frame_count == 1


@pytest.mark.usefixtures("compiler")
def test_a_saved_program_serves_a_growing_table(rng):
    dynamic = None, None, None, {1: torch.export.Dim("entries", max=2**20)}, None
    program = torch.export.export(
        Step(), step_inputs(rng, "int8", 3), dynamic_shapes=dynamic
    )
    torch.export.save(program, file := io.BytesIO())
    program = torch.export.load(file).module()
    for entries in 1, 7:
        assert_runs_a_step(program, step_inputs(rng, "int8", entries))


@every_operation
@pytest.mark.parametrize(
    ("stored", "paged"),
    [("float32", True), ("int8", True), (FLOAT8, True), (FLOAT8, False)],
)
@may_replay
def test_gradients(rng, operation, stored, paged):
    arrays, options = example(rng, operation, stored, "bshd", paged)
    names = differentiable(arrays)
    given = tensors(arrays, names)
    out = floats_of(pk, operation, options)(given)
    out.backward(to_torch(dout := normal(rng, out.shape)))
    gradients = {name: from_torch(given[name].grad) for name in names}
    assert_gradients(rng, gradients, dout, operation, arrays, options)


def test_a_replay_is_reported_and_reaches_sinks_and_a_bias(rng):
    arrays, options = example(rng, "attention", FLOAT8)
    arrays |= {"sinks": normal(rng, 4), "bias": normal(rng, 12)}
    arrays["v_scale"] = np.array(0.03, np.float32)  # NaN is among what it scales.
    given = tensors(arrays, names := ["sinks", "bias", "v_scale"])
    out = pk.attention(**given, **options)
    with nothing_reported(), pytest.warns(pk.FallbackWarning, match="v_scale, bias"):
        out.backward(to_torch(dout := normal(rng, out.shape)))
    gradients = {name: from_torch(given[name].grad) for name in names}
    assert_gradients(rng, gradients, dout, "attention", arrays, options)


def test_the_gradient_of_a_shared_page_is_rounded_once():
    q, k = torch.zeros(600, 1, 1, 8).bfloat16(), torch.zeros(1, 1, 1, 8).bfloat16()
    v, table = k.clone().requires_grad_(), torch.zeros(600, 1, dtype=torch.int32)
    pk.attention(q, k, v, block_table=table, backend="portable").sum().backward()
    assert (v.grad == 600).all()


@transforms
@every_operation
def test_torch_func(rng, operation):
    arrays, options = example(rng, operation, FLOAT8)
    attend, given = floats_of(pk, operation, options), tensors(arrays)
    learnt = {name: given[name] for name in differentiable(arrays)}
    out, pull = torch.func.vjp(lambda x: attend(given | x), learnt)
    (gradients,) = pull(to_torch(dout := normal(rng, out.shape)))
    gradients = {name: from_torch(x) for name, x in gradients.items()}
    assert_gradients(rng, gradients, dout, operation, arrays, options)

    tables = np.stack([arrays["block_table"], np.full((2, 3), 3, np.int32)])
    outs = torch.vmap(lambda x: attend(given | {"block_table": x}))(to_torch(tables))
    for out, table in zip(from_torch(outs), tables, strict=True):
        assert_close(out, operation, arrays | {"block_table": table}, options)


@transforms
@pytest.mark.parametrize("name", ["k", "v"])
def test_float8_has_no_gradient(rng, name):
    arrays, options = example(rng, "attention", FLOAT8)
    given = tensors(arrays)

    def loss(x):
        return pk.attention(**given | {name: x}, **options).sum()

    x = given[name]
    for differentiate in (
        loss(x.clone().requires_grad_()).backward,
        lambda: torch.func.grad(loss)(x),
        lambda: torch.func.jvp(loss, (x,), (x,)),
    ):
        with pytest.raises(TypeError, match="float8_e4m3fn must be constants"):
            differentiate()


@may_replay
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("source", ["quantize", FLOAT8])
def test_a_compiled_call_refuses_only_in_its_backward_pass(source):
    def attend(x):
        k = pk.quantize(x, FLOAT8)[0] if source == "quantize" else x
        if source == "quantize":
            return k.float()
        return pk.attention(torch.ones(1, 8), k, k, k_scale=1.0, v_scale=448.0)

    x = torch.ones(1, 8).to(
        torch.float32 if source == "quantize" else getattr(torch, FLOAT8)
    )
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(x.requires_grad_())
    assert (out == 448).all()
    with pytest.raises(TypeError, match=source):
        out.sum().backward()
