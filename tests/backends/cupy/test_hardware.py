"""What only a real GPU can show: streams, devices, and very large arrays."""

from functools import partial

import numpy as np
import pytest

import portakern as pk
from tests.backends.cupy.targets import has_gpu

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")

SPIN = """
extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def x(cupy, rng):
    return cupy.asarray(rng.standard_normal((2, 4, 300, 64)).astype(np.float16))


def sparse_step(x, indices, **options):
    inputs, options["backend"] = (x, x, x, indices), "cupy"
    saved = pk.sparse_attention(*inputs, return_lse=True, **options)
    options["return_dbias"] = "bias" in options
    return *saved, *pk.sparse_attention_backward(x, *inputs, *saved, **options)


def every_operation(x):
    table, weight = x[0, 0, :, :32], x[0, 0, 0]
    stops = np.full((2, 1), 290)  # One small argument from the host, and one not.
    with x.device:
        starts = x[:, 0, :1, 0].astype(np.int32)
        bias, seed = x[:1, :, None, :, 0].astype(np.float32) - 1e9, abs(starts[0])
        pool, table_row = (
            (x * 30).astype(np.int8),
            (x[0, 0, :2, 0] > 0).astype(np.int32),
        )
        firsts = (x[0, 0, :, 0] > 0).astype(np.int32) * 300
        lasts = firsts + 290
        blocks, mask = (x[0, 0, :5, :3] > 0).astype(np.int32), x[0, 0, :, 0] > 2
    paged = {"block_table": table_row, "k_scale": x[..., 0], "backend": "cupy"}
    packed = paged | {"v_scale": 0.1, "key_range": (firsts, lasts)}
    out, lse = pk.attention(x, x, x, causal=True, return_lse=True, backend="cupy")
    indices = pk.lightning_indexer(x, x, x[..., 0], 16, backend="cupy")
    training = {  # Its lse is coarse, and its seed on the device.
        "bias": bias,
        "alibi_slopes": np.full(4, 0.1, np.float32),
        "dropout": 0.2,
        "seed": seed,
        "backend": "cupy",
    }
    saved = pk.attention(x, x, x, return_lse=True, **training)
    return (
        *pk.attention_backward(x, x, x, x, *saved, return_dbias=True, **training),
        pk.attention(x[:, :, :1], x, x, key_range=(starts, stops), backend="cupy"),
        *pk.attention_backward(x, x, x, x, out, lse, causal=True, backend="cupy"),
        *sparse_step(x, indices, bias=weight[:16]),
        *sparse_step(x, blocks, block_size=(64, 64), causal=True),
        pk.attention(x, x, x, mask=mask, backend="cupy"),
        pk.attention(x[0], pool, pool, **packed),
        pk.lightning_indexer(x[0], pool, x[0, ..., 0], 16, **paged),
        *pk.qk_norm_rope(x, x, weight, weight, table, table, backend="cupy"),
    )


def assert_all_equal(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual.get(), wanted.get())


def test_calls_follow_a_slow_producer_without_waiting_for_it(cupy, x):
    expected, late = every_operation(x), cupy.zeros_like(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        every_operation(late)  # Fills this stream's pool, as cudaMalloc may wait.
        stream.synchronize()
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(3e9),))
        late[...] = x
        produced = stream.record()
        results = every_operation(late)
        assert not produced.done
        stream.synchronize()
    assert_all_equal(results, expected)


def test_tensors_follow_a_slow_producer():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(64, 32, device="cuda")
        options = {"key_range": (0, [9] * 64), "backend": "cupy"}
        pk.attention(x, x, x, **options)  # Compiles, and fills the pools.
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        x += 1
        produced = torch.cuda.current_stream().record_event()
        out = pk.attention(x, x, x, **options)
        assert not produced.query()
        assert out.sub(1).abs().max() < 1e-5


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    return jax


def test_jit_runs_kernels_on_xlas_stream(jax):
    def loss(x, backend):
        slow = jax.lax.fori_loop(0, 10_000, lambda _, y: jax.numpy.cos(y), x) + x
        out = pk.attention(slow, x, x, causal=True, layout="bshd", backend=backend)
        return jax.numpy.sin(out).sum()

    x = np.random.default_rng(0).standard_normal((3, 64, 4, 32), np.float32)
    with jax.default_matmul_precision("highest"):
        native, portable = (
            jax.jit(jax.vmap(jax.grad(partial(loss, backend=name))))(x)
            for name in ("cupy", "portable")
        )
    np.testing.assert_allclose(native, portable, atol=1e-3)


def test_jax_neither_waits_for_kernels_nor_reuses_their_inputs(cupy, jax):
    def attend_then_reuse():
        x = jax.numpy.full((64, 32), 1.0)
        out = pk.attention(x, x, x, backend="cupy")
        del x
        return out, [jax.numpy.full((64, 32), 2.0) for _ in range(4)]

    with cupy.cuda.Stream(non_blocking=True) as stream:
        jax.block_until_ready(attend_then_reuse())  # Compiles, and fills the pools.
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(3e9),))
        delay = stream.record()
        out, _ = attend_then_reuse()
        assert not delay.done
        np.testing.assert_allclose(out, 1, rtol=1e-5)


def test_a_call_can_be_captured_in_a_graph(cupy, x):
    expected, out = pk.attention(x, x, x, causal=True), cupy.zeros_like(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        pk.attention(x, x, x, causal=True)
        stream.begin_capture()
        pk.attention(x, x, x, causal=True, out=out)
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert_all_equal([out], [expected])


def test_arrays_on_another_device(cupy, x):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        moved = cupy.asarray(x.get())
        expected = every_operation(moved)
    results = every_operation(moved)
    assert {result.device.id for result in results} == {1}
    assert cupy.cuda.Device().id == 0
    assert_all_equal(results, expected)


def test_a_captured_step_follows_its_table_and_ranges(cupy, x):
    q, table = x[0, :, :2], cupy.asarray([0, 1], np.int32)
    bounds = cupy.asarray([[0, 300], [100, 400]], np.int32)
    later = cupy.asarray([[0, 300], [290, 555]], np.int32)
    step = partial(pk.attention, q, x, x, backend="cupy")
    expected = step(block_table=table[::-1], key_range=tuple(later))
    out, moved = cupy.zeros_like(expected), table[::-1].copy()
    step = partial(step, block_table=table, key_range=tuple(bounds), out=out)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        table[...], bounds[...] = moved, later
        others = [cupy.zeros(2**n, np.uint8) for n in range(20)]
        graph.launch(stream)
        stream.synchronize()
    assert not any(x.get().any() for x in others)
    assert_all_equal([out], [expected])


def test_a_page_more_than_4_gb_into_its_pool(cupy, x):
    if cupy.cuda.Device().mem_info[0] < 6 * 2**30:
        pytest.skip("needs 6 GB of free memory")
    q, one = x[0, :, :1], x[:1]
    pool = cupy.empty((2**32 // one.nbytes + 2, *one.shape[1:]), one.dtype)
    pool[-1:] = one
    far, near = (
        pk.attention(q, k, k, block_table=[len(k) - 1], backend="cupy")
        for k in (pool, one)
    )
    assert_all_equal([far], [near])
    del pool
    cupy.get_default_memory_pool().free_all_blocks()


def test_float8_tensors_are_lent():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    q, k = torch.randn(2, 4, 64, 32, device="cuda")
    k = k.to(torch.float8_e4m3fn)
    out = pk.attention(q, k, k, k_scale=1.0, v_scale=1.0, backend="cupy")
    torch.testing.assert_close(out, pk.attention(q, k.float(), k.float()))


def test_more_than_2_to_the_31_elements(cupy, x):
    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free memory")
    one, table = x[:1], x[0, 0, :, :32]
    many = cupy.empty((2**31 // one.size + 2, *one.shape[1:]), one.dtype)
    many[...] = one
    for call in (
        lambda y: pk.rope(y, table, table, backend="cupy"),
        lambda y: pk.attention(y, y, y, causal=True, backend="cupy"),
    ):
        result = call(many)
        first, last = result[:1].get(), result[-1:].get()
        del result
        np.testing.assert_array_equal(last, first)
        np.testing.assert_allclose(last, call(one).get(), rtol=4e-3, atol=4e-3)
    del many
    cupy.get_default_memory_pool().free_all_blocks()
