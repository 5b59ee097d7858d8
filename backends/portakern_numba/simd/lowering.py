"""Have Numba type a function and lower it to LLVM IR, and do nothing more.

Kernels hold no objects, raise nothing and use no NumPy. So they need none of Numba's
passes, reference counts and status codes, and few of its libraries. Without the pass
to SSA form, a variable has one type throughout its function.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import cache, cached_property, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils, cpu, imputils, lowering, typeinfer
from numba.core.bytecode import ByteCode, FunctionIdentity
from numba.core.compiler import Flags
from numba.core.funcdesc import PythonFunctionDescriptor
from numba.core.interpreter import Interpreter
from numba.core.ir import Return
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import context, mathdecl, templates

from portakern._contract.shelter import stop_if_unwanted

# What `simd` adds to the language. Other users of Numba do not see it.
TYPINGS, LOWERINGS = templates.Registry(), imputils.Registry()
STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {}  # for built-in functions

# All functions share a module, so that their declarations and metadata need no linking.
_module = ir.Module()
_definitions: dict[str, str] = {}
_callees: dict[str, list[str]] = defaultdict(list)
_helpers: dict[Any, None] = {}  # Numba's own libraries that any function calls


class Lowered(NamedTuple):
    """A function for one list of argument types."""

    name: str
    kind: Any  # in LLVM
    result_type: Any  # in Numba
    pack: Callable[[Any, Sequence[Any]], Sequence[Any]]


class _Typing(context.BaseContext):  # type: ignore[misc]
    """Numba asks the same questions again and again, so this remembers the answers."""

    def init(self) -> None:
        self.resolve_getattr = cache(super().resolve_getattr)
        self._resolve_call = cache(partial(super().resolve_function_type, kws={}))

    def load_additional_registries(self) -> None:
        self.install_registry(mathdecl.registry)
        self.install_registry(TYPINGS)

    def install_registry(self, registry: Any) -> None:
        super().install_registry(_without_methods(registry))

    def resolve_value_type(self, value: Any) -> Any:
        known = callable(value) and self._lookup_global(STAND_INS.get(value, value))
        return known or super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if keywords:
            return super().resolve_function_type(function, args, keywords)
        if function is operator.getitem and _is_member(*args):
            return templates.signature(args[0][args[1].literal_value], *args)
        return self._resolve_call(function, tuple(args))


@cache
def _without_methods(registry: Any) -> Any:
    """Installing one overloaded method of a built-in type would load all of Numba."""
    if registry is not templates.builtin_registry:
        return registry
    view, overload = copy(registry), templates._OverloadAttributeTemplate
    view.attributes = [x for x in view.attributes if not issubclass(x, overload)]
    return view


def _is_member(container: Any, index: Any) -> bool:
    """Numba would compile a function apart for each such subscript."""
    is_constant = isinstance(index, types.IntegerLiteral)
    return is_constant and isinstance(container, types.BaseTuple)


class _Inferer(typeinfer.TypeInferer):  # type: ignore[misc]
    def lock_type(self, name: str, kind: Any, loc: Any, **options: Any) -> None:
        """Let a variable that starts as a global constant take other values."""
        if name.startswith(("arg.", "$")):  # an argument, or a temporary
            super().lock_type(name, kind, loc, **options)
        else:
            self.add_type(name, kind, loc)


class _NoExceptions(callconv.CPUCallConv):  # type: ignore[misc]
    """Where Numba's code would raise, as for a range with no step, it just returns."""

    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        builder.ret(builder.function.ftype.return_type(None))

    return_status_propagate = return_user_exc


class _Target(cpu.CPUContext):  # type: ignore[misc]
    call_conv = cached_property(_NoExceptions)

    def init(self) -> None:
        super().init()
        self.error_model = callconv.create_error_model("numpy", self)
        self.get_function = cache(self._find)

    def load_additional_registries(self) -> None:
        for name in ("builtins", "iterators", "numbers", "rangeobj", "tupleobj"):
            import_module(f"numba.cpython.{name}")
        self.install_registry(import_module("numba.cpython.mathimpl").registry)
        self.install_registry(LOWERINGS)

    def _find(self, function: Any, sig: Any, **options: Any) -> Any:
        try:
            return super().get_function(function, sig, **options)
        except NotImplementedError:
            # Numba compiles some built-in functions apart, and more with each release.
            # That works, but loads the rest of Numba.
            found = cpu_target.target_context.get_function(function, sig)
            found._context = self
            return found

    def add_linking_libs(self, libraries: Any) -> None:
        _helpers.update(dict.fromkeys(libraries))


_typing = _Typing()
_target = _Target(_typing)
common_type = _typing.unify_types


@cache
def _operator(function: Any, sig: Any) -> Any:
    kind = _typing.resolve_value_type(function)
    return _target.get_function(kind, kind.get_call_type(_typing, sig.args, {}))


class _Lower(lowering.Lower):  # type: ignore[misc]
    def lower_into(self, function: Any, unpack: Callable[..., Any]) -> None:
        self.function = function
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.fnargs = unpack(self.builder, function.args)
        self.builder.position_at_end(self.lower_function_body())
        self.builder.branch(self.blkmap[self.firstblk])

    def lower_block(self, block: Any) -> None:
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, Return):
                self.builder.ret(self.loadvar(statement.value.name))
            else:
                self.lower_inst(statement)

    def lower_binop(self, result_type: Any, expression: Any, function: Any) -> Any:
        sig = self.fndesc.calltypes[expression]
        return self._apply(function, sig, result_type, expression.lhs, expression.rhs)

    def lower_getitem(
        self, result_type: Any, _: Any, container: Any, index: Any, sig: Any
    ) -> Any:
        if not _is_member(*sig.args):
            return self._apply(operator.getitem, sig, result_type, container, index)
        place = sig.args[1].literal_value % len(sig.args[0])
        member = self.builder.extract_value(self.loadvar(container.name), place)
        return _target.cast(self.builder, member, sig.return_type, result_type)

    def _apply(self, function: Any, sig: Any, result_type: Any, *operands: Any) -> Any:
        """Numba would first type it again, and look for forms with constants."""
        values = list(map(self._cast_var, operands, sig.args))
        result = _operator(function, sig)(self.builder, values)
        return _target.cast(self.builder, result, sig.return_type, result_type)

    def alloca(self, name: str, kind: Any) -> Any:
        return cgutils.alloca_once(self.builder, _target.get_value_type(kind))


@cache
def _translate(function: Any) -> Any:
    identity = FunctionIdentity.from_function(function)
    return Interpreter(identity).interpret(ByteCode(identity))


def _describe(code: Any, arg_types: tuple[Any, ...]) -> Any:
    """Infer the type of each variable and call."""
    quiet = SimpleNamespace(catch_warnings=lambda **_: nullcontext())
    inferer = _Inferer(_typing, code, quiet)
    with _typing.callstack.register(_target.target, inferer, code.func_id, arg_types):
        for index, name in enumerate(code.arg_names):
            inferer.seed_argument(name, index, arg_types[index])
        inferer.build_constraint()
        inferer.propagate()
        inferred = inferer.unify()
    name = f"{code.func_id.func_name}.{len(_definitions)}"
    return PythonFunctionDescriptor.from_specialized_function(
        code, *inferred, lambda *_, **__: name, inline=False, noalias=False, abi_tags=()
    )


def _as_given(_: Any, args: Sequence[Any]) -> Sequence[Any]:
    return args


def lower_function(function: Any, arg_types: Sequence[Any], attribute: str) -> Lowered:
    stop_if_unwanted()
    _target.refresh()
    code, pack, unpack = _translate(function), _as_given, _as_given
    if len(arg_types) != code.arg_count:
        raise TypeError(f"{function.__name__} takes {code.arg_count} arguments")
    parameters = list(map(_target.get_value_type, arg_types))
    if attribute == "noinline":
        # Taken apart, a tuple loses the members that are constant or unused.
        packer = _target.get_arg_packer(arg_types)
        pack, unpack = packer.as_arguments, packer.from_arguments
        parameters = packer.argument_types
    with ConfigStack().enter(Flags()):
        described = _describe(code, tuple(arg_types))
        kind = ir.FunctionType(_target.get_value_type(described.restype), parameters)
        defined = ir.Function(_module, kind, described.mangled_name)
        defined.attributes.add(attribute)
        library = SimpleNamespace(create_ir_module=lambda _: _module)
        _definitions[defined.name] = ""  # What fails half way is never linked.
        _Lower(_target, library, described, code).lower_into(defined, unpack)
    _definitions[defined.name] = str(defined)
    defined.blocks.clear()
    return Lowered(defined.name, kind, described.restype, pack)


def call(builder: Any, callee: Lowered, args: Sequence[Any]) -> Any:
    """Emit a call of a result of `lower_function`, in any module."""
    if builder.module is _module:
        _callees[builder.function.name].append(callee.name)
    function = cgutils.get_or_insert_function(builder.module, callee.kind, callee.name)
    return builder.call(function, callee.pack(builder, args))


def texts_for(caller: Any) -> list[str]:
    """Return the IR of modules that define all that this one calls."""
    pending, needed = [x for x in caller.globals if x in _definitions], {}
    while pending:
        if (name := pending.pop()) not in needed:
            needed[name] = _definitions[name]
            pending += _callees[name]
    shared = [x for name, x in _module.globals.items() if name not in _definitions]
    # It decides the alignments that the text leaves out.
    layout = f'target datalayout = "{caller.data_layout}"'
    ours = "\n".join(map(str, [layout, *shared, *needed.values(), *_module.metadata]))
    return [ours, *(str(library._get_module_for_linking()) for library in _helpers)]
