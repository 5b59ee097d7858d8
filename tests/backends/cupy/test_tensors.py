"""Tensors reach the CUDA kernels in PyTorch's memory, on PyTorch's stream.

Without a GPU, CPU tensors stand in for those on one.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import portakern as pk
from portakern._libraries.torch.adapter import LIBRARY
from tests.backends.cupy.emulator import emulate
from tests.backends.cupy.targets import has_gpu, is_mocked
from tests.libraries import cached_calls
from tests.libraries.tensor_checks import SHAPE, check_torch
from tests.support import cases
from tests.support.targets import to_torch

STREAM = 7
DECODE = SHAPE._replace(q_len=1, kv_len=1500)
on_a_gpu = pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")


@contextmanager
def cpu_as_gpu():
    adapter = "portakern._libraries.torch.cuda"
    with (
        mock.patch.object(LIBRARY, "native_backend", return_value="cupy"),
        mock.patch.object(LIBRARY, "call_on_views", return_value=None),
        mock.patch(f"{adapter}.TorchMemory.device", return_value=0),
        mock.patch(f"{adapter}._cuda", return_value="cpu"),
        mock.patch(
            "torch.cuda.current_stream",
            return_value=SimpleNamespace(cuda_stream=STREAM),
        ),
    ):
        yield


@pytest.fixture
def machine():
    with emulate() as machine, cpu_as_gpu():
        yield machine


def test_both_passes_use_only_pytorchs_memory_and_stream(machine, rng):
    check_torch(rng, "cupy")
    assert {launch.stream for launch in machine.launches} == {STREAM}
    assert not machine.allocations


def test_results_and_workspaces_are_ordinary_tensors(machine, rng):
    """So ``record_stream`` and a graph's private pool know them."""
    q, k, v = map(to_torch, cases.qkv(rng, DECODE))
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        out = pk.attention(q, k, v)
    assert machine.kernels() == ["attention", "merge_splits"]
    assert [x.kwargs["dtype"] for x in empty.mock_calls] == [
        q.dtype,
        *[torch.uint8] * 2,
    ]
    assert out.untyped_storage().resizable()


def test_the_operator_is_safe_for_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe not in torch.ops.portakern.run.default.tags


@pytest.mark.usefixtures("machine")
def test_writing_to_a_saved_tensor_is_noticed(rng):
    q, k, v = map(to_torch, cases.qkv(rng, SHAPE))
    out = torch.empty_like(q)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    pk.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_lazily_negated_tensor_keeps_its_sign(machine, rng):
    q, k, v = map(to_torch, cases.qkv(rng, SHAPE))
    negated = torch.complex(v, -v).conj().imag
    assert negated.is_neg()
    assert torch.equal(*(pk.attention(q, k, x) for x in (v, negated)))
    assert len(machine.launches) == 2


def test_a_tensor_with_freed_storage_is_never_read(machine, rng):
    q, k, v = (to_torch(x).clone() for x in cases.qkv(rng, SHAPE))
    v.untyped_storage().resize_(0)
    # A CPU tensor would be refused sooner.
    with (
        mock.patch.object(LIBRARY, "check", return_value=0),
        pytest.raises(ValueError, match="resized to 0"),
    ):
        pk.attention(q, k, v)
    assert not machine.launches


def test_a_tensor_without_memory_is_declined(machine, rng):
    """Its address is null, or as here, null plus an offset."""
    q, k, v = map(to_torch, cases.qkv(rng, SHAPE))
    machine.dry, escaped = True, []
    torch.func.functionalize(lambda x: escaped.append(x + 0) or x)(q)
    with pytest.raises(pk.BackendError, match="functionalize"):
        pk.attention(escaped[0][:, :, 1:], k, v, backend="cupy")
    assert not machine.launches


def test_an_empty_call_launches_nothing(machine):
    q, k = torch.ones(1, 2, 3, 8), torch.ones(1, 2, 0, 8)
    assert pk.attention(q, k, k).equal(q * 0)
    assert not machine.launches


def test_float8(machine, rng):
    arrays, options = cached_calls.example(rng, "attention", "float8_e4m3fn", "bshd")
    attend = cached_calls.floats_of(pk, "attention", options)
    out = attend({name: to_torch(x) for name, x in arrays.items()})
    cached_calls.assert_close(out.numpy(), "attention", arrays, options)
    assert "kScaled" in " ".join(launch.name for launch in machine.launches)


@pytest.fixture
def device():
    if is_mocked():
        with cpu_as_gpu():
            yield "cpu"
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield "cuda"


@on_a_gpu
def test_autograd_on_a_gpu(rng, device):
    check_torch(rng, "cupy", device=device)


def real(test):
    needs = pytest.mark.skipif(
        not torch.cuda.is_available(), reason="PyTorch has no GPU"
    )
    return needs(test)


@real
def test_a_graph_of_pytorchs_on_a_gpu(rng):
    q, k, v = (to_torch(x).cuda() for x in cases.qkv(rng, DECODE))
    expected = pk.attention(q, k, -v, backend="cupy")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = pk.attention(q, k, v, backend="cupy")
    others = [torch.ones(2**n, device="cuda") for n in range(16)]
    v.neg_()
    graph.replay()
    assert out.equal(expected)
    assert all(x.eq(1).all() for x in others)


@real
@pytest.mark.filterwarnings("ignore")
def test_compiled_graphs_on_a_gpu(rng):
    q, k, v = (to_torch(x).cuda() for x in cases.qkv(rng, DECODE))
    compiled = torch.compile(
        lambda *x: pk.attention(*x), fullgraph=True, backend="cudagraphs"
    )
    for n in range(3):
        assert compiled(q, k, v + n).equal(pk.attention(q, k, v + n))
