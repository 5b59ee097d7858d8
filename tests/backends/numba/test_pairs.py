"""The kernels that multiply bfloat16 in pairs, on this CPU and in software."""

import re
import sys

import pytest

from portakern._contract.backend import DeclinedError
from portakern_numba import target
from portakern_numba.target import TARGET
from tests.backends.numba import pairs
from tests.backends.numba.calls import NUMBA
from tests.support import cases, checks
from tests.support.spies import spy_on_loads

INTEL = "+avx512bw,+avx512bf16"
AMD = f"{INTEL},+sse4a"
X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


@pytest.mark.parametrize("check", pairs.CHECKS, ids=lambda check: check.__name__)
def test_this_cpu(check):
    check()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_the_software_form(python):
    script = """
        from portakern_numba.target import TARGET
        from tests.backends.numba import pairs, sweep

        for check in pairs.CHECKS:
            check()
        print(TARGET.pair_product, sweep.run(["bfloat16"], ["end"]), pairs.digest())
    """
    product, calls, digest = python(script, PORTAKERN_BFLOAT16="emulated").split()
    assert product == "emulated"
    assert int(calls) > 500
    if TARGET.pair_product != "bfmmla":
        assert (digest == pairs.digest()) == (TARGET.pair_product is not None)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("bfloat16", "float16")],
)
def test_only_bfloat16_throughout_is_paired(rng, dtype, kv_dtype):
    dtypes = {"dtype": dtype, "kv_dtype": kv_dtype}
    with spy_on_loads("attention_kernels", "backward", "indexer") as loads:
        checks.check_backward(NUMBA, *cases.backward_inputs(rng, **dtypes))
        checks.check_indexer(NUMBA, *cases.indexer_inputs(rng, **dtypes), 5)
    loaded = {load.name: load.stored for load in loads}
    expected = dtype if dtype == kv_dtype and TARGET.pair_product else None
    for name in ("attention.attend", "backward.differentiate", "indexer.score"):
        assert loaded[name] == expected


def detect(monkeypatch, triple, features, setting):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    monkeypatch.setenv("PORTAKERN_BFLOAT16", setting)
    monkeypatch.delenv("PORTAKERN_VECTORS", raising=False)
    return target.detect().pair_product


@pytest.mark.parametrize(
    ("triple", "features", "by_default", "when_on"),
    [
        (X86, AMD, "vdpbf16ps", "vdpbf16ps"),
        (X86, INTEL, None, "vdpbf16ps"),
        (X86, "+avx,+sse4a,-avx512bf16", None, None),
        (ARM, "+neon,+bf16", None, "bfmmla"),
        (ARM, "+neon", None, None),
    ],
)
def test_which_cpus_use_them(monkeypatch, triple, features, by_default, when_on):
    settings = {"": by_default, "on": when_on, "off": None, "emulated": "emulated"}
    assert {x: detect(monkeypatch, triple, features, x) for x in settings} == settings


def test_an_unknown_setting_is_explained(monkeypatch):
    with pytest.raises(DeclinedError, match=r"PORTAKERN_BFLOAT16 must be .*'yes'"):
        detect(monkeypatch, X86, AMD, "yes")


@pytest.mark.parametrize(
    ("triple", "features", "vectors", "product", "rounding"),
    [
        (X86, AMD, "avx512", "vdpbf16ps", "vcvtne2ps2bf16"),
        (ARM, "+bf16", "neon", "bfmmla", "bfcvtn"),
    ],
)
def test_each_cpu_gets_its_instructions(
    python, triple, features, vectors, product, rounding
):
    """This is only compiled."""
    cpu = {X86: "znver4", ARM: "neoverse-n1"}[triple]
    script = f"""
        import llvmlite.binding as llvm
        from portakern_numba import target

        other = target.TARGET = target.Target(
            *{triple, cpu, features}, target.REGISTERS["{vectors}"], "{product}"
        )
        from portakern_numba.runtime.entry import build_module

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        module = build_module("indexer.score", "float32", "bfloat16", other)
        print(other.machine().emit_assembly(module))
    """
    assembly = python(script)
    assert len(re.findall(product, assembly)) >= 24, "a whole register tile"
    assert rounding in assembly
