"""Kernels whose operands have the wrong type, view, memory or shape."""

from tests.backends.nki.broken.parts import add, breaks, matmul, psum, select, tile
from tests.backends.nki.model import Rule
from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl


@breaks(Rule.TYPES, "at least two axes")
def tile_of_rank_one(x):
    tile(128)


@breaks(Rule.TYPES, "at most 128 partitions")
def too_many_partitions(x):
    tile(129, 1)


@breaks(Rule.TYPES, "too many axes")
def rank_above_the_instructions(x):
    add(*[tile(2, 2, 2, 2, 2)] * 3)


@breaks(Rule.TYPES, "no dtype 'float64'")
def float64_tile(x):
    tile(2, 2, dtype="float64")


@breaks(Rule.TYPES, "int64 in a compute")
def int64_in_compute(x):
    tile(2, 2, dtype="int64")


@breaks(Rule.TYPES, "shared_hbm")
def result_in_private_hbm(x):
    result = nl.ndarray(x.shape, x.dtype, nl.private_hbm)
    nisa.dma_copy(dst=result, src=x)
    return result


@breaks(Rule.VIEWS, "8 partitions cannot start at 16")
def start_within_a_quadrant(x):
    nisa.memset(dst=tile(128, 4)[16:24], value=0.0)


@breaks(Rule.VIEWS, "64 partitions cannot start at 32")
def half_starting_at_a_quarter(x):
    nisa.memset(dst=tile(128, 4)[32:96], value=0.0)


@breaks(Rule.VIEWS, "different partitions")
def inputs_at_different_starts(x):
    both = tile(128, 4)
    add(tile(64, 4), both[:64], both[64:])


@breaks(Rule.VIEWS, "stride across partitions")
def partition_stride(x):
    tile(128, 4)[::2]


@breaks(Rule.VIEWS, "partition axis")
def partitions_permuted(x):
    tile(4, 4).permute((1, 0))


@breaks(Rule.VIEWS, "partition axis")
def partitions_broadcast(x):
    tile(1, 4).broadcast(0, 128)


@breaks(Rule.VIEWS, "partition axis")
def partitions_reshaped(x):
    tile(4, 4).reshape((2, 8))


@breaks(Rule.VIEWS, "empty or outside")
def empty_slice(x):
    x[3:3]


@breaks(Rule.VIEWS, "empty or outside")
def ragged_edge_left_to_clamping(x):
    x[100:228]


@breaks(Rule.VIEWS, "would copy")
def reshape_that_copies(x):
    x[:, :100].reshape((12800,))


@breaks(Rule.VIEWS, "contiguous last axis")
def bits_of_a_strided_view(x):
    tile(4, 4)[:, ::2].view(nl.int32)


@breaks(Rule.VIEWS, "16-bit count and stride")
def stride_beyond_int16(x):
    tile(1, 2, 2**15, dtype=nl.bfloat16)


@breaks(Rule.MEMORY, "cannot be in ARGUMENT")
def hbm_in_compute(x):
    nisa.tensor_copy(dst=tile(128, 512), src=x)


@breaks(Rule.MEMORY, "cannot be in PSUM")
def psum_in_dma(x):
    nisa.dma_copy(dst=psum(128, 512), src=x)


@breaks(Rule.MEMORY, "cannot be in PSUM")
def psum_on_gpsimd(x):
    data, engine = psum(4, 4), nisa.engine.gpsimd
    nisa.tensor_scalar(dst=data, data=data, op0=nl.rsqrt, operand0=0.0, engine=engine)


@breaks(Rule.MEMORY, "two inputs in PSUM")
def two_psum_inputs(x):
    add(tile(4, 4), psum(4, 4), psum(4, 4))


@breaks(Rule.MEMORY, "cannot be in SBUF")
def matmul_into_sbuf(x):
    matmul(tile(4, 4), tile(4, 4), tile(4, 4))


@breaks(Rule.MEMORY, "cannot be in PSUM")
def matmul_from_psum(x):
    matmul(psum(4, 4), psum(4, 4), tile(4, 4))


@breaks(Rule.MEMORY, "writing to an argument")
def argument_overwritten(x):
    nisa.dma_copy(dst=x, src=tile(128, 512))


@breaks(Rule.MEMORY, "two cores write one element", cores=2)
def work_not_split_between_cores(x):
    pass


@breaks(Rule.OPERANDS, "unequal partitions")
def partitions_left_to_broadcasting(x):
    add(tile(4, 4), tile(4, 4), tile(1, 4))


@breaks(Rule.OPERANDS, "unequal free sizes")
def columns_left_to_broadcasting(x):
    add(tile(4, 4), tile(4, 4), tile(4, 1))


@breaks(Rule.OPERANDS, "column must be float32")
def half_precision_column(x):
    data, column = tile(4, 4), tile(4, 1, dtype=nl.bfloat16)
    nisa.tensor_scalar(dst=data, data=data, op0=nl.add, operand0=column)


@breaks(Rule.OPERANDS, "column must be float32")
def half_precision_scale(x):
    data, column = tile(4, 4), tile(4, 1, dtype=nl.float16)
    nisa.activation(dst=data, op=nl.exp, data=data, scale=column)


@breaks(Rule.OPERANDS, "divide is not an operator")
def division(x):
    data = tile(4, 4)
    nisa.tensor_tensor(dst=data, data1=data, data2=data, op=nl.divide)


@breaks(Rule.OPERANDS, "one integer dtype")
def bit_operator_on_floats(x):
    data = tile(4, 4)
    nisa.tensor_tensor(dst=data, data1=data, data2=data, op=nl.bitwise_and)


@breaks(Rule.OPERANDS, "unknown keyword {'mask'}")
def keyword_of_the_old_api(x):
    nisa.tensor_copy(dst=tile(4, 4), src=tile(4, 4), mask=None)


@breaks(Rule.OPERANDS, "too many operands")
def operand_given_twice(x):
    nisa.tensor_copy(tile(4, 4), dst=tile(4, 4))


@breaks(Rule.OPERANDS, "unequal sizes")
def dma_left_to_broadcasting(x):
    nisa.dma_copy(dst=tile(128, 512), src=x[:1])


@breaks(Rule.OPERANDS, "neither casts")
def cast_by_hardware_descriptors(x):
    nisa.dma_copy(tile(128, 512, dtype=nl.float16), x, dge_mode=nisa.dge_mode.hwdge)


@breaks(Rule.OPERANDS, "needs Trn3")
def priority_on_trn2(x):
    nisa.dma_copy(tile(128, 512), x, priority=0)


@breaks(Rule.OPERANDS, "only it on GpSimd")
def sum_on_gpsimd(x):
    nisa.tensor_scalar(tile(4, 4), tile(4, 4), nl.add, 1.0, engine=nisa.engine.gpsimd)


@breaks(Rule.MEMORY, "cannot be in PSUM")
def psum_copied_by_gpsimd(x):
    nisa.tensor_copy(tile(4, 4), psum(4, 4), nisa.engine.gpsimd)


@breaks(Rule.TYPES, "predicate is an unsigned")
def float_predicate(x):
    nisa.tensor_copy_predicated(tile(4, 4), 0.0, tile(4, 4))


@breaks(Rule.TYPES, "does not cast")
def predicated_cast(x):
    half, predicate = tile(4, 4, dtype=nl.float16), tile(4, 4, dtype=nl.uint8)
    nisa.tensor_copy_predicated(half, tile(4, 4), predicate)


@breaks(Rule.OPERANDS, "only a number may be reversed")
def reversed_predicate_on_a_tile(x):
    predicate = tile(4, 4, dtype=nl.uint8)
    nisa.tensor_copy_predicated(tile(4, 4), tile(4, 4), predicate, reverse_pred=True)


@breaks(Rule.TYPES, "cores disagree", cores=2)
def result_named_by_its_core(x):
    return nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name=f"out{nl.program_id()}")


@breaks(Rule.OPERANDS, "expected a oob_mode")
def integer_for_an_enum(x):
    nisa.dma_copy(dst=tile(128, 512), src=x, oob_mode=1)


@breaks(Rule.OPERANDS, "cannot run this instruction")
def sum_on_the_tensor_engine(x):
    data, engine = tile(4, 4), nisa.engine.tensor
    nisa.tensor_tensor(dst=data, data1=data, data2=data, op=nl.add, engine=engine)


@breaks(Rule.OPERANDS, "not a string")
def string_for_a_buffer(x):
    tile(4, 4, buffer="sbuf")


@breaks(Rule.OPERANDS, "a Handle is not a tensor")
def return_value_as_data(x):
    inverse = nisa.reciprocal(dst=tile(4, 4), data=tile(4, 4))
    nisa.tensor_copy(dst=tile(4, 4), src=inverse)


@breaks(Rule.OPERANDS, "cannot steer Python")
def branch_on_contents(x):
    return x if tile(1, 1) else None


@breaks(Rule.OPERANDS, "overlaps an input")
def partial_overlap(x):
    data = tile(4, 4)
    nisa.tensor_copy(dst=data[:, 1:], src=data[:, :3])


@breaks(Rule.OPERANDS, "only trailing free axes")
def reduction_over_partitions(x):
    nisa.tensor_reduce(dst=tile(4, 1), op=nl.add, data=tile(4, 4), axis=0)


@breaks(Rule.OPERANDS, "the value's type")
def float_into_an_integer_tile(x):
    nisa.memset(dst=tile(4, 4, dtype=nl.int32), value=0.0)


@breaks(Rule.OPERANDS, "needs Trn2", generation=2)
def range_select_on_trn1(x):
    select(tile(4, 4))
