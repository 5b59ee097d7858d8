"""The model takes the documented spellings of the instructions that it has."""

import inspect

import numpy as np
import pytest

from tests.backends.nki.model import isa as nisa
from tests.backends.nki.model import language as nl
from tests.backends.nki.test_model_values import ROW, compute, top_eight

# In NKI 0.7, each of these is followed by `name`.
PARAMETERS = {
    "dma_copy": "dst src priority oob_mode dge_mode engine",
    "tensor_copy": "dst src engine",
    "tensor_copy_predicated": "dst src predicate reverse_pred",
    "memset": "dst value engine",
    "iota": "dst pattern offset channel_multiplier",
    "tensor_tensor": "dst data1 data2 op engine",
    "tensor_scalar": "dst data op0 operand0 reverse0 op1 operand1 reverse1 engine",
    "tensor_scalar_reduce": "dst data op0 operand0 reduce_op reduce_res reverse0 "
    "reduce_cmd reduce_init reduce_res_negate",
    "scalar_tensor_tensor": "dst data op0 operand0 op1 operand1 reverse0 reverse1 "
    "reduce_cmd reduce_op reduce_res",
    "tensor_reduce": "dst op data axis negate keepdims",
    "reciprocal": "dst data",
    "activation": "dst op data bias scale reduce_op reduce_res reduce_cmd engine",
    "range_select": "dst on_true_tile comp_op0 comp_op1 bound0 bound1 reduce_cmd "
    "reduce_res reduce_op range_start on_false_value",
    "nc_matmul": "dst stationary moving is_stationary_onezero is_moving_onezero "
    "is_transpose accumulate tile_position tile_size perf_mode",
    "nc_transpose": "dst data engine",
    "max8": "dst src",
    "nc_find_index8": "dst data vals",
    "nc_match_replace8": "dst data vals imm dst_idx",
    "nc_n_gather": "dst data indices",
}


def test_every_instruction_has_the_documented_parameters():
    instructions = {n: x for n, x in vars(nisa).items() if hasattr(x, "__wrapped__")}
    parameters = {n: inspect.signature(x).parameters for n, x in instructions.items()}
    assert {name: " ".join(x) for name, x in parameters.items()} == PARAMETERS


def like(data, dtype=nl.float32, buffer=nl.sbuf):
    return nl.ndarray(data.shape, dtype, buffer=buffer, name="scratch")


def positional_with_a_name(dst, data):
    nisa.tensor_copy(dst, data, nisa.engine.scalar, "copy")


def reversed_sides(dst, data):
    nisa.tensor_scalar(dst, data, nl.subtract, 10.0, True, nl.subtract, 1.0, True)


def reversed_tile(dst, data):
    nisa.scalar_tensor_tensor(dst, data, nl.add, 5, nl.subtract, data, reverse1=True)


def negated_reduction(dst, data):
    nisa.tensor_reduce(dst[..., nl.ds(0, 1)], nl.maximum, data, [1], True, True)
    nisa.memset(dst.slice(1, 1, 2), float(nl.num_programs()), nisa.engine.gpsimd)


def sum_beside_an_update(dst, data):
    sums = {"reduce_op": nl.add, "reduce_res": dst[:, 0]}
    nisa.scalar_tensor_tensor(like(data), data, nl.multiply, 2, nl.add, data, **sums)
    again = {"reduce_cmd": nisa.reduce_cmd.reduce, "reduce_res_negate": True}
    nisa.tensor_scalar_reduce(like(data), data, nl.add, 0, nl.add, dst[:, 1], **again)


def loaded_maximum(dst, data):
    for at, start in enumerate([-5.0, 5.0]):
        load = {"reduce_cmd": nisa.reduce_cmd.load_reduce, "reduce_init": start}
        nisa.tensor_scalar_reduce(
            like(data), data, nl.add, 1, nl.maximum, dst[:, at], **load
        )


def predicated(dst, data):
    first = like(data, nl.uint8)
    nisa.tensor_scalar(first, data, nl.less, 2.0)
    nisa.tensor_copy_predicated(dst, data, first)
    nisa.tensor_copy_predicated(dst, 7.0, first, reverse_pred=True)


def accumulation_by_default(dst, data):
    total = like(data, buffer=nl.psum)
    for _ in range(3):
        nisa.nc_matmul(total, data[:, 0], data, is_stationary_onezero=True)
    nisa.tensor_copy(dst, total)


def transposed_twice_on_the_vector_engine(dst, data):
    column = nl.ndarray((2, 1), nl.float32)
    nisa.nc_transpose(column, data, nisa.engine.vector)
    nisa.nc_transpose(dst, column, nisa.engine.vector)


def hardware_descriptors(dst, data):
    options = {"dge_mode": nisa.dge_mode.hwdge, "engine": nisa.engine.sync}
    nisa.dma_copy(dst.reshape_dim(1, (-1, 1)), data, **options)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (positional_with_a_name, [1, 3]),
        (reversed_sides, [-8, -6]),
        (reversed_tile, [-5, -5]),
        (negated_reduction, [-3, 1]),
        (sum_beside_an_update, [12, -16]),
        (loaded_maximum, [4, 5]),
        (predicated, [1, 7]),
        (accumulation_by_default, [3, 9]),
        (transposed_twice_on_the_vector_engine, [1, 3]),
        (hardware_descriptors, [1, 3]),
    ],
)
def test_spelling(step, expected):
    assert compute(step, [1, 3]).tolist() == expected


def test_replacement_lists_ties_in_descending_order():
    def replace(dst, data):
        nisa.nc_match_replace8(data, data, top_eight(data), -np.inf, dst)

    assert compute(replace, ROW, nl.uint32, (1, 8)).tolist()[:3] == [1, 2, 0]
