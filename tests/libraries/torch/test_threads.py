"""Kernels that run on tensors use as many threads as PyTorch does."""

import sys
from functools import partial

import numpy as np
import pytest
import torch

import portakern as pk
from portakern import _threads
from portakern_numba.runtime import team
from tests.libraries.torch.saved.write import Program

SHAPE = (1, 8, 256, 32)  # It is enough work for many threads.


@pytest.fixture
def counts(monkeypatch):
    """Give the thread counts that launches are told, where PyTorch has 1 of 5 CPUs."""
    monkeypatch.setattr(_threads, "_count", None)
    monkeypatch.setattr(_threads, "_most_followed", None)
    monkeypatch.setattr(_threads, "usable_cpus", lambda: 5)
    for name in _threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    told, before = set(), torch.get_num_threads()

    def ask():
        told.add(count := pk.get_num_threads())
        return count

    monkeypatch.setattr(team, "get_num_threads", ask)
    torch.set_num_threads(1)
    yield told
    torch.set_num_threads(before)


def attend(x):
    return pk.attention(x, x, x)


WAYS = {
    "eager": lambda: attend,
    "keywords": lambda: lambda x: pk.attention(q=x, k=x, v=x),
    "compiled": lambda: torch.compile(attend, fullgraph=True, backend="aot_eager"),
    "exported": lambda: torch.export.export(
        Program(attend), (torch.ones(SHAPE),)
    ).module(),
}


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", WAYS)
def test_calls_follow_pytorchs_count_as_it_changes(counts, way):
    function, x = WAYS[way](), torch.ones(SHAPE)
    for count in (1, 3):
        torch.set_num_threads(count)
        counts.clear()
        function(x)
        loss = function(x.clone().requires_grad_()).sum()
        assert counts == {count}
        counts.clear()
        loss.backward()
        assert counts == {count}


def test_numpy_calls_do_not_follow_it_even_after_an_error(counts):
    x = torch.ones(SHAPE)
    attend(x)
    attend(x.clone().requires_grad_())
    with pytest.raises(ValueError, match="head size"):
        pk.attention(x, x[..., 1:], x)
    counts.clear()
    attend(np.ones(SHAPE, np.float32))
    assert counts == {5}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("by", ["function", "variable"])
def test_our_own_setting_wins(counts, monkeypatch, by, grad):
    if by == "function":
        pk.set_num_threads(2)
    else:
        monkeypatch.setenv("PORTAKERN_NUM_THREADS", "2")
    attend(torch.ones(SHAPE, requires_grad=grad))
    assert counts == {2}


def test_gradients_of_sparse_attention_are_repeatable_on_two_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 256, 64) for heads in (4, 1, 1))
    indices, found = torch.randint(256, (1, 1, 256, 64)), set()
    torch.set_num_threads(2)
    for _ in range(4):
        out = pk.sparse_attention(q, k.requires_grad_(), v, indices, backend="portable")
        found.add(torch.autograd.grad(out, k, q)[0].numpy().tobytes())
    assert len(found) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="borrows threads only there")
def test_pytorchs_own_threads_help_and_a_forked_child_has_others(python):
    """The child's own operator would hang, if the parent still had those threads."""
    script = f"""
        import os, signal, threading
        import numpy as np, torch, portakern as pk

        def run(x):
            same = np.array_equal(pk.attention(x, x, x), expected)
            print(same, threading.active_count() > 1, flush=True)

        x = np.random.default_rng(0).standard_normal({SHAPE}, np.float32)
        torch.set_num_threads(1)
        expected = pk.attention(*[x := torch.from_numpy(x)] * 3)
        torch.set_num_threads(2)
        run(x)
        if not os.fork():
            signal.alarm(60)
            run(x)
            print(x.exp().isfinite().all().item(), flush=True)
            os._exit(0)
        os.wait()
        run(x)
    """
    printed = python(script, NUMBA_NUM_THREADS="2").splitlines()
    assert printed == ["True False", "True True", "True", "True False"]


def test_a_short_launch_borrows_no_threads(counts, monkeypatch):
    """It is shared through a built-in function, which starts sooner."""
    asked = []
    monkeypatch.setattr(team, "find_parallel", lambda: asked.append(True))
    torch.set_num_threads(2)
    q, k = torch.ones(2, 9, 1, 64), torch.ones(2, 3, 128, 64)
    pk.attention(q, k, k)
    assert (counts, asked) == ({2}, [])
    attend(torch.ones(SHAPE))
    assert asked
