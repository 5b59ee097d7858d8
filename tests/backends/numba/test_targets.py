"""Right results, and no stray access, for each kind of CPU that kernels are built for.

LLVM splits or widens vectors to suit the host, so every width runs here. Code for
other processors' own instructions is only compiled.
"""

import platform
import re
import sys

import pytest

from tests.backends.numba import numerics
from tests.support.targets import DTYPES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

# The variables, and the float32 lanes and panel width that they must bring about.
CPUS = {
    "avx2": ({"PORTAKERN_VECTORS": "avx2"}, 8, 16),
    "avx512": ({"PORTAKERN_VECTORS": "avx512"}, 16, 64),
    "neon": ({"PORTAKERN_VECTORS": "neon"}, 4, 16),
    "generic-sse": ({"PORTAKERN_VECTORS": "sse", "NUMBA_CPU_NAME": "generic"}, 4, 8),
}
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86 features")

ASSEMBLY = """
    import llvmlite.binding as llvm
    from portakern_numba.runtime.entry import build_module
    from portakern_numba.target import TARGET

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = TARGET._replace(**{changes})
    print(target.machine().emit_assembly(build_module(*{kernel}, target)))
"""


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_stays_between_guard_pages(python, dtype):
    script = f"from tests.backends.numba import sweep; print(sweep.run([{dtype!r}]))"
    assert int(python(script)) > 1000


@pytest.mark.parametrize("cpu", CPUS)
def test_every_width_is_right_and_stays_between_guard_pages(python, cpu):
    variables, lanes, panel = CPUS[cpu]
    # Two lanes, and a panel of four, are the narrowest that there are.
    dtypes = ["float32", "float64"] if cpu == "generic-sse" else ["float32"]
    script = f"""
        from portakern_numba.launch.planning import precision_of
        from tests.backends.numba import numerics, sweep

        precision = precision_of(sweep.np.ones(1, "float32"))
        assert (precision.lanes, precision.panel) == {lanes, panel}
        for dtype in {dtypes}:
            numerics.check_exp(dtype)
            numerics.check_tanh(dtype)
        for dtype in numerics.HALVES:
            numerics.check_widening(dtype)
        print(sweep.run({dtypes}, ["end"]))
    """
    assert int(python(script, **variables)) > 500


@pytest.mark.parametrize("mistake", ["scratch", "argument"])
def test_the_guards_catch_an_overrun(python, mistake):
    script = f"""
        import os, resource, signal, sys
        import numpy as np
        import portakern as pk
        from tests.backends.numba.guards import fenced_target
        from tests.support.spies import forget_plans

        planner = sys.modules["portakern_numba.launch.rope"]
        x, table = np.ones((4, 64), "float32"), np.ones((4, 32), "float32")
        with fenced_target("end") as target:
            x = target.put(x)
            pk.rope(x, table, table, backend="numba")
            if not os.fork():
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                if {mistake == "scratch"}:
                    record = planner.RopeScratch
                    planner.RopeScratch = lambda **sizes: record(**sizes | dict(cos=1))
                    forget_plans()
                else:
                    x = np.lib.stride_tricks.as_strided(x[:, 1:], x.shape)
                pk.rope(x, table, table, backend="numba")
                os._exit(0)
        print(os.WTERMSIG(os.wait()[1]) in (signal.SIGSEGV, signal.SIGBUS))
    """
    assert python(script) == "True\n"


@pytest.mark.parametrize("dtype", numerics.HALVES)
def test_halves_widen_exactly_and_round_to_even(dtype):
    numerics.check_widening(dtype)
    numerics.check_rounding(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_and_tanh(dtype):
    numerics.check_exp(dtype)
    numerics.check_tanh(dtype)


@x86
def test_halves_round_without_f16c(python):
    script = """
        from portakern_numba.target import TARGET
        from tests.backends.numba import numerics

        for dtype in numerics.HALVES:
            numerics.check_rounding(dtype)
        print(TARGET.cpu, TARGET.converts_float16)
    """
    assert python(script, **CPUS["generic-sse"][0]) == "generic False\n"


@x86
def test_a_generic_cpu_gets_only_baseline_instructions(python):
    kernel = "rope.rotate", "float32", "float16"
    script = ASSEMBLY.format(changes={}, kernel=kernel)
    assembly = python(script, NUMBA_CPU_NAME="generic")
    assert "mulps" in assembly
    for absent in ("vfmadd", "vcvtph2ps", "ymm", "fmaf", "hfsf2", "sfhf2"):
        assert absent not in assembly


@pytest.mark.parametrize(
    ("vectors", "triple", "cpu", "instruction"),
    [
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", r"vfmadd\d+ps\s.*%zmm"),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
    ids=["avx512", "aarch64"],
)
def test_other_cpus_get_their_own_fmas(python, vectors, triple, cpu, instruction):
    changes = {"triple": triple, "cpu": cpu, "features": ""}
    kernel = "indexer.score", "float32", "float32"
    script = ASSEMBLY.format(changes=changes, kernel=kernel)
    assembly = python(script, PORTAKERN_VECTORS=vectors)
    assert len(re.findall(instruction, assembly)) >= 24, "a whole register tile"


def test_an_unknown_width_is_explained(python):
    script = """
        import numpy as np
        import portakern as pk

        try:
            pk.attention(*np.ones((3, 4, 8)), backend="numba")
        except pk.BackendError as error:
            print(error)
    """
    assert "PORTAKERN_VECTORS must be one of" in python(script, PORTAKERN_VECTORS="mmx")
