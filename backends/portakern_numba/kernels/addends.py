"""Read a region of the mask, the bias and the pages' marks, laid out as scores are."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from portakern_numba.kernels.blocks import (
    Region,
    list_rows,
    listed,
    padded_rows,
    part_of,
)
from portakern_numba.kernels.lists import chosen_keys
from portakern_numba.kernels.pages import Keys, mark_keys
from portakern_numba.kernels.rows import read_rows, read_saturating
from portakern_numba.kernels.tile import panel_width, transpose
from portakern_numba.simd import (
    Pointer,
    Tensor,
    any_lane,
    extra,
    inline,
    itemsize,
    lane_numbers,
    lanes,
    load,
    rebase,
    routine,
)
from portakern_numba.simd.matrices import Matrix, Rows

# What an addend does to a region. A padding mask does nothing to most.
NOTHING, ADDS, HIDES_ALL = range(3)


class Addend(NamedTuple):
    effect: int
    values: Matrix  # if the effect is `ADDS`; with no pitch, one row serves for all


class Addends(NamedTuple):
    mask: Addend
    bias: Addend
    marks: Addend
    hide_all: bool


@inline
def read_addends(job: Any, scratch: Any, region: Region) -> Addends:
    floor = job.tiling.mask_floor
    mask = _read_mask(job.scoring.mask, scratch.mask, floor, job, scratch, region)
    idle = Addend(NOTHING, mask.values)
    unbiased = Addends(mask, idle, idle, mask.effect == HIDES_ALL)
    return _with_bias(unbiased, job, scratch, region)


@extra
def _with_bias(addends: Addends, job: Any, scratch: Any, region: Region) -> Addends:
    if addends.hide_all:
        return addends
    bias = _read_bias(job.scoring.bias, scratch.bias, -inf, job, scratch, region)
    return Addends(addends.mask, bias, addends.marks, bias.effect == HIDES_ALL)


@extra
def with_marks(addends: Addends, job: Any, scratch: Any, region: Region) -> Addends:
    if addends.hide_all or not job.kv.block_table.address:
        return addends
    block, first, count, _, _ = region
    keys = Keys(block, first, count, chosen_keys(job, scratch))
    hidden, bad = mark_keys(scratch.marks, job.kv, keys)
    marks = Addend(ADDS if hidden or bad else NOTHING, Matrix(scratch.marks, 0))
    return Addends(addends.mask, addends.bias, marks, hidden == count)


def _reader(read: Callable[..., None]) -> Callable[..., Addend]:
    def read_addend(
        tensor: Tensor,
        target: Pointer,
        floor: float,
        job: Any,
        scratch: Any,
        region: Region,
    ) -> Addend:
        block, first, count, keys_in_lanes, _ = region
        values, pitch = Matrix(target, panel_width(target)), job.tiling.tile_pitch
        if not (tensor.address and count):
            return Addend(NOTHING if count else HIDES_ALL, values)
        # Rows that it repeats are read once.
        if not (tensor.strides[2] or (tensor.strides[1] and block.group > 1)):
            block, pitch = part_of(block, 0, 1), 0
        addresses = scratch.addresses
        list_rows(addresses, tensor, block, first)
        turns = pitch != 0 and not keys_in_lanes
        rows = Matrix(scratch.staging if turns else target, pitch)
        # Whole vectors of the right type are transposed from where they lie.
        is_ready = tensor.itemsize == tensor.step == itemsize(target)
        if not (turns and is_ready and count % lanes(target) == 0):
            read(rows, tensor, addresses, block.rows, count)
            listed(addresses, rows, block.rows)
        effect = _effect_of(Rows(target, addresses), block.rows, count, floor)
        if not turns:
            values = rows
        elif effect == ADDS:
            transpose(values, padded_rows(scratch, block.rows), block.rows, count)
        return Addend(effect, values)

    return routine(read_addend)


_read_mask, _read_bias = _reader(read_rows), _reader(read_saturating)


@inline
def _effect_of(addend: Rows, rows: int, count: int, floor: float) -> int:
    shows = changes = False
    for key in range(0, count, lanes(addend.like)):
        inside = lane_numbers(addend.like) < count - key
        for row in range(rows):
            values = load(rebase(addend.like, addend.addresses[row]) + key)
            shows |= any_lane(inside & ~(values <= floor))  # NaN does not hide.
            changes |= any_lane(inside & (values != 0.0))
            if shows and changes:
                return ADDS
    return NOTHING if shows else HIDES_ALL
