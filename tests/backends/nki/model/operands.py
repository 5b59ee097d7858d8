"""The checks and the bookkeeping that every instruction's operands share."""

import functools
import inspect
import math

import numpy as np

from . import machine
from .enums import Engine
from .errors import Rule, RuleError, require
from .operators import narrow
from .tensors import (
    FIRST_CORE,
    INSTRUCTION,
    INTEGERS,
    NOBODY,
    NUMPY_DTYPES,
    ON_CHIP,
    Buffer,
    Tensor,
)

SBUF, PSUM = (Buffer.SBUF,), (Buffer.PSUM,)


class Handle:
    """What an instruction returns. It is never data."""


def instruction(function):
    """Count an instruction, and give it the last parameter that they all have."""

    @functools.wraps(function)
    def issue(*positional, **keywords):
        if positional:
            avoid(True, "positional operands, whose order changes between releases")
            fits = len(positional) <= len(order)
            once = fits and keywords.keys().isdisjoint(order[: len(positional)])
            require(once, Rule.OPERANDS, "too many operands")
            keywords.update(zip(order, positional, strict=False))
        if not keywords.keys() <= known:
            raise RuleError(Rule.OPERANDS, f"unknown keyword {keywords.keys() - known}")
        name = keywords.pop("name", None)
        require(name is None or type(name) is str, Rule.OPERANDS, "a name is a string")
        machine.core.clock += 1
        machine.machine.issued[function.__name__] += 1
        function(**keywords)
        return Handle()

    order = [*inspect.signature(function).parameters, "name"]
    known = set(order)
    return issue


def avoid(done, what):
    """Reject what is documented but risky, on a cautious machine."""
    require(not (done and machine.machine.cautious), Rule.CAUTION, what)


def check_enum(value, kind):
    require(type(value) is kind, Rule.OPERANDS, f"expected a {kind.__name__}")


def check_engine(chosen, *able):
    known = chosen is Engine.unknown or chosen in able
    require(known, Rule.OPERANDS, f"{chosen} cannot run this instruction")


def reach(chosen, *able):
    """Check the choice of an engine, and give the memories that it can use."""
    check_engine(chosen, *able)
    early = chosen is Engine.scalar and machine.machine.generation < 3
    require(not early, Rule.OPERANDS, "the Scalar engine does this from Trn2 on")
    return SBUF if chosen is Engine.gpsimd else ON_CHIP


def constant(value, dst):
    """Check a number that is to be written to a tile."""
    kind = int if dst.dtype in INTEGERS else float
    require(type(value) is kind, Rule.OPERANDS, "the value's type must be the tile's")
    avoid(math.isnan(value), "NaN as a constant")
    return narrow(np.float32([value]), dst.dtype)[0]


def is_broadcast(tile):
    return not tile._values.flags.writeable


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
        avoid(math.isnan(operand), "NaN as a constant")
        return np.float32(operand)
    check_column(operand, dst, buffers)
    if operand._allocation is dst._allocation and _layout(operand) != _layout(dst):
        check_apart(dst, operand)
    return read(operand)


def _layout(tile):
    return tile._values.ctypes.data, tile.shape, tile._values.strides


def converted(values, dtype):
    if values.dtype == NUMPY_DTYPES[dtype]:
        return values
    return narrow(values.astype(np.float32), dtype)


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
        machine.core.stored.add(allocation)
    if values.ndim:
        values = values.reshape(dst.shape)
    if where is not None:
        np.copyto(dst._values, values, where=where)
        np.copyto(dst._writers, writer, where=where)
        return
    dst._values[...] = values
    dst._writers.fill(writer)
    allocation.complete |= dst.size == allocation.size


def write(dst, values, writer=INSTRUCTION):
    write_raw(dst, narrow(values, dst.dtype), writer)
