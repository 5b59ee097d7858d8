"""What the host launches, allocates and declines, at sizes too large to emulate."""

import itertools
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
import portakern_cupy
from portakern._contract.backend import DeclinedError
from portakern._contract.dtypes import FLOATS
from portakern._contract.fields import Spec
from portakern_cupy import jobs
from portakern_cupy.launch import indexer, operands, tiling
from portakern_cupy.runtime import queue
from portakern_cupy.runtime.memory import CupyMemory
from tests.backends.cupy import toolkit
from tests.backends.cupy.emulator import GPUS, emulate
from tests.backends.cupy.targets import has_gpu

MB = 2**20


@pytest.fixture
def h100():
    with emulate("H100", processors=None) as machine:
        machine.dry = True
        yield machine


def halves(machine, *shapes, dtype=np.float16):
    """Make arrays that take no memory."""
    one = machine.put(np.zeros(shapes[0][-1], dtype))
    return [np.broadcast_to(one, shape) for shape in shapes]


def test_a_band_costs_no_launch_and_no_memory(h100):
    q, k = halves(h100, (1, 32, 32768, 128), (1, 8, 32768, 128))
    out = pk.attention(q, k, k, causal=True, window=(4095, 0))
    assert h100.kernels() == ["attention"]
    assert h100.allocations == [out.nbytes]


def test_decode_fills_the_gpu(h100):
    q, k = halves(h100, (1, 32, 1, 128), (1, 8, 8192, 128))
    pk.attention(q, k, k)
    assert h100.kernels() == ["attention", "merge_splits"]
    assert h100.launches[0].blocks >= 3 * h100.hardware.processors


def test_a_short_window_is_not_split_wherever_it_lies(h100):
    q, k = halves(h100, (1, 32, 1, 128), (1, 8, 8192, 128))
    pk.attention(q, k, k, window=(127, 0), q_offset=h100.put(np.array([5000])))
    assert h100.kernels() == ["attention"]


def test_short_keys_are_not_split_just_to_even_out_a_wave(h100):
    (x,) = halves(h100, (1, 36, 1024, 128))
    pk.attention(x, x, x)
    assert h100.kernels() == ["attention"]


@pytest.mark.parametrize("q_len", [1, 64, 1000, 4096])
def test_split_workspace_does_not_grow_with_the_cache(h100, q_len):
    q, k = halves(h100, (1, 32, q_len, 128), (1, 8, 2**20, 128))
    out = pk.attention(q, k, k)
    assert sum(h100.allocations) - out.nbytes <= 64 * MB


@pytest.mark.parametrize(
    "shape", [(256, 8, 256, 32), (4, 32, 8192, 128), (9, 1, 1856, 32)], ids=str
)
def test_dbias_takes_one_or_two_launches_and_bounded_partial_sums(h100, shape):
    (x,) = halves(h100, shape)
    pairs, lse = (*shape[:3], shape[2]), h100.untouched(shape[:3], np.float32)
    row_stats = 21 * lse.size
    for size in itertools.product(*((n, 1) for n in pairs)):
        if np.prod(size) > 2**28:
            continue
        del h100.launches[:], h100.allocations[:]
        options = {"bias": h100.untouched(size, np.float32), "return_dbias": True}
        results = pk.attention_backward(x, x, x, x, x, lse, backend="cupy", **options)
        assert h100.kernels()[3:] in (
            ["attention_dbias"],
            ["attention_dbias", "sum_splits"],
        )
        assert h100.launches[3].blocks >= h100.hardware.processors
        workspace = sum(h100.allocations) - sum(y.nbytes for y in results)
        assert workspace <= row_stats + 27 * MB


@pytest.mark.parametrize(
    ("options", "variant"),
    [
        ({"causal": True, "dropout": 0.0, "seed": 1}, "kPlain"),
        ({"softcap": 5.0, "mask": np.ones(512, bool)}, "kModified"),
        ({"bias": np.ones(512, np.float32)}, "kTraining"),
        ({"alibi_slopes": np.ones(64, np.float32)}, "kTraining"),
        ({"dropout": 0.1, "seed": 1}, "kTraining"),
    ],
)
def test_options_choose_a_variant_and_only_a_mask_adds_a_launch(h100, options, variant):
    (x,) = halves(h100, (8, 64, 512, 64))
    saved = pk.attention(x, x, x, return_lse=True, **options)
    pk.attention_backward(x, x, x, x, *saved, **options)
    assert h100.kernels().count("find_live_cells") == 2 * ("mask" in options)
    forward, _, dq, dkdv = (y for y in h100.launches if y.name != "find_live_cells")
    assert all(y.name.endswith(f", {variant}>") for y in (forward, dq, dkdv))


def test_indexer_workspace_is_bounded(h100):
    q, k = halves(h100, (2, 64, 1024, 128), (2, 1, 131072, 128))
    indices = pk.lightning_indexer(q, k, q[..., 0], 2048)
    assert sum(h100.allocations) - indices.nbytes <= indexer.WORKSPACE_BYTES


def test_q_and_k_share_one_launch_in_place(h100):
    fused = h100.untouched((1, 64, 48, 128), np.float16)
    q, k, table = fused[:, :, :32], fused[:, :, 32:40], np.ones((64, 64), np.float32)
    weight = np.ones(128, np.float32)
    pk.qk_norm_rope(q, k, weight, weight, table, table, layout="bshd", out=(q, k))
    assert h100.kernels() == ["rope"]
    assert h100.launches[0].name.count("<float16, 8,") == 2
    assert h100.allocations == []


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("element", FLOATS)
def test_every_head_size_has_tiles(gpu, element):
    hardware, dims = GPUS[gpu], (1, 33, 72, 100, 128, 160, 256, 257, 576, 577, 5000)
    kinds = [(x, tiling.Access.DIRECT) for x in tiling.Variant]
    kinds += [(tiling.Variant.TRAINING, x) for x in tiling.Access]
    for function, pair, rows, (variant, access) in itertools.product(
        tiling._KERNELS, itertools.product(dims, dims), (16, 32, 64, 128), set(kinds)
    ):
        if "_d" in function and access is not tiling.Access.DIRECT:
            continue  # The backward pass takes no cache.
        if function == "attention_dbias":  # It takes any head in pieces.
            pair = (tiling.BIAS_GRADIENT_WIDTH,) * 2
        chosen = tiling.choose_kernel(
            hardware, function, element, pair, rows, variant, access
        )
        assert chosen.kernel.shared_bytes <= hardware.block_shared_bytes
        assert chosen.wave_blocks >= hardware.processors


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "reason"),
    [
        ((1, 1, 1, 8), (1, 1, 2**30, 8), "kv_len is 1073741824"),
        ((1, 2**10, 2**20, 8), (1, 1, 1, 8), "queries_per_key_head is"),
        ((2**31, 1, 1, 1), (2**31, 1, 1, 1), "more than a grid holds"),
    ],
)
def test_sizes_beyond_32_bits_are_declined(h100, q_shape, k_shape, reason):
    q, k = halves(h100, q_shape, k_shape)
    with pytest.raises(pk.BackendError, match=reason):
        pk.attention(q, k, k[..., :1], backend="cupy")
    assert h100.launches == []
    assert not h100.device.entered


def test_gradients_of_any_length_are_taken(h100):
    (x,) = halves(h100, (1, 1, 2**22, 8), dtype=np.float32)
    pk.attention_backward(x, x, x, x, x, x[..., 0], backend="cupy")
    assert h100.kernels() == ["attention_delta", "attention_dq", "attention_dkdv"]


def test_a_kernel_that_does_not_compile_is_tried_once_and_nothing_runs(h100):
    attempts, working = [], h100.RawModule

    def broken(*, code, name_expressions):
        if "merge" not in name_expressions[0]:
            return working(code=code, name_expressions=name_expressions)
        attempts.append(name_expressions)
        raise h100.cuda.compiler.CompileException("out of tea")

    h100.RawModule = broken
    q, k = halves(h100, (1, 8, 1, 64), (1, 8, 8192, 64))
    for _ in range(2):
        with pytest.raises(pk.BackendError, match=r"merge_splits.*out of tea"):
            pk.attention(q, k, k, backend="cupy")
    assert len(attempts) == 1
    assert h100.launches == []


def test_a_missing_compiler_falls_back_with_the_cure(h100):
    def missing(**_):
        raise RuntimeError("libnvrtc.so was not found")

    h100.RawModule = missing
    with pytest.raises(DeclinedError, match="libnvrtc"):
        portakern_cupy.describe()
    x = h100.put(np.ones((3, 4), np.float32))
    with pytest.warns(pk.FallbackWarning, match=r"libnvrtc.*portakern\[cuda12\]"):
        np.testing.assert_allclose(pk.attention(x, x, x).get(), 1, rtol=1e-6)


def test_unaligned_elements_never_reach_a_kernel():
    odd = queue.StandIn((8,), (4,), np.float32, address=257)
    with pytest.raises(DeclinedError, match="not aligned"):
        operands.prepare_tensor(Spec((8,), "float32"), "d")(odd)


def test_old_gpus_are_declined(h100):
    h100.device.compute_capability = "61"
    with pytest.raises(DeclinedError, match="sm_70 or later, and the GPU is sm_61"):
        portakern_cupy.describe()


def test_describe_with_the_real_cupy():
    toolkit.installed("cupy-cuda13x", "cupy")
    if has_gpu():
        assert "sm_" in portakern_cupy.describe()
    else:
        with pytest.raises(DeclinedError, match="CuPy finds no usable GPU"):
            portakern_cupy.describe()


def test_the_stand_in_offers_only_what_cupy_has(h100):
    import cupy

    for name in h100.device.attributes:
        assert hasattr(cupy.cuda.runtime, f"cudaDevAttr{name}")
    for name, part in vars(h100.cuda).items():
        real = getattr(cupy.cuda, name)
        assert all(hasattr(real, member) for member in vars(part))
    module = cupy.RawModule(code="", name_expressions=["kernel<1>"])
    assert callable(module.get_function)
    assert hasattr(cupy.RawKernel, "max_dynamic_shared_size_bytes")


def test_real_cupy_arrays_are_described_and_viewed_as_the_stand_ins_are():
    """Over host memory, which views never touch."""
    toolkit.installed("cupy-cuda13x", "cupy")
    import cupy

    from portakern._libraries.cupy import LIBRARY, _as_bytes

    host = np.zeros(4096, np.uint8)
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.size, host, 0)
    start, strides = cupy.cuda.MemoryPointer(memory, 1024), (0, -256, 64, 2)
    x = cupy.ndarray((2, 3, 4, 8), ml_dtypes.bfloat16, start, strides)
    describe = operands.prepare_tensor(Spec((2, 4, 3, 8), "bfloat16"))
    view = LIBRARY.swap_axes(x, 1, 2)
    address, steps = CupyMemory(cupy).locate(view)
    described = describe(queue.StandIn(view.shape, steps, view.dtype, address))
    assert described.data == host.ctypes.data + 1024
    assert (described.head_stride, described.seq_stride) == (64, -256)
    assert described.dtype == jobs.DTYPE_CODES["bfloat16"]
    assert LIBRARY.footprint(x).strides == strides
    assert _as_bytes(x[..., ::2]).strides == (0, -256, 64, 4, 1)


def test_the_package_imports_without_cupy():
    script = """
import sys
sys.modules["cupy"] = None
import portakern_cupy
try:
    portakern_cupy.describe()
except Exception as error:
    print(type(error).__name__, error)
"""
    root = Path(__file__).parents[3]
    prefix = f"import sys; sys.path[:0] = {[str(root), str(root / 'backends')]}"
    said = subprocess.check_output([sys.executable, "-c", prefix + script], text=True)
    assert said.startswith("DeclinedError CuPy cannot be imported")
    assert "portakern[cuda13]" in said
