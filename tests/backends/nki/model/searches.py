"""The instructions of ``nki.isa`` that search and gather within a partition."""

import numpy as np

from .errors import Rule, require
from .operands import (
    SBUF,
    check,
    check_apart,
    check_paired,
    check_partitions,
    instruction,
    read,
    read_raw,
    width,
    write,
    write_raw,
)


def _searched(data, *eights):
    check(data, rank=5)
    check(*eights, rank=3)
    check_partitions(data, *eights)
    require(8 <= width(data) <= 16384, Rule.RANGES, "a row holds 8 to 16384 values")
    require(all(width(tile) == 8 for tile in eights), Rule.OPERANDS, "not 8 wide")
    values = read(data)
    require(not np.isnan(values).any(), Rule.RANGES, "searching NaN is unspecified")
    return values


def _claim(values, wanted, order):
    """Give each wanted value in turn its earliest unclaimed match, or -1."""
    values, rows = values.copy(), np.arange(len(values))
    positions = np.empty(wanted.shape, np.int64)
    for column in order:
        matches = values == wanted[:, column, None]
        first = matches.argmax(1)
        found = matches[rows, first]
        positions[:, column] = np.where(found, first, -1)
        values[rows[found], first[found]] = np.nan
    return positions, values


@instruction
def max8(dst, src):
    values = _searched(src, dst)
    check_apart(dst, src)
    write(dst, np.sort(values, 1)[:, :-9:-1])


@instruction
def nc_find_index8(dst, data, vals):
    values = _searched(data, dst, vals)
    check_apart(dst, data, vals)
    _write_positions(dst, _claim(values, read(vals), range(8))[0])


def _write_positions(dst, positions):
    unsigned = dst.dtype in ("uint16", "uint32")
    require(unsigned, Rule.TYPES, "positions are uint16 or uint32")
    write_raw(dst, positions.astype(dst.dtype))


@instruction
def nc_match_replace8(dst, data, vals, imm, dst_idx=None):
    values = _searched(data, vals, *([] if dst_idx is None else [dst_idx]))
    check(dst, rank=5)
    check_paired(dst, data)
    check_apart(dst, vals)
    require(type(imm) is float, Rule.OPERANDS, "imm is a float")
    positions, values = _claim(values, read(vals), reversed(range(8)))
    if dst_idx is not None:
        check_apart(dst_idx, dst, data, vals)
        _write_positions(dst_idx, positions)
    values[np.isnan(values)] = imm
    write(dst, values)


@instruction
def nc_n_gather(dst, data, indices):
    check(dst, data, indices, rank=2, buffers=SBUF)
    check_paired(dst, indices)
    check_partitions(dst, data)
    check_apart(dst, data, indices)
    typed = indices.dtype == "uint32" and dst.dtype == data.dtype
    require(typed, Rule.TYPES, "indices are uint32, and dst is typed like data")
    indices = read_raw(indices)
    require(indices.max() < width(data), Rule.RANGES, "an index out of bounds")
    write_raw(dst, np.take_along_axis(read_raw(data), indices, 1))
