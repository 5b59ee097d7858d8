"""Run kernels in IEEE 754's default mode, whatever the thread's own.

PyTorch and XLA make some threads flush subnormal numbers to zero, and a new thread
inherits its maker's mode. The bits would then depend on which thread took which task.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from portakern_numba.simd.compiler import (
    ADDRESS,
    INT32,
    WORD,
    Value,
    call_llvm,
    primitive,
)
from portakern_numba.target import TARGET, Target

# A *mode* is how the control register differs from its default, so it is usually zero.
# Arm's FPCR is zero by default. x86's MXCSR masks every exception, beside six flags.
_MXCSR_DEFAULT, _MXCSR_CONTROLS = 0x1F80, 0xFFC0


def emit_enter(builder: Any, target: Target) -> Any:
    """Give this thread the default mode, and return the one that it had."""
    mode = _read(builder, target)
    _write_if_unusual(builder, target, mode, WORD(0))
    return mode


def emit_leave(builder: Any, target: Target, mode: Any) -> None:
    _write_if_unusual(builder, target, mode, mode)


@primitive(lambda: types.int64)
def enter_default_mode(builder: Any) -> Any:
    return emit_enter(builder, TARGET)


@primitive(lambda _: types.none)
def restore_mode(builder: Any, mode: Value) -> None:
    emit_leave(builder, TARGET, mode.ir)


def _read(builder: Any, target: Target) -> Any:
    if target.is_arm:
        return call_llvm(builder, "llvm.aarch64.get.fpcr", WORD)
    if not target.is_x86:
        return WORD(0)
    slot = cgutils.alloca_once(builder, INT32)
    _move_mxcsr(builder, "stmxcsr", slot)
    controls = builder.and_(builder.load(slot), INT32(_MXCSR_CONTROLS))
    return builder.zext(builder.xor(controls, INT32(_MXCSR_DEFAULT)), WORD)


def _write_if_unusual(builder: Any, target: Target, own: Any, mode: Any) -> None:
    """Writing stalls the pipeline, so a thread in the default mode only reads."""
    with builder.if_then(builder.icmp_unsigned("!=", own, WORD(0))):
        if target.is_arm:
            call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        elif target.is_x86:
            value = builder.trunc(builder.xor(mode, WORD(_MXCSR_DEFAULT)), INT32)
            _move_mxcsr(builder, "ldmxcsr", cgutils.alloca_once_value(builder, value))


def _move_mxcsr(builder: Any, instruction: str, slot: Any) -> None:
    address = builder.bitcast(slot, ADDRESS)
    call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), address)
