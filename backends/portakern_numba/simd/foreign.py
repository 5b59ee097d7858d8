"""Call C from kernel code. Every argument and result is a 64-bit word."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from portakern_numba.simd.compiler import WORD, Value, call_llvm, primitive


def c_function(name: str) -> Callable[..., int]:
    """Return the primitive that calls a function listed in `loading`."""
    return primitive(lambda *_: types.int64)(
        lambda builder, *args: call_llvm(builder, name, WORD, *(a.ir for a in args))
    )


@primitive(lambda *_: types.int64)
def call_address(builder: Any, function: Value, *args: Value) -> Any:
    kind = ir.FunctionType(WORD, [WORD] * len(args))
    callee = builder.inttoptr(function.ir, kind.as_pointer())
    return builder.call(callee, [a.ir for a in args])


@primitive(lambda _: types.int64)
def stack_words(builder: Any, count: Value) -> Any:
    """Return the address of words that last until the function returns."""
    return builder.ptrtoint(builder.alloca(WORD, count.ir), WORD)
