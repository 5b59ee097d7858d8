"""Calls under ``torch.compile``, and under PyTorch's other tracers."""

import copy
import sys
import types

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import portakern as pk
from tests.libraries.torch.leaves import example, results_and_gradients, tensors
from tests.libraries.torch.saved.write import Program
from tests.support import arguments, differentiable
from tests.support.cases import normal, tables
from tests.support.spies import spy_on

# PyTorch warns about its own use of TorchScript as it loads these parts.
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
    differentiable.may_replay,
]

every_function = pytest.mark.parametrize("name", differentiable.NAMES)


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
    # These would not fit the others.
    for name in given.keys() - {"rotary_dim", "offset", "block_size"}:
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
    # Meeting a new type of array also compiles again, once.
    decoder_layer(x, ours.clone(), *rows, 3)
    self_attention(x.numpy())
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


def test_compile_as_the_first_use(python):
    python("""
        import torch, portakern as pk
        x = torch.ones(2, 4)
        attend = torch.compile(pk.attention, fullgraph=True, backend="eager")
        assert attend(x, x, x, backend="portable").equal(x)
    """)


@pytest.mark.usefixtures("compiler")
def test_a_replay_warns_under_compile(rng):
    function, inputs = example("rope-tables", rng)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with (
        differentiable.nothing_reported(),
        pytest.warns(pk.FallbackWarning, match="cos, sin"),
    ):
        results_and_gradients(compiled, inputs)


def test_compiling_wakes_no_lazy_module(monkeypatch):
    """CuPy's would import others, while the compiler is walking ``sys.modules``."""

    class Lazy(types.ModuleType):
        @property
        def __class__(self):
            if (
                sys._getframe(1)
                .f_globals["__name__"]
                .startswith("torch._dynamo.variables")
            ):
                woken.append(self)
            return types.ModuleType

    woken, x = [], torch.ones(2, 4, 8)
    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    torch.compile(
        lambda x: pk.attention(x, x, x, backend="portable"),
        fullgraph=True,
        backend="eager",
    )(x)
    assert not woken
