"""``nki.isa``: the instructions that the kernels use, with the options they use."""

import enum

import numpy as np

from . import machine as _machine
from . import operands as _operands
from . import operators as _operators
from .errors import Rule, require
from .operands import (
    PSUM,
    SBUF,
    check,
    check_apart,
    check_column,
    check_paired,
    check_partitions,
    instruction,
    read,
    read_raw,
    scalar,
    width,
    write,
    write_raw,
)
from .operators import Operator, apply, lookup, narrow
from .searches import max8 as max8
from .searches import nc_find_index8 as nc_find_index8
from .searches import nc_match_replace8 as nc_match_replace8
from .searches import nc_n_gather as nc_n_gather
from .tensors import FLOATS, HBM, INTEGERS, MATMUL, ON_CHIP, Gather

engine = enum.Enum("engine", "unknown tensor vector gpsimd")
reduce_cmd = _Command = enum.Enum("reduce_cmd", "idle reset reduce reset_reduce")
oob_mode = _OobMode = enum.Enum("oob_mode", "error skip")
nc_version = enum.Enum("nc_version", {"gen2": 2, "gen3": 3, "gen4": 4})
_Engine = engine
_FMIN = np.finfo(np.float32).min


def get_nc_version():
    return nc_version(_machine.machine.generation)


def _check_enum(value, kind):
    require(type(value) is kind, Rule.OPERANDS, f"expected a {kind.__name__}")


def _check_engine(chosen, *able):
    known = chosen is _Engine.unknown or chosen in able
    require(known, Rule.OPERANDS, f"{chosen} cannot run this instruction")


def _converted(values, dtype):
    if values.dtype == _operators.NUMPY_DTYPES[dtype]:
        return values
    return narrow(values.astype(np.float32), dtype)


@instruction
def dma_copy(dst, src, oob_mode=oob_mode.error):
    _check_enum(oob_mode, _OobMode)
    _operands.check_tensor(dst, SBUF + HBM)
    if type(src) is Gather:
        _gather(dst, src.table, src.rows, oob_mode)
        return
    _operands.check_tensor(src, SBUF + HBM)
    require(dst.shape == src.shape, Rule.OPERANDS, "DMA between unequal shapes")
    check_apart(dst, src)
    write_raw(dst, _converted(read_raw(src), dst.dtype))


def _gather(dst, table, rows, mode):
    check(rows, rank=2, buffers=SBUF)
    column = rows.shape == (dst.shape[0], 1) and rows.dtype in ("int32", "uint32")
    require(column, Rule.OPERANDS, "row numbers are a column of 32-bit integers")
    require(dst.shape[1:] == table.shape[1:], Rule.OPERANDS, "unequal row shapes")
    rows = read_raw(rows)[:, 0]
    require(rows.min() >= 0, Rule.RANGES, "a negative row number")
    inside = rows < table.shape[0]
    require(mode is _OobMode.skip or inside.all(), Rule.RANGES, "a row out of bounds")
    values = read_raw(table)[np.where(inside, rows, 0)]
    write_raw(dst, _converted(values, dst.dtype), where=inside)


@instruction
def tensor_copy(dst, src):
    check(dst, src, rank=5)
    check_paired(dst, src)
    # Only Vector and GpSimd copy bits exactly, and NKI is left to choose the engine.
    write(dst, read(src))


@instruction
def memset(dst, value):
    check(dst, rank=5)
    kind = int if dst.dtype in INTEGERS else float
    require(type(value) is kind, Rule.OPERANDS, "the value's type must be the tile's")
    write(dst, np.full(dst.shape, value, np.float32))


@instruction
def iota(dst, pattern, offset=0, channel_multiplier=0):
    check(dst, rank=5, buffers=SBUF)
    values = offset + np.arange(dst.shape[0]) * channel_multiplier
    for step, count in pattern:
        values = values[..., None] + np.arange(count) * step
    fits = len(pattern) <= 4 and values.size == dst._values.size
    require(fits, Rule.OPERANDS, "the pattern does not cover the tile")
    require(np.abs(values).max() < 2**31, Rule.RANGES, "a pattern beyond int32")
    write_raw(dst, _converted(values.astype(np.int32), dst.dtype))


@instruction
def tensor_tensor(dst, data1, data2, op, engine=engine.unknown):
    _check_engine(engine, _Engine.vector)
    check(dst, data1, data2, rank=4)
    check_paired(dst, data1, data2)
    _operands.check_two_inputs(data1, data2)
    if op not in _operators.BITWISE:
        write(dst, apply(op, read(data1), read(data2)))
        return
    integers = dst.dtype == data1.dtype == data2.dtype and dst.dtype in INTEGERS
    require(integers, Rule.OPERANDS, "bit operators take one integer dtype")
    left, right = (read_raw(data).reshape(dst.shape) for data in (data1, data2))
    write_raw(dst, _operators.BITWISE[op](left, right))


@instruction
def tensor_scalar(
    dst, data, op0, operand0, op1=None, operand1=None, engine=engine.unknown
):
    _check_engine(engine, _Engine.vector, _Engine.gpsimd)
    buffers = SBUF if engine is _Engine.gpsimd else ON_CHIP
    check(dst, data, rank=4, buffers=buffers)
    check_paired(dst, data)
    paired = (op1 is None) == (operand1 is None)
    require(paired, Rule.OPERANDS, "op1 and operand1 are given together")
    if op0 is Operator.rsqrt:
        alone = engine is _Engine.gpsimd and operand0 in (0, None) and op1 is None
        require(alone, Rule.OPERANDS, "rsqrt runs alone, on GpSimd")
        write(dst, 1 / np.sqrt(read(data)))
        return
    values = apply(op0, read(data), scalar(operand0, dst, buffers))
    if op1 is not None:
        values = apply(op1, values, scalar(operand1, dst, buffers))
    write(dst, values)


@instruction
def scalar_tensor_tensor(dst, data, op0, operand0, op1, operand1):
    check(dst, data, operand1, rank=3)
    check_paired(dst, data, operand1)
    _operands.check_two_inputs(data, operand1)
    values = apply(op0, read(data), scalar(operand0, dst))
    write(dst, apply(op1, values, read(operand1)))


@instruction
def tensor_reduce(dst, op, data, axis):
    check(dst, data, rank=5)
    check_partitions(dst, data)
    check_apart(dst, data)
    axes = axis if type(axis) is tuple else (axis,)
    trailing = axes == tuple(range(data.ndim - len(axes), data.ndim)) and 0 not in axes
    require(trailing, Rule.OPERANDS, "only trailing free axes reduce")
    values = read(data).reshape(data.shape)
    values = lookup(op, _operators.REDUCTIONS).reduce(values, axes)
    require(values.size == dst._values.size, Rule.OPERANDS, "unequal free sizes")
    write(dst, values)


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
    reduce_cmd=reduce_cmd.idle,
):
    _check_enum(reduce_cmd, _Command)
    check(dst, data, rank=4)
    check_paired(dst, data)
    values = read(data) * scalar(scale, dst)
    if bias is not None:
        values += scalar(bias, dst)
    values = _operators.activate(op, values)
    write(dst, values)

    core, rows = _machine.core, slice(dst._start, dst._start + dst.shape[0])
    if reduce_cmd in (_Command.reset, _Command.reset_reduce):
        core.accumulator[rows], core.accumulator_written[rows] = 0, True
    if reduce_cmd in (_Command.reduce, _Command.reset_reduce):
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
    reduce_res=None,
    range_start=0,
    on_false_value=float(_FMIN),
):
    present = _machine.machine.generation >= 3
    require(present, Rule.OPERANDS, "range_select needs Trn2 or later")
    check(dst, on_true_tile, rank=3)
    check_paired(dst, on_true_tile)
    require(on_true_tile.dtype in FLOATS, Rule.TYPES, "range_select takes floats")
    require(np.float32(on_false_value) == _FMIN, Rule.RANGES, "the fill must be FMIN")
    stop = range_start + width(dst)
    require(range_start >= 0 and stop <= 2**24, Rule.RANGES, "positions beyond 2^24")
    positions, kept = np.arange(range_start, stop, dtype=np.float32), True
    for op, bound in (comp_op0, bound0), (comp_op1, bound1):
        check_column(bound, dst)
        kept &= lookup(op, _operators.RANGE_COMPARISONS)(positions, read(bound))
    values = np.where(kept, read(on_true_tile), _FMIN)
    write(dst, values)
    if reduce_res is not None:
        check_column(reduce_res, dst)
        maximum = lookup(Operator.maximum, _operators.REDUCTIONS)
        write(reduce_res, maximum.reduce(values, 1))


@instruction
def nc_matmul(dst, stationary, moving, accumulate=None):
    """Trn2's limits, which Trn3 only widens."""
    check(stationary, moving, rank=4, buffers=SBUF)
    check(dst, rank=4, buffers=PSUM)
    check_partitions(stationary, moving)
    rows, columns = width(stationary), width(moving)
    require(rows <= 128 and columns <= 512, Rule.MATMUL, "at most 128 x 512 at once")
    fits = (dst.shape[0], width(dst)) == (rows, columns)
    require(fits, Rule.MATMUL, "dst is not shaped like the product")
    dtypes = {stationary.dtype, moving.dtype}
    require(dtypes <= set(FLOATS), Rule.MATMUL, "the inputs must be floats")
    paired = "float32" not in dtypes or len(dtypes) == 1
    require(paired, Rule.MATMUL, "float32 pairs only with float32")
    require(dst.dtype == "float32", Rule.MATMUL, "dst must be float32")
    _check_one_bank(dst)
    require(type(accumulate) is bool, Rule.MATMUL, "accumulate must be explicit")
    values = read(stationary).T @ read(moving)
    if accumulate:
        defined = (dst._writers == MATMUL).all()
        require(defined, Rule.MATMUL, "accumulating onto what no matmul wrote")
        values += read(dst)
    write(dst, values, MATMUL)


def _check_one_bank(dst):
    allocation = dst._allocation
    if allocation.partition_bytes > _machine.BANK_BYTES:
        low, high = np.lib.array_utils.byte_bounds(dst._values[0])
        first, last = (
            (end - allocation.address) % allocation.partition_bytes
            for end in (low, high - 1)
        )
        inside = first // _machine.BANK_BYTES == last // _machine.BANK_BYTES
        require(inside, Rule.MATMUL, "dst must lie within one bank")


@instruction
def nc_transpose(dst, data, engine=engine.unknown):
    """The Tensor engine's form, the one on which AWS's pages agree."""
    _check_engine(engine, _Engine.tensor)
    check(data, rank=4, buffers=SBUF)
    check(dst, rank=2, buffers=PSUM)
    require(width(data) <= 128, Rule.MATMUL, "at most 128 x 128 at once")
    shaped = dst.shape == (width(data), data.shape[0])
    require(shaped, Rule.OPERANDS, "dst is not shaped like the transpose")
    same = dst.dtype == data.dtype and dst.dtype in FLOATS
    require(same, Rule.MATMUL, "a transpose keeps its float dtype")
    write_raw(dst, read_raw(data).reshape(data.shape[0], -1).T)
