"""Use Numba to type and lower functions, and leave LLVM to run once per kernel.

``numba.njit`` optimises and emits every function, and then again inside each of
its callers. It also auto-vectorises and unrolls loops that are explicit already.
Together those cost several times the compile time and gain nothing.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from portakern._contract.shelter import stop_if_unwanted
from portakern_numba.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])

BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
ADDRESS = BYTE.as_pointer()
_NEEDLESS = (
    *("inline_closure_likes", "inline_inlinables", "inline_overloads", "with_lifting"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "annotate_types"),
)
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
        return args[0] if is_skipped(args) else specialise(*args).signature.return_type

    @cache
    def specialise(*arg_types: Any) -> Any:
        chosen: Callable[..., Any] = function
        if any(getattr(x, "reads_bfloat16", False) for x in arg_types):
            chosen = _FOR_PAIRS.get(function, function)
        return lower_function(chosen, arg_types, attribute)

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        if is_skipped(sig.args):
            return args[0]
        result = specialise(*sig.args)
        context.add_linking_libs([result.library])
        return call(builder, result, args)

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
    infer_global(key, types.Function(template))
    lower_builtin(key, *(operands or [types.VarArg(types.Any)]))(lower)


class _Unoptimised(CodeLibrary):  # type: ignore[misc]
    """Holds a function's IR just as Numba lowers it."""

    def __init__(self, name: str, attribute: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.attribute = attribute
        self.callees: list[Any] = []
        self.text = ""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and function.linkage in ("", "external"):
                function.attributes.add(self.attribute)
        self.text = cgutils.normalize_ir_text(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        self._finalized = True

    def get_llvm_str(self) -> str:
        return self.text

    def get_function(self, name: str) -> Any:
        raise NotImplementedError("the function is not linked yet")

    def get_asm_str(self) -> str:
        raise NotImplementedError("the function is not linked yet")


class _Compiler(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's pipeline, less the passes for what kernels never use."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [x for x in pipeline.passes if x[0].name() not in _NEEDLESS]
        pipeline.finalize()
        return [pipeline]


def lower_function(function: Any, arg_types: Sequence[Any], attribute: str) -> Any:
    stop_if_unwanted()
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites = True
    flags.nrt = False
    flags.error_model = "numpy"  # Kernels cannot raise.
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Unoptimised(function.__name__, attribute)
    return compiler.compile_extra(
        *contexts, function, tuple(arg_types), None, flags, {}, library, _Compiler
    )


def call(builder: Any, lowered: Any, args: Sequence[Any]) -> Any:
    """Emit a call of a result of `lower_function`."""
    return cpu_target.target_context.call_internal_no_propagate(
        builder, lowered.fndesc, lowered.signature, args
    )[1]


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), args
    )


def link_and_optimise(entry: Any, libraries: list[Any], target: Target) -> Any:
    """Join entry points with `libraries` and their callees, and optimise."""
    stop_if_unwanted()
    module = llvm.parse_assembly(str(entry))
    exported = {f.name for f in module.functions if not f.is_declaration}
    pending, linked = list(libraries), set()
    while pending:
        library = pending.pop()
        if library not in linked:
            linked.add(library)
            module.link_in(_module_of(library))
            pending.extend(getattr(library, "callees", ()))
    machine = target.machine()
    module.triple, module.data_layout = target.triple, str(machine.target_data)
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


def _module_of(library: Any) -> Any:
    if isinstance(library, _Unoptimised):
        return llvm.parse_assembly(library.text)
    # One of Numba's own helpers, such as min.
    return llvm.parse_assembly(str(library._get_module_for_linking()))
