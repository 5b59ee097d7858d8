"""``scaled_dot_product_attention`` beside PyTorch's."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as original
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from portakern.integrations.torch import scaled_dot_product_attention as sdpa
from tests.support.accuracy import GRADIENT_FACTOR, TOLERANCES, assert_rows_close

FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def qkv(*shape, grad=False):
    return [torch.randn(shape or (2, 4, 9, 8), requires_grad=grad) for _ in range(3)]


def with_gradients(function, *arguments, **options):
    leaves = [x for x in arguments if getattr(x, "requires_grad", False)]
    out = function(*arguments, **options)
    dout = torch.arange(out.numel()).cos().view(out.shape).bfloat16().to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, dout, materialize_grads=True)


def draw_call(rng):
    def one_of(*values):
        return values[rng.integers(len(values))]

    def broadcasting(shape, odds, least_rank):
        shape = [1 if rng.random() < odds else n for n in shape]
        return shape[
            one_of(0, 0, 0, rng.integers(max(1, len(shape) - least_rank + 1))) :
        ]

    def tensor(shape, dtype):
        order = one_of(np.arange(len(shape) - 1), rng.permutation(len(shape) - 1))
        order = [*order.tolist(), len(shape) - 1]
        stored = torch.randn([shape[i] for i in order]).to(dtype)
        return stored.permute(np.argsort(order).tolist()).requires_grad_()

    dtype, odds = one_of(*FLOATS), one_of(0, 0, 0.3)
    rows = one_of((), (4,), (2, 4), (2, 4), (3, 6), (2, 3, 2))
    grouped = bool(rows) and one_of(False, True)
    q_len, kv_len, dim = one_of(1, 5, 33), one_of(2, 5, 40), one_of(8, 13)
    key_rows = (*rows[:-1], rows[-1] // one_of(1, 2)) if grouped else rows
    tails = (q_len, dim), (kv_len, dim), (kv_len, one_of(dim, dim, 6))
    shapes = [broadcasting(x, odds, grouped) for x in (rows, key_rows, key_rows)]
    if grouped:
        shapes[0][-1] = rows[-1]
    tensors = [tensor((*x, *y), dtype) for x, y in zip(shapes, tails, strict=True)]

    scored = torch.broadcast_shapes(
        shapes[0], (*shapes[1][:-1], 1) if grouped else shapes[1]
    )
    shape = broadcasting((*scored, q_len, kv_len), 0.3, 0)
    hidden, floats = torch.rand(shape) < 0.3, torch.randn(shape).bfloat16()
    floats = floats.masked_fill(hidden, -torch.inf).to(one_of(dtype, torch.float32))
    mask = one_of(None, None, ~hidden, floats, floats.clone().requires_grad_())
    options = {"scale": one_of(None, 0.2, -0.3, 0), "enable_gqa": grouped}
    return *tensors, mask, options | {"is_causal": mask is None and one_of(False, True)}


def exactly(x):
    if x is None or x.dtype is torch.bool:
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def test_random_calls_have_the_originals_results_gradients_and_strides(rng, kernels):
    for number in range(300):
        *arguments, options = draw_call(rng)
        kernels.clear()
        actual = with_gradients(sdpa, *arguments, **options)
        assert {x.name for x in kernels} == {"attention", "attention_backward"}, number
        with sdpa_kernel(SDPBackend.MATH):
            expected = with_gradients(original, *map(exactly, arguments), **options)
        q, mask = arguments[0], arguments[3]
        limit = TOLERANCES[str(q.dtype).removeprefix("torch.")]
        for ours, theirs, like in zip(actual, expected, (q, *arguments), strict=False):
            assert ours.dtype == like.dtype
            is_float32 = like.dtype is torch.float32
            bound = max(limit, TOLERANCES["float32"] * is_float32)
            bound *= 1 if ours is actual[0] else GRADIENT_FACTOR
            pair = [np.atleast_1d(x.detach().double().numpy()) for x in (ours, theirs)]
            assert_rows_close(*pair, bound, floor=1)
        if mask is None or mask.ndim > 1:
            theirs = original(*arguments, **options)
            steps = zip(theirs.shape, actual[0].stride(), theirs.stride(), strict=True)
            assert all(n == 1 or a == b for n, a, b in steps), number


def test_the_signature_is_the_operators():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    parameters = inspect.signature(sdpa).parameters.values()
    for ours, theirs in zip(parameters, schema.arguments, strict=True):
        default = theirs.default_value if theirs.has_default_value() else ours.empty
        assert (ours.name, ours.default) == (theirs.name, default)
        assert (ours.kind is ours.KEYWORD_ONLY) == theirs.kwarg_only


@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 4), (4, 2)])
def test_causal_is_aligned_at_the_top_left(kernels, q_len, kv_len):
    q, k, v = torch.zeros(q_len, 1), torch.zeros(kv_len, 1), torch.eye(kv_len)
    seen = sdpa(q, k, v, is_causal=True) > 0
    assert kernels
    assert seen.equal(torch.ones(q_len, kv_len, dtype=torch.bool).tril())


def test_a_mask_joins_causal_where_the_fused_kernel_allows_it(kernels):
    arguments = *qkv(), torch.rand(9, 9) < 0.7
    assert_close(*(f(*arguments, is_causal=True) for f in (sdpa, original)))
    assert kernels


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_lowest_float_is_only_added(kernels, dtype):
    """So a row of nothing else still attends, as padded rows do in many models."""
    mask = torch.zeros(9, 9, dtype=dtype)
    mask[0], mask[:, 5:] = (torch.finfo(dtype).min,) * 2
    arguments = *(x.to(dtype) for x in qkv()), mask
    assert_close(sdpa(*arguments), original(*arguments), atol=2e-2, rtol=0)
    assert kernels


def test_a_row_of_the_lowest_float_has_the_formulas_gradients(kernels):
    """PyTorch's fused kernel makes them `kv_len` times too large."""
    mask = torch.zeros(9, 9)
    mask[0] = torch.finfo(torch.float32).min
    arguments = *qkv(grad=True), mask
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(original, *arguments)
    assert_close(with_gradients(sdpa, *arguments), expected)
    assert kernels


@pytest.mark.parametrize(
    ("shape", "dropout"), [((4, 9, 8), 0.0), ((2, 4, 9, 8), 1e-12)]
)
def test_the_result_may_be_overwritten_where_pytorchs_may(kernels, shape, dropout):
    def doubled(attend, *inputs):
        return attend(*inputs, dropout_p=dropout).mul_(2)

    inputs = qkv(*shape, grad=True)
    assert_close(*(with_gradients(doubled, f, *inputs) for f in (sdpa, original)))
    assert kernels


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 4, 9, 8), torch.bool), ((4, 9, 8), torch.float32)]
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_mask_is_not_held_where_pytorch_holds_none(kernels, shape, dtype, inference):
    """A model may refill it, or have cached it while it was evaluated."""

    def run(attend, *inputs):
        with torch.inference_mode(inference):
            mask = torch.ones(9, 9).tril().to(dtype)
        out = attend(*inputs, mask.expand(*shape[:-1], 9))
        with torch.inference_mode(inference):
            mask.fill_(1)
        return out

    inputs = qkv(*shape, grad=True)
    assert_close(*(with_gradients(run, f, *inputs) for f in (sdpa, original)))
    assert kernels


@pytest.mark.parametrize("axis", range(5))
def test_empty_sizes(axis):
    sizes = [2, 3, 4, 5, 6]
    sizes[axis] = 0
    *rows, q_len, kv_len, dim = sizes
    inputs = [
        torch.randn(*rows, n, dim, requires_grad=True) for n in (q_len, kv_len, kv_len)
    ]
    assert_close(with_gradients(sdpa, *inputs), with_gradients(original, *inputs))


Q, K, V = torch.ones(3, 2, 4, 9, 8)
MISTAKES = {
    "dtypes": ((Q, K.double(), V), {}),
    "integers": ((Q.long(), K.long(), V.long()), {}),
    "arrays": ((Q.numpy(), K, V), {}),
    "vectors": ((Q[0, 0, 0], K[0, 0, 0], V[0, 0, 0]), {}),
    "no value": ((Q, K, None), {}),
    "channels": ((Q, K[..., :4], V), {}),
    "heads": ((Q, K[:, :2], V[:, :2]), {}),
    "groups": ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}),
    "no heads": ((Q[0, 0], K[0, 0], V[0, 0]), {"enable_gqa": True}),
    "mask's dtype": ((Q, K, V, torch.ones(9, 9).long()), {}),
    "mask's shape": ((Q, K, V, torch.ones(9, 5)), {}),
    "mask's rank": ((Q, K, V, torch.ones(1, 1, 1, 9, 9)), {}),
    "mask and causal": ((Q[0], K[0], V[0], torch.ones(9, 9)), {"is_causal": True}),
    "flag": ((Q, K, V, None, 0.0, 1), {}),
    "scale": ((Q, K, V), {"scale": "1"}),
    "dropout": ((Q, K, V), {"dropout_p": 1.5}),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_originals_error(name):
    arguments, options = MISTAKES[name]
    with pytest.raises((RuntimeError, TypeError, IndexError)) as expected:
        original(*arguments, **options)
    with pytest.raises(expected.type) as actual:
        sdpa(*arguments, **options)
    assert str(actual.value) == str(expected.value)


class Subclass(torch.Tensor):
    pass


def test_what_the_kernels_cannot_do_goes_to_pytorch(kernels):
    q, k, v = qkv()
    for arguments, options in (
        ((q.as_subclass(Subclass), k, v), {}),
        ((q[..., :3, :], k, v, causal_lower_right(3, 9)), {}),
        ((q, k[:, :2], v), {"enable_gqa": True}),
        ((q, k, v), {"dropout_p": 1.0}),
        ((q, k, v), {"scale": torch.tensor(0.5)}),
    ):
        assert sdpa(*arguments, **options).equal(original(*arguments, **options))
    assert sdpa(*(x.to("meta") for x in (q, k, v))).is_meta
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa(q, k, v).equal(original(q, k, v))
    assert not kernels


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_go_to_pytorch(kernels):
    parts = [torch.randn(n, 2, 8) for n in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    assert sdpa(x, x, x).values().equal(original(x, x, x).values())
    assert not kernels


def test_size_decides_who_runs_and_not_what_comes_out(kernels, monkeypatch):
    """PyTorch's fused kernel refuses the first two masks, and misreads the last."""
    inputs = [x.double() for x in qkv(2, 4, 64, 8)]
    masks = torch.tensor(True), torch.rand(64) < 0.5, torch.randn(64, 64)
    expected = [sdpa(*inputs, mask) for mask in masks]
    monkeypatch.undo()
    monkeypatch.setattr("portakern.integrations.torch._choice.LEAST_WORK", 2**40)
    assert_close([sdpa(*inputs, mask) for mask in masks], expected)
    assert len(kernels) == len(masks)


@pytest.mark.parametrize(
    ("shape", "grad", "options", "is_taken"),
    [
        ((1, 4, 16, 32), False, {}, False),
        ((1, 4, 512, 32), False, {}, True),
        ((1, 4, 512, 32), True, {}, False),
        ((1, 4, 1024, 32), True, {"is_causal": True}, True),
        ((1, 4, 512, 32), True, {"dropout_p": 0.1}, True),
        ((1, 4, 384, 32), True, {"dropout_p": 0.1}, False),
        ((1, 4, 384, 32), False, {"dropout_p": 0.1}, False),
        ((1, 1, 1024, 256), False, {}, True),
        ((1, 1, 1024, 256), True, {}, False),
        ((1, 1, 512, 512), False, {}, False),
    ],
)
def test_only_calls_that_gain_are_taken(
    kernels, monkeypatch, shape, grad, options, is_taken
):
    monkeypatch.undo()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    sdpa(*qkv(*shape, grad=grad), **options)
    assert bool(kernels) == is_taken


def test_pytorch_keeps_what_it_runs_on_amx(kernels, amx):
    amx.append(torch.bfloat16)
    with torch.autocast("cpu"):
        sdpa(*qkv())
        assert not kernels
        sdpa(*qkv(), dropout_p=0.1)
    assert kernels


def test_dropout_follows_the_generator_and_keeps_the_mean(kernels):
    q, v = torch.zeros(8, 64, 4), torch.eye(64)
    first, second = sdpa(q, q, v, dropout_p=0.25), sdpa(q, q, v, dropout_p=0.25)
    torch.manual_seed(0)
    assert sdpa(q, q, v, dropout_p=0.25).equal(first)
    assert not first.equal(second)
    assert_close(first.unique(), torch.tensor([0, 1 / 64 / 0.75]))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert len(kernels) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_as_for_the_original(kernels, dtype):
    q, k, v = qkv(grad=True)
    arguments = q, k, v.detach().bfloat16(), torch.randn(9, 9)
    with torch.autocast("cpu", dtype):
        actual, expected = (with_gradients(f, *arguments) for f in (sdpa, original))
        assert sdpa(q.double(), k.double(), v.double()).dtype is torch.float64
    assert actual[0].dtype is dtype
    assert_close(actual, expected, atol=3e-2, rtol=0)
    assert len(kernels) == 3


def test_inference_mode(kernels):
    with torch.inference_mode():
        inputs = qkv()
        assert_close(sdpa(*inputs), original(*inputs))
    assert kernels


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(kernels, reentrant):
    inputs, dropped = qkv(grad=True), partial(sdpa, dropout_p=0.5)
    state = torch.get_rng_state()
    expected = torch.autograd.grad(dropped(*inputs).sum(), inputs)
    torch.set_rng_state(state)
    checkpoint(dropped, *inputs, use_reentrant=reentrant).sum().backward()
    assert_close(tuple(x.grad for x in inputs), expected)
    assert len(kernels) == 5


def test_a_counter_changes_no_choice_that_must_be_repeated(kernels, monkeypatch):
    monkeypatch.undo()
    inputs = qkv(grad=True)
    with FlopCounterMode(display=False):
        out = checkpoint(sdpa, *inputs, use_reentrant=False)
        sdpa(*inputs, dropout_p=0.5)
    out.sum().backward()
    assert not kernels


@pytest.mark.parametrize("shape", [(9, 8), (2, 4, 9, 8)])
@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0), (1, None, None, None), (None, None, 0, 1)]
)
def test_vmap_runs_the_kernels(kernels, shape, axes):
    shapes = *(shape,) * 3, (9, 9)
    inputs = [
        torch.randn(x if n is None else (*x[:n], 3, *x[n:]), requires_grad=True)
        for x, n in zip(shapes, axes, strict=True)
    ]

    def loop(*tensors):
        pairs = [*zip(tensors, axes, strict=True)]
        rows = (
            [x if n is None else x.select(n, i) for x, n in pairs] for i in range(3)
        )
        return torch.stack([original(*row) for row in rows])

    assert_close(
        with_gradients(torch.vmap(sdpa, axes), *inputs), with_gradients(loop, *inputs)
    )
    assert {x.name for x in kernels} == {"attention", "attention_backward"}


def test_vmap_nests(kernels):
    q, k, v = qkv(3, 2, 9, 8)
    pairs = torch.vmap(lambda x: torch.vmap(partial(sdpa, x, is_causal=True))(k, v))(q)
    assert_close(pairs, original(q[:, None], k, v, is_causal=True))
    assert kernels


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_transforms_go_to_pytorch(kernels):
    q, k, v = qkv(2, 9, 8)
    for transform in (
        lambda f: torch.vmap(torch.func.grad(lambda x: f(x, k[0], v[0]).sum()))(q),
        lambda f: torch.func.jvp(f, (q, k, v), (v, q, k))[1],
        lambda f: torch.vmap(partial(f, dropout_p=0.5), randomness="same")(q, k, v) * 0,
    ):
        assert transform(sdpa).equal(transform(original))
    assert not kernels


@pytest.mark.usefixtures("compiler")
def test_one_compiled_graph_serves_every_length(kernels):
    def model(attend, q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = attend(q, k, v, mask, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).view(*mask.shape[:1], -1)

    compiled = torch.compile(
        partial(model, sdpa), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for length, stance in ((9, "default"), (13, "fail_on_recompile")):
        inputs = [torch.randn(3, length, n, 8, requires_grad=True) for n in (4, 2, 2)]
        inputs.append(torch.randn(3, 1, 1, length))
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled, *inputs)
        assert_close(actual, with_gradients(partial(model, original), *inputs))
    assert len(kernels) == 4


@pytest.mark.usefixtures("compiler")
def test_a_compiled_graph_hands_over_small_calls(kernels, monkeypatch):
    monkeypatch.undo()
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="eager")
    for length, calls in ((9, 0), (1024, 1), (11, 1)):
        inputs = qkv(1 + torch.get_num_threads() // 2, 4, length, 32)
        assert_close(
            compiled(*inputs, is_causal=True), original(*inputs, is_causal=True)
        )
        assert len(kernels) == calls


@pytest.mark.usefixtures("compiler")
def test_a_length_that_depends_on_data_compiles(monkeypatch):
    def model(attend, q, k, kept):
        k = k[:, :, kept.nonzero()[:, 0]]
        torch._check(k.shape[2] > 1)
        return attend(q, k, k)

    monkeypatch.undo()
    monkeypatch.setattr("portakern.integrations.torch._choice.LEAST_WORK", 2**12)
    inputs = *qkv(1, 1, 99, 8)[:2], torch.arange(99) < 50
    compiled = torch.compile(partial(model, sdpa), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), model(original, *inputs))


class Causal(torch.nn.Module):
    def forward(self, x):
        return sdpa(x, x, x, is_causal=True)


@pytest.mark.usefixtures("compiler")
def test_an_exported_program_keeps_its_length_free(kernels, monkeypatch):
    monkeypatch.undo()
    lengths = [{2: torch.export.Dim("length", max=4096)}]
    program = torch.export.export(Causal(), (qkv()[0],), dynamic_shapes=lengths)
    x = torch.randn(2, 4, 300, 8)
    assert_close(program.module()(x), original(x, x, x, is_causal=True))
    assert kernels
