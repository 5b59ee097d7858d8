"""Kernels that misuse unwritten memory, products, value ranges or capacity."""

import numpy as np

from tests.backends.nki.broken.parts import (
    breaks,
    matmul,
    psum,
    select,
    tile,
    use_together,
)
from tests.backends.nki.model import Rule
from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl


@breaks(Rule.UNWRITTEN, "unwritten element")
def integer_tile_written_in_part(x):
    data = nl.ndarray((4, 4), nl.int32)
    nisa.memset(dst=data[:, :3], value=0)
    nisa.tensor_copy(dst=tile(4, 4), src=data)


@breaks(Rule.UNWRITTEN, "unwritten element")
def skipped_row_read(x):
    rows, data = tile(4, 1, dtype=nl.int32, value=128), nl.ndarray((4, 512), x.dtype)
    nisa.dma_copy(dst=data, src=x.vector_select(0, rows), oob_mode=nisa.oob_mode.skip)
    nisa.tensor_copy(dst=data, src=data)


@breaks(Rule.UNWRITTEN, "accumulator that was never reset")
def row_sum_without_a_command(x):
    data, sums = tile(4, 4), tile(4, 1)
    nisa.activation(dst=data, op=nl.exp, data=data, reduce_op=nl.add, reduce_res=sums)


@breaks(Rule.UNWRITTEN, "result has unwritten elements")
def last_row_never_stored(x):
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nisa.dma_copy(dst=result[:127], src=x[:127])
    return result


@breaks(Rule.UNWRITTEN, "this core has not written", cores=2)
def other_cores_result_read(x):
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    if nl.program_id(axis=0) == 0:
        nisa.dma_copy(dst=result, src=x)
    nisa.dma_copy(dst=tile(128, 512), src=result)
    return result


@breaks(Rule.MATMUL, "at most 128 x 512")
def stationary_too_wide(x):
    matmul(psum(128, 4), tile(4, 129), tile(4, 4))


@breaks(Rule.MATMUL, "at most 128 x 512")
def moving_too_wide(x):
    matmul(psum(4, 513), tile(4, 4), tile(4, 513))


@breaks(Rule.MATMUL, "within one bank")
def product_across_banks(x):
    matmul(psum(4, 1024)[:, 510:514], tile(4, 4), tile(4, 4))


@breaks(Rule.MATMUL, "float32 pairs only")
def float32_times_bfloat16(x):
    matmul(psum(4, 4), tile(4, 4), tile(4, 4, dtype=nl.bfloat16))


@breaks(Rule.MATMUL, "must be floats")
def integer_product(x):
    matmul(psum(4, 4), *[tile(4, 4, dtype=nl.int32)] * 2)


@breaks(Rule.MATMUL, "dst must be float32")
def half_precision_sums(x):
    matmul(psum(4, 4, dtype=nl.bfloat16), tile(4, 4), tile(4, 4))


@breaks(Rule.MATMUL, "no matmul wrote")
def accumulation_onto_zeros_by_default(x):
    matmul(psum(4, 4), tile(4, 4), tile(4, 4), accumulate=None)


@breaks(Rule.MATMUL, "no matmul wrote")
def accumulation_onto_zeros(x):
    matmul(psum(4, 4), tile(4, 4), tile(4, 4), accumulate=True)


@breaks(Rule.MATMUL, "no matmul wrote")
def accumulation_after_rescaling(x):
    total = psum(4, 4)
    matmul(total, tile(4, 4), tile(4, 4))
    nisa.tensor_scalar(dst=total, data=total, op0=nl.multiply, operand0=0.5)
    matmul(total, tile(4, 4), tile(4, 4), accumulate=True)


@breaks(Rule.MATMUL, "at most 128 x 128")
def transpose_too_wide(x):
    nisa.nc_transpose(dst=psum(128, 4), data=tile(4, 129))


@breaks(Rule.MATMUL, "at most 32 x 32")
def transpose_too_wide_for_the_vector_engine(x):
    nisa.nc_transpose(dst=tile(33, 4), data=tile(4, 33), engine=nisa.engine.vector)


@breaks(Rule.UNWRITTEN, "accumulator that was never reset")
def row_maximum_carried_on_from_nothing(x):
    select(tile(4, 4), reduce_cmd=nisa.reduce_cmd.reduce)


@breaks(Rule.RANGES, "ones and zeros")
def false_hint(x):
    nisa.nc_matmul(psum(4, 4), tile(4, 4, value=2), tile(4, 4), True, accumulate=False)


@breaks(Rule.RANGES, "range of log")
def log_of_zero(x):
    nisa.activation(dst=tile(4, 4), op=nl.log, data=tile(4, 4, value=0))


@breaks(Rule.RANGES, "range of log")
def log_of_nan(x):
    nisa.activation(dst=tile(4, 4), op=nl.log, data=tile(4, 4, value=np.nan))


@breaks(Rule.RANGES, "out of bounds")
def gather_past_the_table(x):
    rows = tile(4, 1, dtype=nl.int32, value=128)
    nisa.dma_copy(dst=tile(4, 512), src=x.vector_select(0, rows))


@breaks(Rule.RANGES, "negative row")
def negative_row_even_when_skipping(x):
    rows = x.vector_select(0, tile(4, 1, dtype=nl.int32, value=-1))
    nisa.dma_copy(dst=tile(4, 512), src=rows, oob_mode=nisa.oob_mode.skip)


@breaks(Rule.RANGES, "out of bounds")
def gather_past_the_partition(x):
    indices = tile(4, 2, dtype=nl.uint32, value=4)
    nisa.nc_n_gather(dst=tile(4, 2), data=tile(4, 4), indices=indices)


@breaks(Rule.RANGES, "8 to 16384")
def search_of_too_few(x):
    nisa.max8(dst=tile(1, 8), src=tile(1, 7))


@breaks(Rule.RANGES, "8 to 16384")
def search_of_too_many(x):
    nisa.max8(dst=tile(1, 8), src=tile(1, 16385))


@breaks(Rule.RANGES, "searching NaN")
def search_of_nan(x):
    nisa.max8(dst=tile(1, 8), src=tile(1, 8, value=np.nan))


@breaks(Rule.RANGES, "fill must be FMIN")
def range_filled_with_zero(x):
    select(tile(4, 4), on_false_value=0.0)


@breaks(Rule.RANGES, "beyond 2")
def range_past_exact_floats(x):
    select(tile(4, 4), range_start=2**24 - 3)


@breaks(Rule.CAPACITY, "SBUF holds 211968 bytes per partition, not 212992")
def sbuf_overfilled(x):
    use_together([tile(1, 4096) for _ in range(13)])


@breaks(Rule.CAPACITY, "PSUM holds 8 banks, not 9")
def psum_overfilled(x):
    use_together([psum(1, 1) for _ in range(9)])
