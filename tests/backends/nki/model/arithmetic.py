"""The instructions of ``nki.isa`` that work element by element, or reduce rows."""

import numpy as np

from . import machine, operators
from .enums import Command, Engine
from .errors import Rule, require
from .operands import (
    avoid,
    check,
    check_apart,
    check_column,
    check_engine,
    check_enum,
    check_paired,
    check_partitions,
    check_two_inputs,
    instruction,
    is_broadcast,
    reach,
    read,
    read_raw,
    scalar,
    width,
    write,
    write_raw,
)
from .operators import Operator, apply, lookup
from .tensors import FLOATS, INTEGERS, Buffer

_FMIN = np.finfo(np.float32).min
_RESETTING = Command.reset, Command.reset_reduce
_REDUCING = Command.reduce, Command.reset_reduce, Command.load_reduce
_IDENTITIES = {
    Operator.add: 0,
    Operator.multiply: 1,
    Operator.maximum: -np.inf,
    Operator.minimum: np.inf,
}


@instruction
def tensor_tensor(dst, data1, data2, op, engine=Engine.unknown):
    tiles = dst, data1, data2
    check(*tiles, rank=4, buffers=reach(engine, Engine.vector, Engine.gpsimd))
    if engine is Engine.gpsimd:
        raise NotImplementedError("the model has no integer arithmetic")
    check_paired(*tiles)
    check_two_inputs(data1, data2)
    if op not in operators.BITWISE:
        write(dst, apply(op, read(data1), read(data2)))
        return
    _check_bits(*tiles)
    left, right = (read_raw(data).reshape(dst.shape) for data in (data1, data2))
    write_raw(dst, operators.BITWISE[op](left, right))


def _check_bits(dst, *inputs):
    integers = dst.dtype in INTEGERS and all(x.dtype == dst.dtype for x in inputs)
    require(integers, Rule.OPERANDS, "bit operators take one integer dtype")
    unusual = (x.buffer is Buffer.PSUM or is_broadcast(x) for x in (dst, *inputs))
    avoid(any(unusual), "a bit operator on PSUM or on a broadcast view")


@instruction
def tensor_scalar(
    dst,
    data,
    op0,
    operand0,
    reverse0=False,
    op1=None,
    operand1=None,
    reverse1=False,
    engine=Engine.unknown,
):
    buffers = reach(engine, Engine.vector, Engine.scalar, Engine.gpsimd)
    check(dst, data, rank=4, buffers=buffers)
    check_paired(dst, data)
    paired = (op1 is None) == (operand1 is None)
    require(paired, Rule.OPERANDS, "op1 and operand1 are given together")
    if op0 is Operator.rsqrt or engine is Engine.gpsimd:
        alone = operand0 in (0, None) and op1 is None
        alone &= op0 is Operator.rsqrt and engine is Engine.gpsimd
        require(alone, Rule.OPERANDS, "rsqrt runs alone, and only it on GpSimd")
        write(dst, 1 / np.sqrt(read(data)))
        return
    if engine is Engine.scalar:
        affine = [op0, op1] in (
            [Operator.multiply, Operator.add],
            [Operator.multiply, None],
            [Operator.add, None],
        )
        require(affine, Rule.OPERANDS, "the Scalar engine only multiplies and adds")
    values = apply(op0, read(data), scalar(operand0, dst, buffers), reverse0)
    if op1 is not None:
        values = apply(op1, values, scalar(operand1, dst, buffers), reverse1)
    write(dst, values)


@instruction
def tensor_scalar_reduce(
    dst,
    data,
    op0,
    operand0,
    reduce_op,
    reduce_res=None,
    reverse0=False,
    reduce_cmd=Command.reset_reduce,
    reduce_init=None,
    reduce_res_negate=False,
):
    check(dst, data, rank=3)
    check_paired(dst, data)
    require(not reverse0, Rule.OPERANDS, "reverse0 is not supported yet")
    values = apply(op0, read(data), scalar(operand0, dst))
    write(dst, values)
    start = None if reduce_init is None else scalar(reduce_init, dst)
    sign = -1 if reduce_res_negate else 1
    _reduce_on_vector(dst, values, reduce_op, reduce_cmd, reduce_res, start, sign)


@instruction
def scalar_tensor_tensor(
    dst,
    data,
    op0,
    operand0,
    op1,
    operand1,
    reverse0=False,
    reverse1=False,
    reduce_cmd=Command.reset_reduce,
    reduce_op=None,
    reduce_res=None,
):
    check(dst, data, operand1, rank=3)
    check_paired(dst, data, operand1)
    check_two_inputs(data, operand1)
    values = apply(op0, read(data), scalar(operand0, dst), reverse0)
    values = apply(op1, values, read(operand1), reverse1)
    write(dst, values)
    if reduce_op is None and reduce_res is None:
        machine.core.vector_reduction = None
        return
    require(reduce_op is Operator.add, Rule.OPERANDS, "a row sum needs nl.add")
    _reduce_on_vector(dst, values, reduce_op, reduce_cmd, reduce_res)


def _reduce_on_vector(dst, values, op, command, result, start=None, sign=1):
    """Drive the Vector engine's accumulator, which its instructions share."""
    check_enum(command, Command)
    loading = command is Command.load_reduce
    require(
        loading == (start is not None),
        Rule.OPERANDS,
        "reduce_init goes with load_reduce",
    )
    core, function = machine.core, lookup(op, operators.REDUCTIONS)
    held, reduction = (
        core.vector_accumulator[: dst.shape[0]],
        (op, dst._start, dst.shape[0]),
    )
    if loading or command in _RESETTING:
        held[:, None] = start if loading else _IDENTITIES[op]
        core.vector_reduction = reduction
    known = core.vector_reduction == reduction or (
        command is Command.idle and result is None
    )
    require(known, Rule.UNWRITTEN, "using an accumulator that was never reset")
    if command in _REDUCING:
        row = function.reduce(values, 1)
        held[:] = row if command is Command.reset_reduce else function(held, row)
    if result is not None:
        check_column(result, dst)
        write(result, held * sign)


@instruction
def tensor_reduce(dst, op, data, axis, negate=False, keepdims=False):
    """`keepdims` changes nothing, since `dst` has its shape already."""
    check(dst, data, rank=5)
    check_partitions(dst, data)
    check_apart(dst, data)
    axes = tuple(axis) if type(axis) in (tuple, list) else (axis,)
    trailing = axes == tuple(range(data.ndim - len(axes), data.ndim)) and 0 not in axes
    require(trailing, Rule.OPERANDS, "only trailing free axes reduce")
    values = read(data).reshape(data.shape)
    values = lookup(op, operators.REDUCTIONS).reduce(values, axes)
    require(values.size == dst.size, Rule.OPERANDS, "unequal free sizes")
    write(dst, -values if negate else values)


@instruction
def reciprocal(dst, data):
    check(dst, data, rank=5)
    check_paired(dst, data)
    write(dst, 1 / read(data))


@instruction
def activation(
    dst,
    op,
    data,
    bias=None,
    scale=1.0,
    reduce_op=None,
    reduce_res=None,
    reduce_cmd=Command.idle,
    engine=Engine.scalar,
):
    check_enum(reduce_cmd, Command)
    check_engine(engine, Engine.scalar)
    require(reduce_cmd is not Command.load_reduce, Rule.OPERANDS, "nothing to load")
    check(dst, data, rank=4)
    check_paired(dst, data)
    values = read(data) * scalar(scale, dst)
    if bias is not None:
        values += scalar(bias, dst)
    values = operators.activate(op, values)
    write(dst, values)

    core, rows = machine.core, slice(dst._start, dst._start + dst.shape[0])
    if reduce_cmd in _RESETTING:
        core.accumulator[rows], core.accumulator_written[rows] = 0, True
    if reduce_cmd in _REDUCING:
        require(reduce_op is Operator.add, Rule.OPERANDS, "a row sum needs nl.add")
        summed = read(dst) if core.machine.sums_after_cast else values
        core.accumulator[rows] += summed.sum(1)
    if reduce_res is not None:
        check_column(reduce_res, dst)
        written = core.accumulator_written[rows].all()
        require(written, Rule.UNWRITTEN, "reading an accumulator that was never reset")
        write(reduce_res, core.accumulator[rows])


@instruction
def range_select(
    dst,
    on_true_tile,
    comp_op0,
    comp_op1,
    bound0,
    bound1,
    reduce_cmd=Command.reset_reduce,
    reduce_res=None,
    reduce_op=Operator.maximum,
    range_start=0,
    on_false_value=float(_FMIN),
):
    present = machine.machine.generation >= 3
    require(present, Rule.OPERANDS, "range_select needs Trn2 or later")
    require(reduce_op is Operator.maximum, Rule.OPERANDS, "it reduces only by maximum")
    check(dst, on_true_tile, rank=3)
    check_paired(dst, on_true_tile)
    require(on_true_tile.dtype in FLOATS, Rule.TYPES, "range_select takes floats")
    require(np.float32(on_false_value) == _FMIN, Rule.RANGES, "the fill must be FMIN")
    stop = range_start + width(dst)
    require(range_start >= 0 and stop <= 2**24, Rule.RANGES, "positions beyond 2^24")
    positions, kept = np.arange(range_start, stop, dtype=np.float32), True
    for op, bound in (comp_op0, bound0), (comp_op1, bound1):
        check_column(bound, dst)
        kept &= lookup(op, operators.RANGE_COMPARISONS)(positions, read(bound))
    values = np.where(kept, read(on_true_tile), _FMIN)
    write(dst, values)
    _reduce_on_vector(dst, values, reduce_op, reduce_cmd, reduce_res)
