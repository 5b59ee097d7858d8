"""``merge_attention`` has its own backward pass, and must stay like array code."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import portakern as pk
from tests.libraries.torch.leaves import results_and_gradients, tensors
from tests.libraries.torch.saved.write import Program
from tests.support.cases import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def merge(first, second, first_lse, second_lse, sinks):
    return pk.merge_attention((first, second), (first_lse, second_lse), sinks=sinks)


@pytest.fixture
def inputs(rng):
    shapes = [(1, 2, 3, 4)] * 2 + [(1, 2, 3)] * 2 + [2]
    return tensors([normal(rng, shape, "float64") for shape in shapes], grad=True)


def test_every_mode_with_an_empty_part(inputs):
    empty = torch.tensor([True, False, False])

    def padded(first, second, lse, *others):
        first = first + torch.where(empty[:, None], torch.nan, 0)
        return merge(first, second, lse.masked_fill(empty, -torch.inf), *others)

    modes = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(padded, inputs, check_forward_ad=True, **modes)
    assert gradgradcheck(padded, inputs, check_fwd_over_rev=True, **modes)


@pytest.mark.usefixtures("compiler")
def test_second_derivatives_of_a_captured_graph(inputs):
    compiled = torch.compile(merge, fullgraph=True, backend="eager")
    assert gradgradcheck(compiled, inputs, fast_mode=True)


def test_function_transforms(inputs):
    def loss(*inputs):
        return sum(x.sin().sum() for x in merge(*inputs))

    gradients = torch.func.grad(loss, tuple(range(5)))(*inputs)
    torch.testing.assert_close(gradients, results_and_gradients(merge, inputs)[1])


def test_nothing_but_the_parts_is_saved(inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        merge(*inputs)
    torch.testing.assert_close(saved, inputs, rtol=0, atol=0)


def test_the_results_may_be_written_to(inputs):
    torch.testing.assert_close(
        results_and_gradients(lambda *x: [y.mul_(2) for y in merge(*x)], inputs),
        results_and_gradients(lambda *x: [y * 2 for y in merge(*x)], inputs),
    )


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_one_buffer_may_take_part_after_part(inputs, compiled):
    def streamed(q, k, buffer=None):
        total = pk.attention(q, k, k, key_range=(0, 1), return_lse=True)
        for keys in [(1, 2), (2, 3)]:
            part = pk.attention(q, k, k, key_range=keys, return_lse=True, out=buffer)
            total = pk.merge_attention(*zip(total, part, strict=True))
        return total

    def buffered(q, k):
        return streamed(q, k, q * 0)

    if compiled:
        buffered = torch.compile(buffered, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results_and_gradients(buffered, inputs[:2]),
        results_and_gradients(streamed, inputs[:2]),
    )


def test_a_part_may_be_freed(inputs):
    part = inputs[0] * 1
    out, _ = merge(part, *inputs[1:])
    part.untyped_storage().resize_(0)
    expected = torch.autograd.grad(merge(*inputs)[0].sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs), expected)


def test_a_part_from_inference_mode(inputs):
    cached = torch.inference_mode()(torch.clone)(inputs[0])
    torch.testing.assert_close(
        results_and_gradients(lambda *x: merge(cached, *x), inputs[1:]),
        results_and_gradients(lambda *x: merge(inputs[0], *x), inputs[1:]),
    )


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_a_part_given_twice_trains_under_compilers(inputs, way):
    def doubled(out, lse):
        return pk.merge_attention((out, out), (lse, lse))

    given = inputs[0], inputs[2]
    if way == "compile":
        traced = torch.compile(doubled, fullgraph=True, backend="aot_eager")
    else:
        strict = "strict" in way
        traced = torch.export.export(Program(doubled), given, strict=strict).module()
    torch.testing.assert_close(
        results_and_gradients(traced, given), results_and_gradients(doubled, given)
    )
