"""Dropout on tensors: where its seed comes from, and that both passes share it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import portakern as pk
from tests.libraries.torch.saved.write import Program
from tests.support.spies import spy_on

KEYS = 16


def values(batch=2):
    return torch.eye(KEYS).repeat(batch, 2, 1, 1).requires_grad_()


def dropped(v, **options):
    """With `values`, give the weights themselves."""
    q = torch.zeros_like(v)
    return pk.attention(q, q, v, dropout=0.5, **options)


def twice(v):
    return torch.stack([dropped(v), dropped(v)])


def pattern_of(function, v=None):
    """Return the weights, having checked that the backward pass dropped the same."""
    v = values() if v is None else v
    with spy_on("numba") as native, spy_on("portable") as portable:
        weights = function(v)
        weights.backward(torch.eye(KEYS).expand_as(weights))
    assert {call.name for call in native} == {"attention", "attention_backward"}
    assert not portable
    assert 0.4 < weights.count_nonzero() / weights.numel() < 0.6
    torch.testing.assert_close(v.grad.mT, weights.sum_to_size(v.shape))
    return weights.detach()


def assert_follows_the_generator(function):
    torch.manual_seed(0)
    first, second = pattern_of(function), pattern_of(function)
    torch.manual_seed(0)
    assert pattern_of(function).equal(first)
    assert not first.equal(second)
    return first


@pytest.mark.parametrize(
    "function",
    [
        dropped,
        torch.autocast("cpu")(dropped),
        lambda v: checkpoint(dropped, v, use_reentrant=True),
        lambda v: checkpoint(dropped, v, use_reentrant=False),
    ],
    ids=["eager", "autocast", "reentrant checkpoint", "checkpoint"],
)
def test_a_missing_seed_comes_from_the_generator(function):
    first = assert_follows_the_generator(function)
    for mode in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(0)
        with mode():
            assert dropped(values()).equal(first)


def test_only_a_missing_seed_moves_the_generator():
    v, state = values(), torch.get_rng_state()
    dropped(v, seed=3)
    pk.attention(v, v, v, dropout=0.0)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_seed_in_a_tensor(dtype):
    weights = pattern_of(lambda v: dropped(v, seed=torch.tensor(5, dtype=dtype)))
    q = values() * 0
    torch.testing.assert_close(weights, pk.attention_weights(q, q, dropout=0.5, seed=5))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_each_draw_a_seed(backend):
    def layers(v):
        return torch.cat([twice(v), checkpoint(twice, v, use_reentrant=False)])

    compiled = torch.compile(layers, fullgraph=True, backend=backend)
    patterns = assert_follows_the_generator(compiled)
    assert len(patterns.unique(dim=0)) == 4


@pytest.mark.usefixtures("compiler")
def test_a_new_int_seed_at_each_step_stops_compiling():
    dropped(values())  # Meeting a new type of array also compiles again, once.
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(dropped, fullgraph=True, backend=counter)
    for seed in (5, 6, 0, 1, 2**31, 2**63 - 1):
        weights = pattern_of(lambda v, seed=seed: compiled(v, seed=seed))
        assert weights.equal(dropped(values(), seed=seed))
    assert counter.frame_count == 2


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_draws_when_it_runs(strict, tmp_path):
    program = torch.export.export(
        Program(twice),
        (values(3).detach(),),
        dynamic_shapes=(({0: torch.export.Dim("batch")},),),
        strict=strict,
    )
    torch.export.save(program, tmp_path / "dropout.pt2")
    loaded = torch.export.load(tmp_path / "dropout.pt2").module()
    first = assert_follows_the_generator(loaded)
    torch.manual_seed(0)
    assert first.equal(twice(values()))


def test_meta_tensors():
    v = values().detach().to("meta").requires_grad_()
    dropped(v).sum().backward()
    assert (v.grad.device, v.grad.shape) == (v.device, v.shape)


def test_vmap_follows_its_randomness():
    def mapped(randomness):
        stack = values().expand(2, -1, -1, -1, -1)
        return torch.vmap(dropped, randomness=randomness)(stack, backend="portable")

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


def test_vmap_over_seeds_equals_a_loop():
    v, seeds = values(), torch.tensor([3, 2**40])
    mapped = torch.vmap(lambda seed: dropped(v, seed=seed, backend="portable"))(seeds)
    looped = [dropped(v, seed=int(seed), backend="numba") for seed in seeds]
    torch.testing.assert_close(mapped, torch.stack(looped))
