"""Tests of the real CuPy, to which ``test_real_cupy.py`` gives a process."""

from functools import partial

import cupy
import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.mock_runtime.install import install
from tests.backends.cupy.targets import get_from_gpu, put_on_gpu
from tests.support import cases
from tests.support.cases import Shape
from tests.support.checks import check_attention
from tests.support.targets import Target

DECODE = Shape((1,), 4, 1, 1, 600, 32)


@pytest.fixture
def cuda():
    cuda = install()
    yield cuda
    assert not cuda.faults


@pytest.fixture
def inputs(rng):
    return [*map(cupy.asarray, cases.qkv(rng, DECODE, "float16"))]


def counted(cuda, call):
    """Name what a repeated call launches, and count what else it asks of CUDA."""
    call()
    cuda.launches.clear()
    cuda.calls.clear()
    call()
    return [x.name.partition("<")[0] for x in cuda.launches], dict(cuda.calls)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_results_are_right_the_first_time_and_again(rng, layout):
    target = Target("real CuPy", "cupy", put_on_gpu, get_from_gpu)
    for _ in range(2):
        arrays = cases.qkv(rng, DECODE, "float16")
        arrays = [x.swapaxes(1, 2) if layout == "bshd" else x for x in arrays]
        check_attention(target, *arrays, causal=True, layout=layout)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_step_with_its_offset_on_the_device_is_two_launches(cuda, inputs, dtype):
    offset = cupy.asarray([300], dtype)
    step = partial(pk.attention, *inputs, causal=True)
    launched, others = counted(cuda, partial(step, q_offset=offset))
    assert (launched, others) == (["attention", "merge_splits"], {})
    found, expected = step(q_offset=offset).get(), step(q_offset=300).get()
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_no_repeated_call_waits_copies_or_allocates(cuda, inputs, monkeypatch):
    monkeypatch.setattr(cuda, "emulates", False)
    q, k, v = inputs
    table, weight = cupy.empty((8, 16), "float32"), cupy.empty(32, "float16")
    lse, one = cupy.empty(q.shape[:3], "float32"), cupy.empty((1, 1), "int32")
    lists, pool = cupy.empty((1, 1, 1, 5), "int32"), cupy.empty(k.shape, "int8")
    cache = {"block_table": one, "k_scale": 0.5, "v_scale": k[..., 0]}
    mask = cupy.empty((1, 600), "bool")
    for launches, call in (
        (1, partial(pk.rope, q, table, table, positions=one)),
        (1, partial(pk.rope, q, table, table, offset=3, out=q)),
        (1, partial(pk.qk_norm_rope, q, q, weight, weight, table, table)),
        (2, partial(pk.attention, q, k, v, key_range=(0, one), return_lse=True)),
        (2, partial(pk.attention, q, pool, pool, **cache)),
        (3, partial(pk.attention, q, k, v, mask=mask)),
        (3, partial(pk.attention, q, k, v, dropout=0.1, seed=one)),
        (2, partial(pk.lightning_indexer, q, k, lse, 5)),
        (1, partial(pk.sparse_attention, q, k, v, lists)),
        (5, partial(pk.attention_backward, q, q, k, v, q, lse)),
        (10, partial(pk.sparse_attention_backward, q, q, k, v, lists, q, lse)),
    ):
        launched, others = counted(cuda, call)
        assert (len(launched), others) == (launches, {}), (call.func, launched)


def test_a_host_argument_is_copied_without_a_wait(cuda, inputs):
    step = partial(pk.attention, *inputs, causal=True, q_offset=np.array([300]))
    assert counted(cuda, step)[1] == {"copy": 1}


def test_kernels_follow_the_current_stream(cuda, inputs):
    streams = cupy.cuda.Stream(), cupy.cuda.Stream.null, cupy.cuda.Stream()
    cuda.launches.clear()
    for stream in streams:
        with stream:
            pk.attention(*inputs)
    assert [x.stream for x in cuda.launches] == [x.ptr for x in streams for _ in "12"]


@pytest.mark.parametrize("given", [False, True])
def test_a_graph_owns_its_workspace(cuda, inputs, given):
    """The pool would lend it to the next arrays, and a replay would overwrite them."""
    with cupy.cuda.Stream() as stream:
        expected = pk.attention(*inputs).get()
        options = {"out": cupy.empty_like(inputs[0])} if given else {}
        cuda.calls.clear()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        out = pk.attention(*inputs, **options)
        graph = stream.end_capture()
        assert cuda.calls == {"malloc in graph": 2, "free in graph": 2}
        later = [cupy.zeros(2**n, "uint8") for n in range(14) for _ in range(2)]
        graph.launch()
        np.testing.assert_array_equal(out.get(), expected)
        assert not any(x.get().any() for x in later)


def test_a_graph_owns_the_numbers_of_dropouts_rows(cuda, inputs, monkeypatch):
    monkeypatch.setattr(cuda, "emulates", False)
    step = partial(pk.attention, *inputs, dropout=0.1, seed=0)
    with cupy.cuda.Stream() as stream:
        step()
        cuda.calls.clear()
        stream.begin_capture()
        step()
        stream.end_capture()
    assert cuda.calls == {"malloc in graph": 3, "free in graph": 3}
