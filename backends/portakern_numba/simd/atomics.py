"""What threads need to share work: atomic words and yielding."""

from typing import Any

from llvmlite import ir
from numba import types

from portakern_numba.simd.compiler import INT32, WORD, Value, call_llvm, primitive
from portakern_numba.target import TARGET

_ORDER = "seq_cst"


def _word(builder: Any, address: Value, index: Value) -> Any:
    return builder.gep(builder.inttoptr(address.ir, WORD.as_pointer()), [index.ir])


@primitive(lambda *_: types.int64)
def read(builder: Any, address: Value, index: Value) -> Any:
    return builder.load_atomic(_word(builder, address, index), _ORDER, 8)


@primitive(lambda *_: types.none)
def write(builder: Any, address: Value, index: Value, value: Value) -> None:
    builder.store_atomic(value.ir, _word(builder, address, index), _ORDER, 8)


@primitive(lambda *_: types.int64)
def fetch_and_add(builder: Any, address: Value, index: Value, amount: Value) -> Any:
    return builder.atomic_rmw("add", _word(builder, address, index), amount.ir, _ORDER)


@primitive(lambda *_: types.boolean)
def write_if_zero(builder: Any, address: Value, index: Value, value: Value) -> Any:
    swap = builder.cmpxchg(_word(builder, address, index), WORD(0), value.ir, _ORDER)
    return builder.extract_value(swap, 1)


@primitive(lambda: types.none)
def pause(builder: Any) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if TARGET.is_x86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        builder.fence(_ORDER)  # Every CPU has it, and it slows the loop too.


@primitive(lambda: types.none)
def yield_cpu(builder: Any) -> None:
    name = "SwitchToThread" if "windows" in TARGET.triple else "sched_yield"
    call_llvm(builder, name, INT32)
