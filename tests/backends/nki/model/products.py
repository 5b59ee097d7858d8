"""The instructions of ``nki.isa`` that multiply and transpose matrices."""

import numpy as np

from . import machine
from .enums import Engine, PerfMode
from .errors import Rule, require
from .operands import (
    PSUM,
    SBUF,
    avoid,
    check,
    check_apart,
    check_engine,
    check_enum,
    check_partitions,
    instruction,
    read,
    read_raw,
    width,
    write,
    write_raw,
)
from .tensors import FLOATS, MATMUL, NOBODY, ON_CHIP


@instruction
def nc_matmul(
    dst,
    stationary,
    moving,
    is_stationary_onezero=False,
    is_moving_onezero=False,
    is_transpose=False,
    accumulate=None,
    tile_position=(),
    tile_size=(),
    perf_mode=PerfMode.none,
):
    """Trn2's limits, which Trn3 only widens."""
    check_enum(perf_mode, PerfMode)
    if is_transpose or tile_position or tile_size or perf_mode is not PerfMode.none:
        raise NotImplementedError("the model has only plain products")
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
    for tile, hint in (stationary, is_stationary_onezero), (moving, is_moving_onezero):
        true = not hint or np.isin(read(tile), (0, 1)).all()
        require(true, Rule.RANGES, "an input is not all ones and zeros")
    if accumulate is None:
        avoid(True, "accumulate must be explicit")
        accumulate = bool((dst._writers != NOBODY).any())
    require(type(accumulate) is bool, Rule.MATMUL, "accumulate is a bool or None")
    values = read(stationary).T @ read(moving)
    if accumulate:
        defined = (dst._writers == MATMUL).all()
        require(defined, Rule.MATMUL, "accumulating onto what no matmul wrote")
        values += read(dst)
    write(dst, values, MATMUL)


def _check_one_bank(dst):
    allocation = dst._allocation
    if allocation.partition_bytes > machine.BANK_BYTES:
        low, high = np.lib.array_utils.byte_bounds(dst._values[0])
        first, last = (
            (end - allocation.address) % allocation.partition_bytes
            for end in (low, high - 1)
        )
        inside = first // machine.BANK_BYTES == last // machine.BANK_BYTES
        require(inside, Rule.MATMUL, "dst must lie within one bank")


@instruction
def nc_transpose(dst, data, engine=Engine.unknown):
    """Left to choose, it takes the Tensor engine's form, on which AWS's pages agree."""
    check_engine(engine, Engine.tensor, Engine.vector)
    vector = engine is Engine.vector
    check(data, rank=4, buffers=ON_CHIP if vector else SBUF)
    check(dst, rank=2, buffers=ON_CHIP if vector else PSUM)
    check_apart(dst, data)
    most = 32 if vector else 128
    fits = max(data.shape[0], width(data)) <= most
    require(fits, Rule.MATMUL, f"at most {most} x {most} at once")
    shaped = dst.shape == (width(data), data.shape[0])
    require(shaped, Rule.OPERANDS, "dst is not shaped like the transpose")
    same = dst.dtype == data.dtype and (vector or dst.dtype in FLOATS)
    require(same, Rule.MATMUL, "a transpose keeps its float dtype")
    if not vector:
        _check_one_bank(dst)
    write_raw(dst, read_raw(data).reshape(data.shape[0], -1).T)
