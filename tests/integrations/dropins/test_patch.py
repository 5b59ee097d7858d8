"""``patch()`` reaches code that knows nothing of portakern."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from portakern.integrations.torch import patch

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*torch.jit"),
]

X = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(12) >= torch.tensor([[12], [7]])
FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "holes": (None, PADDING.flip(1)),
    "causal": (FUTURE, None),
    "both": (FUTURE, PADDING),
    "each head": (FUTURE.roll(1, 0).T.repeat(8, 1, 1) & ~torch.eye(12).bool(), None),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer(dropout=0.0, **options):
    return nn.TransformerEncoderLayer(32, 4, 16, dropout, batch_first=True, **options)


def attend(x=X):
    return scaled_dot_product_attention(x, x, x)


def step(model, run):
    out = run()
    if not out.requires_grad:
        return out
    dout = torch.arange(out.numel()).cos().view(out.shape)
    return out, torch.autograd.grad(out, [*model.parameters()], dout, allow_unused=True)


def assert_switches(kernels, model, run, calls=1):
    expected = step(model, run)
    assert not kernels
    with patch():
        assert_close(step(model, run), expected, atol=2e-5, rtol=2e-5)
    names = [x.name for x in kernels]
    assert names.count("attention") == calls
    assert names.count("attention_backward") == calls * torch.is_grad_enabled()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(kernels, training, masks, batch_first):
    model = nn.MultiheadAttention(32, 4, batch_first=batch_first).train(training)
    x, (mask, padding) = X if batch_first else X.transpose(0, 1), MASKS[masks]
    with torch.set_grad_enabled(training):
        assert_switches(kernels, model, lambda: model(x, x, x, padding, False, mask)[0])


@pytest.mark.parametrize("training", [False, True])
def test_weights_are_left_to_pytorch(kernels, training):
    model = nn.MultiheadAttention(32, 4, batch_first=True).train(training)
    with torch.no_grad():
        assert_switches(kernels, model, lambda: model(X, X, X)[1], calls=0)


@pytest.mark.parametrize("mode", ["train", "eval", "inference"])
@pytest.mark.parametrize("masks", MASKS)
def test_an_encoder(kernels, mode, masks):
    """With padding, its fused path nests the batch, and leaves zeros where it pads."""
    model = nn.TransformerEncoder(layer(), 2).train(mode == "train")
    context = {"train": torch.enable_grad, "eval": torch.no_grad}
    with context.get(mode, torch.inference_mode)():
        assert_switches(kernels, model, partial(model, X, *MASKS[masks]), calls=2)


@torch.no_grad()
def test_the_fused_path_stays_fused(kernels):
    model = layer(norm_first=True, activation="gelu").eval()
    model._sa_block = None
    assert_switches(kernels, model, partial(model, X))


@torch.no_grad()
def test_nested_tensors_are_packed(kernels):
    model, x = layer().eval(), torch.nested.nested_tensor([X[0], X[1, :0], X[1, :5]])
    assert_switches(kernels, model, lambda: model(x).to_padded_tensor(0.0))
    assert kernels[0].q.shape[-2] == 17


@torch.no_grad()
def test_the_fused_path_hands_over_what_it_should(kernels, monkeypatch, amx):
    monkeypatch.undo()
    model, long = layer().eval(), torch.randn(torch.get_num_threads(), 1024, 32)
    nested = torch.nested.nested_tensor([*X])
    with patch():
        model(X), model(nested), model(X[:, :0])
        assert not kernels
        model(long)
        assert len(kernels) == 1
        amx.append(torch.bfloat16)
        model.bfloat16()(long.bfloat16())
        model.to("meta")(long.bfloat16().to("meta"))
    assert len(kernels) == 1


@torch.no_grad()
def test_a_counter_sees_fused_attention_of_any_size(kernels, monkeypatch):
    monkeypatch.undo()
    model = nn.MultiheadAttention(32, 4, batch_first=True).eval()
    with patch(), FlopCounterMode(display=False) as counter:
        model(X, X, X, need_weights=False)
    assert counter.get_total_flops() == 2 * X.numel() * (4 * 32 + 2 * 12)
    assert kernels


def nest(*shapes):
    return torch.nested.nested_tensor([torch.ones(shape) for shape in shapes])


MISTAKES = {
    "short padding": lambda: (X, None, PADDING[:, :11]),
    "one row of padding": lambda: (X, None, PADDING[:1]),
    "padding's rank": lambda: (X, None, PADDING[0]),
    "a mask for each row": lambda: (X, FUTURE.repeat(2, 1, 1)),
    "dtype": lambda: (X.double(),),
    "width": lambda: (X[..., :16],),
    "nested widths": lambda: (nest((4, 48), (4, 16)),),
    "part of a nest": lambda: (nest((4, 32), (3, 32), (2, 32)).narrow(0, 0, 2),),
}


@pytest.mark.parametrize("name", MISTAKES)
@torch.no_grad()
def test_a_mistake_in_the_fused_path_gets_pytorchs_error(kernels, name):
    run = partial(layer().eval(), *MISTAKES[name]())
    with pytest.raises(RuntimeError) as expected:
        run()
    with pytest.raises(RuntimeError) as actual, patch():
        run()
    assert str(actual.value) == str(expected.value)
    assert not kernels


def test_a_decoder(kernels):
    model = nn.TransformerDecoderLayer(32, 4, 16, 0.0, batch_first=True)
    run = partial(model, X, X[:, :5], FUTURE, tgt_is_causal=True)
    assert_switches(kernels, model, run, calls=2)


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 8}
    model = WanTransformer3DModel((1, 2, 2), 2, 12, 4, 4, num_layers=1, **sizes)
    return model, (
        torch.randn(2, 4, 2, 6, 6),
        torch.tensor([1, 5]),
        torch.randn(2, 5, 8),
    )


def flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 8, 8, False, (4, 4, 8))
    states = torch.randn(2, 9, 4), torch.randn(2, 5, 8), torch.randn(2, 8)
    return model, (*states, torch.rand(2), torch.rand(9, 3), torch.rand(5, 3))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("build", [wan, flux])
def test_diffusers(kernels, build, training):
    model, inputs = build()
    with torch.set_grad_enabled(training):
        assert_switches(kernels, model.train(training), lambda: model(*inputs)[0], 2)


def test_any_way_to_the_function_is_reached(kernels):
    held = partial(scaled_dot_product_attention, X, key=X, value=X)
    operator = partial(torch.ops.aten.scaled_dot_product_attention, X, X, X)
    traced = partial(torch.jit.trace(attend, X), X)
    with patch():
        results = [call() for call in (attend, held, operator, traced)]
    assert len(kernels) == 4
    assert_close(results, [attend()] * 4)


def state():
    keys = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    return str(keys), torch.compiler.config.cache_key_tag


def test_it_nests_and_leaves_nothing_behind_an_exception(kernels):
    before = state()

    @patch()
    def fail():
        with patch():
            attend()
        attend()
        scaled_dot_product_attention(X, X.double(), X)

    with pytest.raises(RuntimeError, match="same dtype"):
        fail()
    attend()
    assert len(kernels) == 2
    assert state() == before


def test_tasks_may_leave_in_any_order(kernels):
    before = state()

    async def serve(turns):
        with patch():
            for _ in range(turns):
                await asyncio.sleep(0)
            attend()

    async def serve_both():
        await asyncio.gather(serve(1), serve(3))

    asyncio.run(serve_both())
    attend()
    assert len(kernels) == 2
    assert state() == before


def test_a_decorated_generator_is_patched_while_it_runs(kernels):
    @patch()
    def stream():
        for _ in range(2):
            yield attend(X[:, :3])

    for _ in stream():
        attend()
    assert [x.q.shape[-2] for x in kernels] == [3, 3]


def test_each_thread_has_its_own_switch(kernels):
    """One leaves while another is inside, and a third is never patched."""
    together = Barrier(3, timeout=60)

    def work(rounds):
        with patch():
            for _ in range(rounds):
                together.wait()
                attend(X[:, :rounds])
        for _ in range(2 - rounds):
            together.wait()
            attend()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert sorted(x.q.shape[-2] for x in kernels) == [1, 2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_is_recomputed_inside_the_patch(kernels, reentrant, nested):
    """Even if the backward pass is outside, where PyTorch drops other weights."""
    model, gradients = layer(0.3), []
    saved = partial(checkpoint, model, use_reentrant=reentrant)
    for run in (
        model,
        partial(checkpoint, saved, use_reentrant=False) if nested else saved,
    ):
        torch.manual_seed(0)
        with patch():
            out = run(x := X.clone().requires_grad_())
        (out * X).sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    assert [x.name for x in kernels].count("attention_backward") == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around_backward", [nullcontext, patch])
@pytest.mark.parametrize("around_second", [nullcontext, patch])
def test_what_ran_outside_the_patch_is_recomputed_outside(
    kernels, reentrant, around_backward, around_second
):
    def run(x):
        x = scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        with around_second():
            return scaled_dot_product_attention(x, x, x, dropout_p=0.3)

    before, gradients = state(), []
    for function in (run, partial(checkpoint, run, use_reentrant=reentrant)):
        torch.manual_seed(0)
        out = function(x := X.clone().requires_grad_())
        with around_backward():
            (out * X).sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    assert len(kernels) == 5 * (around_second is patch)
    assert state() == before


@pytest.mark.parametrize("training", [False, True])
def test_autocast(kernels, training):
    model = layer().train(training)
    with torch.autocast("cpu"), torch.set_grad_enabled(training):
        assert_close(patch()(model.forward)(X), model(X), atol=5e-2, rtol=0)
    assert kernels


def test_vmap(kernels):
    with patch():
        assert_close(torch.vmap(attend)(X), attend())
    assert len(kernels) == 2


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_model_switches_both_ways(kernels, training):
    model = layer().train(training)
    run = partial(checkpoint, model, use_reentrant=False) if training else model
    compiled = partial(
        torch.compile(lambda x: run(x), fullgraph=True, backend="aot_eager"), X
    )
    with torch.set_grad_enabled(training):
        expected = step(model, compiled)
        assert not kernels
        with patch():
            for _ in range(
                2
            ):  # PyTorch inspects a graph's first run, out of our sight.
                assert_close(step(model, compiled), expected, atol=2e-5, rtol=2e-5)
        assert kernels
        kernels.clear()
        step(model, compiled)
    assert not kernels


@pytest.mark.usefixtures("compiler")
def test_the_compilers_cache_keeps_patched_graphs_apart(kernels):
    """Only Inductor has that cache. These graphs need no C++."""
    x = X[None]
    for context in (torch.no_grad, patch, torch.no_grad):
        torch.compiler.reset()
        with context():
            torch.compile(attend, fullgraph=True)(x)
        assert len(kernels) == (context is patch)
        kernels.clear()


@pytest.mark.usefixtures("compiler")
def test_it_can_be_entered_in_compiled_code(kernels):
    def inside(x):
        with patch():
            return attend(x)

    for function in (inside, patch()(attend)):
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        assert_close(compiled(X), attend())
    assert len(kernels) == 2


@pytest.mark.usefixtures("compiler")
def test_operators_that_dispatch_in_python_still_run(kernels):
    with patch():
        out = torch.cond(X.sum() < 1e9, attend, torch.sin, (X,))
    assert kernels
    assert_close(out, attend())


@pytest.mark.usefixtures("compiler")
@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_saved_programs_hold_pytorchs_operator(kernels):
    with patch():
        program = torch.export.export(copy.deepcopy(layer()), (X,)).run_decompositions()
        traced = torch.jit.trace(attend, X, check_trace=False)
    assert "portakern" not in program.graph_module.code + traced.code
    assert not kernels
