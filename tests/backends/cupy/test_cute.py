"""The emulator's instructions, and the PTX that it replaces, against NVIDIA's CuTe.

A mistake made in both a kernel and the emulator would cancel in every other test.
"""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from portakern._libraries.numpy import numpy_dtype
from portakern_cupy.runtime.source import read_source
from tests.backends.cupy import toolkit
from tests.backends.cupy.emulator import build, memory

HERE = Path(__file__).parent
PROBES = read_source("tensor.cuh") + (HERE / "probes.cu").read_text()


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Map names to tables of each lane's elements, in the order of its registers."""
    program = tmp_path_factory.mktemp("cute") / "layouts"
    includes = [f"-I{folder}" for folder in toolkit.cute_headers()]
    command = [toolkit.host_compiler(), "-std=c++17", "-w", *includes]
    subprocess.run([*command, HERE / "cute_layouts.cpp", "-o", program], check=True)
    lines = map(str.split, subprocess.check_output([program], text=True).splitlines())
    return {name: np.array(table, int).reshape(32, -1) for name, *table in lines}


def run_probe(name, *arrays):
    arrays = [memory.copy_with_layout(x) for x in arrays]
    arguments = np.array([x.ctypes.data for x in arrays], np.uint64).tobytes()
    build.launch(PROBES, name, range(1), 32, arguments, 512, "shuffled")
    return arrays[-1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_emulated_mma(layouts, dtype):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-99, 99, shape) for shape in ((16, 16), (8, 16), (16, 8)))

    def by_lane(matrix, part, kind):
        return matrix.ravel("F")[layouts[f"{dtype}.{part}"]].astype(kind)

    half = numpy_dtype(dtype)
    operands = by_lane(a, "a", half), by_lane(b, "b", half), by_lane(c, "c", np.float32)
    result = run_probe(f"mma_{dtype}", *operands)
    np.testing.assert_array_equal(result, by_lane(c + a @ b.T, "c", np.float32))


@pytest.mark.parametrize("kind", ["plain", "transposed"])
def test_emulated_ldmatrix(layouts, kind):
    source = layouts[f"{kind}.source"].astype(np.uint16)
    present = np.ones((32, 2), np.uint32)
    result = run_probe(f"load_{kind}", source, present, np.zeros_like(source))
    np.testing.assert_array_equal(result, layouts[f"{kind}.target"])


def test_emulated_copy_fills_with_zeros():
    source = np.ones((32, 8), np.uint16)
    result = run_probe("load_plain", source, np.zeros((32, 2), np.uint32), source)
    assert not result.any()


def sass(source):
    include = toolkit.cute_headers()
    return toolkit.compile_cubin(source, "load_plain", 80, include).instructions()


def test_wrappers_compile_like_cutes():
    theirs = sass(f"#define USE_CUTE\n{PROBES}")
    for opcode in (
        "HMMA.16816.F32 ",
        "F32.BF16",
        "M88.4",
        "MT88.4",
        "LDGSTS",
        "DEPBAR",
    ):
        assert any(opcode in instruction for instruction in theirs)
    assert sass(PROBES) == theirs
    assert sass(PROBES.replace("{%4, %5, %6, %7}", "{%4, %6, %5, %7}")) != theirs
