"""Give a kernel its entry points.

``unpack(job, scratch, tasks, block)`` copies the Python records into the zeroed words
at the address `block`, and returns the bytes of scratch that a thread needs. Doing that
in Python would take longer than a small call's arithmetic.

``run_task(block, scratch_memory, task)`` is a C function for `kernels.sharing`.

``run_alone(job, scratch, tasks)`` does both, for a launch too short to share or to
release the GIL for. ``run_shared(job, scratch, tasks, board, helpers)`` leads a short
launch, without the GIL, for helpers that are already watching the board.

All but ``run_task`` are built-in functions. Their links are None, the address of
`kernels.sharing.lead`, and the type and text of the error for too much scratch.
"""

import importlib
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from portakern_numba import jobs
from portakern_numba.simd.compiler import (
    ADDRESS,
    BYTE,
    INT32,
    WORD,
    call_llvm,
    link_and_optimise,
)
from portakern_numba.simd.fields import (
    ABSENT,
    RANK,
    TENSOR,
    WORDS,
    FieldsType,
    job_type,
    scratch_type,
    word_count,
)
from portakern_numba.simd.float_mode import emit_enter, emit_leave
from portakern_numba.simd.lowering import call, lower_function
from portakern_numba.simd.vector import FLOATS
from portakern_numba.target import TARGET, Target

_OBJECTS = ADDRESS.as_pointer()
# More than any machine holds, yet a block's worth of such arrays sums within a word.
_LONGEST_SCRATCH = 2**48


def build_module(
    name: str, acc_dtype: str, stored: str, target: Target, extras: bool = False
) -> Any:
    """Return the optimised LLVM module of a kernel, such as ``"rope.rotate"``."""
    module_name, function_name = name.split(".")
    source = importlib.import_module(f"portakern_numba.kernels.{module_name}")
    kernel = getattr(source, function_name)
    hints = typing.get_type_hints(kernel)
    job, scratch = (
        job_type(hints["job"], acc_dtype, extras),
        scratch_type(hints["scratch"], acc_dtype, stored),
    )
    words = jobs.CONTROL_WORDS + word_count(job) + word_count(scratch)
    if words > jobs.BLOCK_WORDS:
        raise ValueError(f"the records of {name} do not fit in BLOCK_WORDS")
    with global_compiler_lock:
        lowered = lower_function(kernel, (job, scratch, types.int64), "noinline")
        entry = ir.Module(name)
        run_task = _emit_run_task(entry, job, scratch, lowered)
        fill_block = _emit_fill_block(entry, job, scratch, run_task)
        _emit_unpack(entry, fill_block)
        _emit_run_alone(entry, fill_block, words, run_task, target)
        _emit_run_shared(entry, fill_block, words)
        return link_and_optimise(entry, target)


def build_plain(module_name: str) -> Any:
    """Return the LLVM module that exports a kernel module's functions of words."""
    source = importlib.import_module(f"portakern_numba.kernels.{module_name}")
    entry = ir.Module(module_name)
    with global_compiler_lock:
        for function in (getattr(source, name) for name in source.__all__):
            count = function.__code__.co_argcount
            lowered = lower_function(function, [types.int64] * count, "alwaysinline")
            builder, arguments = _begin(entry, function.__name__, *[WORD] * count)
            builder.ret(call(builder, lowered, arguments))
        return link_and_optimise(entry, TARGET)


def _begin(module: Any, name: str, *arg_types: Any) -> tuple[Any, Any]:
    function = ir.Function(module, ir.FunctionType(WORD, arg_types), name)
    return ir.IRBuilder(function.append_basic_block()), function.args


def _word(builder: Any, words: Any, index: int) -> Any:
    return builder.gep(words, [WORD(index)])


def _item(builder: Any, record: Any, index: int) -> Any:
    items = builder.bitcast(builder.gep(record, [WORD(jobs.TUPLE_ITEMS)]), _OBJECTS)
    return builder.load(_word(builder, items, index))


def _integer(builder: Any, value: Any) -> Any:
    return call_llvm(builder, "PyLong_AsLongLong", WORD, value)


def _emit_fill_block(
    module: Any, job: FieldsType, scratch: FieldsType, run_task: Any
) -> Any:
    builder, (block, links, arguments) = _begin(
        module, "fill_block", WORDS, ADDRESS, _OBJECTS
    )
    builder.function.attributes.add("noinline")
    record, lengths, tasks = (
        builder.load(_word(builder, arguments, index)) for index in range(3)
    )
    none = _item(builder, links, 0)
    builder.store(_integer(builder, tasks), _word(builder, block, jobs.TASKS))
    _unpack_value(builder, job, record, _word(builder, block, jobs.CONTROL_WORDS), none)

    offsets = _word(builder, block, jobs.CONTROL_WORDS + word_count(job))
    size = WORD(0)
    for index, (kind, word) in enumerate(_scratch_arrays(scratch)):
        builder.store(size, _word(builder, offsets, word))
        length = _integer(builder, _item(builder, lengths, index))
        # As unsigned, this includes -1, which a length beyond 64 bits has become.
        too_long = builder.icmp_unsigned(">", length, WORD(_LONGEST_SCRATCH))
        with builder.if_then(too_long, likely=False):
            _raise_memory_error(builder, links)
        size = builder.add(size, builder.mul(length, WORD(jobs.ITEMSIZE[kind.stored])))
        size = _round_up(builder, size, jobs.SCRATCH_ALIGNMENT)
    builder.store(size, _word(builder, block, jobs.SCRATCH_BYTES))
    builder.store(
        builder.ptrtoint(run_task, WORD), _word(builder, block, jobs.RUN_TASK)
    )
    builder.ret(size)
    return builder.function


def _raise_memory_error(builder: Any, links: Any) -> None:
    kind, text = (_item(builder, links, index) for index in (2, 3))
    call_llvm(builder, "PyErr_SetObject", ir.VoidType(), kind, text)
    builder.ret(WORD(0))


def _scratch_arrays(scratch: FieldsType) -> list[tuple[Any, int]]:
    _cancel_flag, *arrays = scratch.layout()
    return [(kind, word) for _, kind, word in arrays]


def _unpack_value(builder: Any, kind: Any, value: Any, words: Any, none: Any) -> None:
    """The block starts as zeros, which is also what None becomes."""
    with builder.if_then(builder.icmp_unsigned("!=", value, none)):
        if kind == TENSOR:
            builder.call(_array_unpacker(builder.module), [value, words])
        elif isinstance(kind, FieldsType):
            for index, (_, field, offset) in enumerate(kind.layout()):
                if field != ABSENT:
                    item, at = (
                        _item(builder, value, index),
                        _word(builder, words, offset),
                    )
                    _unpack_value(builder, field, item, at, none)
        elif isinstance(kind, types.Float):
            double = call_llvm(builder, "PyFloat_AsDouble", FLOATS["float64"], value)
            builder.store(builder.bitcast(double, WORD), words)
        else:
            builder.store(_integer(builder, value), words)


def _array_unpacker(module: Any) -> Any:
    """A copy for each of a job's arrays would be an eighth of a kernel's code."""
    if "unpack_array" not in module.globals:
        builder, arguments = _begin(module, "unpack_array", ADDRESS, WORDS)
        builder.function.attributes.add("noinline")
        _unpack_array(builder, *arguments)
        builder.ret(WORD(0))
    return module.globals["unpack_array"]


def _unpack_array(builder: Any, array: Any, words: Any) -> None:
    def member(struct: Any, offset: int, kind: Any) -> Any:
        address = builder.gep(struct, [WORD(offset)])
        return builder.load(builder.bitcast(address, kind.as_pointer()))

    fields = {
        name: _word(builder, words, offset) for name, _, offset in TENSOR.layout()
    }
    descr = member(array, jobs.ARRAY_DTYPE, ADDRESS)
    builder.store(member(array, jobs.ARRAY_DATA, WORD), fields["address"])
    builder.store(
        builder.zext(member(descr, jobs.DTYPE_CHAR, BYTE), WORD), fields["dtype"]
    )
    builder.store(member(descr, jobs.DTYPE_ITEMSIZE, WORD), fields["itemsize"])
    shape, strides = (
        member(array, jobs.ARRAY_SHAPE, WORDS),
        member(array, jobs.ARRAY_STRIDES, WORDS),
    )
    rank = builder.zext(member(array, jobs.ARRAY_RANK, INT32), WORD)
    rank = builder.select(builder.icmp_signed("<", rank, WORD(RANK)), rank, WORD(RANK))
    with cgutils.for_range(builder, rank) as loop:
        size, stride = (
            builder.load(builder.gep(x, [loop.index])) for x in (shape, strides)
        )
        stride = builder.select(
            builder.icmp_signed("==", size, WORD(1)), WORD(0), stride
        )
        builder.store(size, builder.gep(fields["shape"], [loop.index]))
        builder.store(stride, builder.gep(fields["strides"], [loop.index]))
        builder.store(size, fields["width"])
        builder.store(stride, fields["step"])


def _emit_run_task(
    module: Any, job: FieldsType, scratch: FieldsType, lowered: Any
) -> Any:
    builder, (block, memory, task) = _begin(module, "run_task", WORDS, WORD, WORD)
    builder.function.attributes.add("noinline")  # The job is constant only in here.
    fields = _word(builder, block, jobs.CONTROL_WORDS)
    pointers = builder.alloca(WORD, word_count(scratch))
    builder.store(
        builder.ptrtoint(_word(builder, block, jobs.CANCELLED), WORD), pointers
    )
    for _, word in _scratch_arrays(scratch):
        offset = builder.load(_word(builder, fields, word_count(job) + word))
        builder.store(builder.add(memory, offset), _word(builder, pointers, word))
    call(builder, lowered, [fields, pointers, task])
    builder.ret(WORD(0))
    return builder.function


def _filled(builder: Any, fill_block: Any, block: Any) -> Any:
    """Fill a block from a built-in's arguments, and raise if one is unfit."""
    links, arguments, _ = builder.function.args
    size = builder.call(fill_block, [block, links, arguments])
    error = call_llvm(builder, "PyErr_Occurred", ADDRESS)
    with builder.if_then(cgutils.is_not_null(builder, error)):
        builder.ret(WORD(0))
    return size


def _emit_unpack(module: Any, fill_block: Any) -> None:
    builder, (_, arguments, _) = _begin(module, "unpack", ADDRESS, _OBJECTS, WORD)
    address = _integer(builder, builder.load(_word(builder, arguments, 3)))
    size = _filled(builder, fill_block, builder.inttoptr(address, WORDS))
    builder.ret(call_llvm(builder, "PyLong_FromLongLong", WORD, size))


@contextmanager
def _launching(builder: Any, fill_block: Any, words: int) -> Iterator[tuple[Any, Any]]:
    """Emit a built-in around code that is given a filled block and scratch memory."""
    block = builder.alloca(WORD, words)
    block.align = jobs.CACHE_LINE
    cgutils.memset(builder, block, WORD(8 * words), 0)
    size = builder.add(_filled(builder, fill_block, block), WORD(jobs.CACHE_LINE))
    memory = call_llvm(builder, "malloc", ADDRESS, size)
    with builder.if_then(cgutils.is_null(builder, memory)):
        _raise_memory_error(builder, builder.function.args[0])
    yield block, _round_up(builder, builder.ptrtoint(memory, WORD), jobs.CACHE_LINE)
    call_llvm(builder, "free", ir.VoidType(), memory)
    none = _item(builder, builder.function.args[0], 0)
    call_llvm(builder, "Py_IncRef", ir.VoidType(), none)
    builder.ret(builder.ptrtoint(none, WORD))


def _emit_run_alone(
    module: Any, fill_block: Any, words: int, run_task: Any, target: Target
) -> None:
    builder, _ = _begin(module, "run_alone", ADDRESS, _OBJECTS, WORD)
    with _launching(builder, fill_block, words) as (block, memory):
        tasks = builder.load(_word(builder, block, jobs.TASKS))
        mode = emit_enter(builder, target)
        with cgutils.for_range(builder, tasks) as loop:
            builder.call(run_task, [block, memory, loop.index])
        emit_leave(builder, target, mode)


def _emit_run_shared(module: Any, fill_block: Any, words: int) -> None:
    builder, (links, arguments, _) = _begin(
        module, "run_shared", ADDRESS, _OBJECTS, WORD
    )
    kind = ir.FunctionType(WORD, [WORDS, WORD, WORD, WORD]).as_pointer()
    lead = builder.inttoptr(_integer(builder, _item(builder, links, 1)), kind)
    team = [
        _integer(builder, builder.load(_word(builder, arguments, i))) for i in (3, 4)
    ]
    with _launching(builder, fill_block, words) as (block, memory):
        thread = call_llvm(builder, "PyEval_SaveThread", ADDRESS)
        builder.call(lead, [block, memory, *team])
        call_llvm(builder, "PyEval_RestoreThread", ir.VoidType(), thread)


def _round_up(builder: Any, value: Any, step: int) -> Any:
    return builder.add(value, builder.and_(builder.neg(value), WORD(step - 1)))
