"""The instructions of ``nki.isa`` that copy and fill."""

import numpy as np

from . import machine
from .enums import DgeMode, Engine, OobMode
from .errors import Rule, require
from .operands import (
    SBUF,
    avoid,
    check,
    check_apart,
    check_engine,
    check_enum,
    check_paired,
    check_tensor,
    check_two_inputs,
    constant,
    converted,
    instruction,
    is_broadcast,
    reach,
    read,
    read_raw,
    write,
    write_raw,
)
from .tensors import HBM, Gather, Tensor


@instruction
def dma_copy(
    dst,
    src,
    priority=None,
    oob_mode=OobMode.error,
    dge_mode=DgeMode.unknown,
    engine=Engine.unknown,
):
    check_enum(oob_mode, OobMode)
    check_enum(dge_mode, DgeMode)
    generation, hardware = machine.machine.generation, dge_mode is DgeMode.hwdge
    check_engine(engine, *([Engine.sync, Engine.scalar] if hardware else []))
    ranked = priority is None or (generation >= 4 and priority in range(4))
    require(ranked, Rule.OPERANDS, "a priority is 0 to 3, and needs Trn3")
    check_tensor(dst, SBUF + HBM)
    if type(src) is not Gather:
        check_tensor(src, SBUF + HBM)
    if hardware:
        able = generation >= 3 and type(src) is Tensor and src.dtype == dst.dtype
        require(able, Rule.OPERANDS, "hwdge needs Trn2, and neither casts nor gathers")
    if type(src) is Gather:
        _gather(dst, src.table, src.rows, oob_mode)
        return
    require(dst.size == src.size, Rule.OPERANDS, "DMA between unequal sizes")
    avoid(dst.shape != src.shape, "DMA between unequal shapes")
    check_apart(dst, src)
    write_raw(dst, converted(read_raw(src), dst.dtype))


def _gather(dst, table, rows, mode):
    check(rows, rank=2, buffers=SBUF)
    column = rows.shape == (dst.shape[0], 1) and rows.dtype in ("int32", "uint32")
    require(column, Rule.OPERANDS, "row numbers are a column of 32-bit integers")
    require(dst.shape[1:] == table.shape[1:], Rule.OPERANDS, "unequal row shapes")
    rows = read_raw(rows)[:, 0]
    require(rows.min() >= 0, Rule.RANGES, "a negative row number")
    inside = rows < table.shape[0]
    require(mode is OobMode.skip or inside.all(), Rule.RANGES, "a row out of bounds")
    values = read_raw(table)[np.where(inside, rows, 0)]
    write_raw(
        dst,
        converted(values, dst.dtype),
        where=inside.reshape(-1, *[1] * (dst.ndim - 1)),
    )


@instruction
def tensor_copy(dst, src, engine=Engine.unknown):
    buffers = reach(engine, Engine.vector, Engine.scalar, Engine.gpsimd)
    check(dst, src, rank=5, buffers=buffers)
    check_paired(dst, src)
    # Only these two copy bits exactly.
    if engine in (Engine.vector, Engine.gpsimd):
        write_raw(dst, converted(read_raw(src), dst.dtype))
    else:
        write(dst, read(src))


@instruction
def tensor_copy_predicated(dst, src, predicate, reverse_pred=False):
    check(dst, predicate, rank=4)
    check_paired(dst, predicate)
    unsigned = predicate.dtype in ("uint8", "uint16", "uint32")
    require(unsigned, Rule.TYPES, "a predicate is an unsigned integer")
    avoid(is_broadcast(predicate), "a broadcast predicate")
    if type(src) is Tensor:
        check(src, rank=4)
        check_paired(dst, src)
        check_two_inputs(src, predicate)
        require(src.dtype == dst.dtype, Rule.TYPES, "a predicated copy does not cast")
        require(not reverse_pred, Rule.OPERANDS, "only a number may be reversed")
        values = read_raw(src).reshape(dst.shape)
    else:
        values = constant(src, dst)
    chosen = (read_raw(predicate) != 0).reshape(dst.shape) != reverse_pred
    write_raw(dst, values, where=chosen)


@instruction
def memset(dst, value, engine=Engine.unknown):
    check(dst, rank=5, buffers=reach(engine, Engine.vector, Engine.gpsimd))
    write_raw(dst, constant(value, dst))


@instruction
def iota(dst, pattern, offset=0, channel_multiplier=0):
    check(dst, rank=5, buffers=SBUF)
    values = offset + np.arange(dst.shape[0]) * channel_multiplier
    for step, count in pattern:
        values = values[..., None] + np.arange(count) * step
    fits = len(pattern) <= 4 and values.size == dst.size
    require(fits, Rule.OPERANDS, "the pattern does not cover the tile")
    require(np.abs(values).max() < 2**31, Rule.RANGES, "a pattern beyond int32")
    write_raw(dst, converted(values.astype(np.int32), dst.dtype))
