"""The checks and the bookkeeping that every instruction's operands share."""

import functools

import numpy as np

from . import machine
from .errors import Rule, RuleError, require
from .operators import narrow
from .tensors import FIRST_CORE, INSTRUCTION, NOBODY, ON_CHIP, Buffer, Tensor

SBUF, PSUM = (Buffer.SBUF,), (Buffer.PSUM,)


class Handle:
    """What an instruction returns. It is never data."""


def instruction(function):
    @functools.wraps(function)
    def issue(*positional, **keywords):
        require(not positional, Rule.OPERANDS, "instructions take keywords")
        if not keywords.keys() <= known:
            raise RuleError(Rule.OPERANDS, f"unknown keyword {keywords.keys() - known}")
        machine.core.clock += 1
        function(**keywords)
        return Handle()

    code = function.__code__
    known = set(code.co_varnames[: code.co_argcount])
    return issue


def check_tensor(tensor, buffers):
    if type(tensor) is not Tensor:
        raise RuleError(Rule.OPERANDS, f"a {type(tensor).__name__} is not a tensor")
    allocation = tensor._allocation
    if allocation.buffer not in buffers:
        raise RuleError(Rule.MEMORY, f"this operand cannot be in {tensor.buffer.name}")
    allocation.last_use = machine.core.clock
    if allocation.first_use is None:
        allocation.first_use = allocation.last_use
    # DMA only seems exempt from this rule, so the model holds it to it too.
    if tensor._start:
        partitions = tensor.shape[0]
        unit = 32 if partitions <= 32 else 64 if partitions <= 64 else 128
        message = f"{partitions} partitions cannot start at {tensor._start}"
        require(tensor._start % unit == 0, Rule.VIEWS, message)


def check(*tiles, rank, buffers=ON_CHIP):
    """Check operands of a compute instruction."""
    for tile in tiles:
        check_tensor(tile, buffers)
        values = tile._values
        require(values.ndim <= rank, Rule.TYPES, "too many axes for this instruction")
        require(tile.dtype != "int64", Rule.TYPES, "int64 in a compute instruction")
        if tile._allocation.partition_bytes >= 2**15:
            for count, stride in zip(values.shape[1:], values.strides[1:], strict=True):
                fits = count < 2**16 and stride // values.itemsize < 2**15
                require(fits, Rule.VIEWS, "a free axis has a 16-bit count and stride")


def width(tile):
    return tile._values.size // tile.shape[0]


def check_partitions(dst, *tiles):
    for tile in tiles:
        require(tile.shape[0] == dst.shape[0], Rule.OPERANDS, "unequal partitions")


def check_paired(dst, *tiles):
    """Check the operands of an element-wise instruction. Nothing broadcasts."""
    check_partitions(dst, *tiles)
    for tile in tiles:
        same = tile._values.size == dst._values.size
        require(same, Rule.OPERANDS, "unequal free sizes")
        if tile._allocation is dst._allocation and _layout(tile) != _layout(dst):
            check_apart(dst, tile)


def check_apart(dst, *tiles):
    for tile in tiles:
        if tile._allocation is dst._allocation:
            overlap = np.shares_memory(tile._values, dst._values)
            require(not overlap, Rule.OPERANDS, "dst overlaps an input")


def check_two_inputs(first, second):
    both = first.buffer is Buffer.PSUM and second.buffer is Buffer.PSUM
    require(not both, Rule.MEMORY, "two inputs in PSUM")
    if first.buffer is second.buffer:
        aligned = first._start == second._start
        require(aligned, Rule.VIEWS, "two SBUF inputs start at different partitions")


def check_column(column, dst, buffers=ON_CHIP):
    check(column, rank=2, buffers=buffers)
    require(column.shape == (dst.shape[0], 1), Rule.OPERANDS, "not a (P, 1) column")
    require(column.dtype == "float32", Rule.OPERANDS, "a column must be float32")


def scalar(operand, dst, buffers=ON_CHIP):
    """Read a constant or a column."""
    if type(operand) in (int, float):
        return np.float32(operand)
    check_column(operand, dst, buffers)
    if operand._allocation is dst._allocation and _layout(operand) != _layout(dst):
        check_apart(dst, operand)
    return read(operand)


def _layout(tile):
    return tile._values.ctypes.data, tile.shape, tile._values.strides


def read_raw(tensor):
    allocation = tensor._allocation
    if allocation.buffer is Buffer.SHARED_HBM:
        own = (tensor._writers == FIRST_CORE + machine.core.number).all()
        require(own, Rule.UNWRITTEN, "reading what this core has not written")
    elif not allocation.complete:
        written = tensor._writers.min() != NOBODY
        require(written, Rule.UNWRITTEN, "reading an unwritten element")
    return tensor._values


def read(tensor):
    """Widen to float32, with one row for each partition."""
    values = read_raw(tensor).astype(np.float32, copy=False)
    return values.reshape(tensor.shape[0], -1)


def write_raw(dst, values, writer=INSTRUCTION, where=None):
    allocation = dst._allocation
    argument = allocation.buffer is Buffer.ARGUMENT
    require(not argument, Rule.MEMORY, "writing to an argument")
    require(dst._values.flags.writeable, Rule.VIEWS, "writing to a broadcast view")
    if allocation.buffer is Buffer.SHARED_HBM:
        writer = FIRST_CORE + machine.core.number
        free = ((dst._writers == NOBODY) | (dst._writers == writer)).all()
        require(free, Rule.MEMORY, "two cores write one element")
    values = values.reshape(dst.shape)
    if where is not None:
        dst._values[where], dst._writers[where] = values[where], writer
        return
    dst._values[...] = values
    dst._writers.fill(writer)
    allocation.complete |= values.size == allocation.size


def write(dst, values, writer=INSTRUCTION):
    write_raw(dst, narrow(values, dst.dtype), writer)
