"""Define what kernels may call, and leave LLVM to run once per kernel.

``numba.njit`` optimises and emits every function, and then again inside each of
its callers. It also auto-vectorises and unrolls loops that are explicit already.
Together those cost several times the compile time and gain nothing.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, signature

from portakern._contract.shelter import stop_if_unwanted
from portakern_numba.simd import lowering
from portakern_numba.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])

BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
ADDRESS = BYTE.as_pointer()
_FOR_PAIRS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Value(NamedTuple):
    """An argument of a primitive."""

    type: Any
    ir: Any


def primitive(
    result_type: Callable[..., Any], key: Any = None, operands: Sequence[Any] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that emits LLVM IR callable from kernels.

    It is given a builder and a `Value` per argument. `result_type` maps the
    arguments' Numba types to the result's, or to None if they do not apply. To
    define an operator, give it as `key`, with the type classes of its `operands`.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            result = emit(builder, *map(Value, sig.args, args))
            return context.get_dummy_value() if result is None else result

        _register(key or emit, result_type, lower, operands)
        return emit

    return define


def inline(function: Function) -> Function:
    """Make a function callable from kernels, and inline it in each caller."""
    return _compiled(function, "alwaysinline")


def routine(function: Function) -> Function:
    """Make a function callable from kernels, with one copy of its code."""
    return _compiled(function, "noinline")


def extra(function: Function) -> Function:
    """Like `inline`, for a function of a job's extras: see `jobs`.

    For a job without them it is not even typed, and returns its first argument.
    """
    return _compiled(function, "alwaysinline", needs_extras=True)


def for_pairs(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Stand in for `original` wherever it is given the scratch of a bfloat16 kernel.

    Only the one that is called is typed, and their results may differ in type.
    """

    def register(function: Function) -> Function:
        _FOR_PAIRS[original] = function
        return function

    return register


def _compiled(
    function: Function, attribute: str, needs_extras: bool = False
) -> Function:
    def is_skipped(arg_types: Sequence[Any]) -> bool:
        return needs_extras and not any(getattr(x, "has_extras", 0) for x in arg_types)

    def result_type(*args: Any) -> Any:
        return args[0] if is_skipped(args) else specialise(*args).result_type

    @cache
    def specialise(*arg_types: Any) -> Any:
        chosen: Callable[..., Any] = function
        if any(getattr(x, "reads_bfloat16", False) for x in arg_types):
            chosen = _FOR_PAIRS.get(function, function)
        return lowering.lower_function(chosen, arg_types, attribute)

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        if is_skipped(sig.args):
            return args[0]
        return lowering.call(builder, specialise(*sig.args), args)

    _register(function, result_type, lower)
    return function


def _register(
    key: Any,
    result_type: Callable[..., Any],
    lower: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> None:
    def generic(_: Any, args: Any, keywords: Any) -> Any:
        # Plain types, or every constant argument would compile a copy.
        args = tuple(map(types.unliteral, args))
        if operands and not all(map(isinstance, args, operands)):
            return None
        result = result_type(*args)
        return None if result is None else signature(result, *args)

    template = type("Template", (AbstractTemplate,), {"key": key, "generic": generic})
    lowering.TYPINGS.register_global(key, types.Function(template))
    lowering.LOWERINGS.lower(key, *(operands or [types.VarArg(types.Any)]))(lower)


def _stand_in(built_in: Callable[..., Any], comparison: Any) -> None:
    """Numba's own ``min`` and ``max`` would each be compiled apart."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        kind = sig.return_type
        beats = context.get_function(comparison, signature(types.boolean, kind, kind))
        best, *others = (
            context.cast(builder, *each, kind)
            for each in zip(args, sig.args, strict=True)
        )
        for other in others:
            best = builder.select(beats(builder, (other, best)), other, best)
        return best

    lowering.STAND_INS[built_in] = lower
    _register(lower, lowering.common_type, lower)


_stand_in(min, operator.lt)
_stand_in(max, operator.gt)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), args
    )


def link_and_optimise(entry: Any, target: Target) -> Any:
    """Join entry points with all that they call, and optimise."""
    stop_if_unwanted()
    machine = target.machine()
    entry.triple, entry.data_layout = target.triple, str(machine.target_data)
    module, *others = map(llvm.parse_assembly, [*lowering.texts_for(entry), str(entry)])
    for other in others:
        module.link_in(other)
    module.triple = target.triple
    exported = {f.name for f in entry.functions if not f.is_declaration}
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exported:
            symbol.linkage = "internal"
    module.verify()

    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    _refuse_numba_symbols(module)
    stop_if_unwanted()
    return module


def _refuse_numba_symbols(module: Any) -> None:
    """A later process loads the code without Numba, and LLVM would abort it."""
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration and symbol.name.startswith(("numba", "NRT", "_ZN")):
            raise RuntimeError(f"the code needs {symbol.name}, from Numba's runtime")
