"""A thread's floating-point mode changes no result, and no call changes the mode."""

import ctypes
import platform
from contextlib import contextmanager

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from llvmlite import ir

import portakern as pk
from portakern import _threads
from portakern_numba.runtime import team
from portakern_numba.simd import float_mode
from portakern_numba.target import TARGET
from tests.support import cases, oracle

FE_UPWARD = 0x800 if TARGET.is_x86 else 0x400000
# The thresholds that send every launch one way.
ROUTES = {
    "alone": {"_WORK_TO_SHARE": 1e30},
    "short": {"_WORK_TO_WAKE": 1e30},
    "shared": {"_WORK_TO_WAKE": 1},
    "long": {"_WORK_TO_WAKE": 1, "_WORK_UNINTERRUPTED": 0},
}


@contextmanager
def flushing():
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def rounding_up():
    if platform.system() == "Windows":
        pytest.skip("needs the C library's fesetround")
    set_rounding = ctypes.CDLL(None).fesetround
    assert set_rounding(FE_UPWARD) == 0
    try:
        yield
    finally:
        set_rounding(0)


def arithmetic():
    """Return bits that tell this thread's mode."""
    return (np.float32([1e-30, 1]) * np.float32(1e-9) + np.float32([0, 1])).tobytes()


@pytest.mark.parametrize("mode", [flushing, rounding_up])
@pytest.mark.parametrize("route", ROUTES)
def test_the_bits_are_those_of_the_default_mode(rng, monkeypatch, route, mode):
    q, k, v = cases.qkv(rng, cases.Shape((1,), 8, 8, 128, 128, 16))
    v *= np.float32(1e-39)

    def attend():
        return pk.attention(q, k, v, scale=0.25, backend="numba")

    expected, default = attend(), arithmetic()
    exact, _ = oracle.attention(q, k, v, scale=0.25)
    np.testing.assert_allclose(expected, exact, rtol=0, atol=1e-43)

    monkeypatch.setattr(_threads, "_count", 1 if route == "short" else 3)
    monkeypatch.setattr(team, "_team", team._Team())  # Its helpers inherit the mode.
    for name, value in ROUTES[route].items():
        monkeypatch.setattr(team, name, value)
    with mode():
        own = arithmetic()
        outs = [attend() for _ in range(3)]
        assert arithmetic() == own != default
    outs.append(attend())
    assert arithmetic() == default
    assert {out.tobytes() for out in outs} == {expected.tobytes()}


def test_arm_sets_and_restores_its_control_register():
    """This is only compiled."""
    target = TARGET._replace(triple="aarch64-linux-gnu", cpu="generic", features="")
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "launch")
    builder = ir.IRBuilder(function.append_basic_block())
    float_mode.emit_leave(builder, target, float_mode.emit_enter(builder, target))
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    words = target.machine().emit_assembly(llvm.parse_assembly(str(module))).split()
    assert [word for word in words if word in ("mrs", "msr")] == ["mrs", "msr", "msr"]
