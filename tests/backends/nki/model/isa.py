"""``nki.isa``: the instructions that the kernels use, with AWS's parameters in order.

An option that the model has no meaning for raises NotImplementedError.
"""

from . import enums as _enums
from . import machine as _machine
from .arithmetic import activation as activation
from .arithmetic import range_select as range_select
from .arithmetic import reciprocal as reciprocal
from .arithmetic import scalar_tensor_tensor as scalar_tensor_tensor
from .arithmetic import tensor_reduce as tensor_reduce
from .arithmetic import tensor_scalar as tensor_scalar
from .arithmetic import tensor_scalar_reduce as tensor_scalar_reduce
from .arithmetic import tensor_tensor as tensor_tensor
from .moves import dma_copy as dma_copy
from .moves import iota as iota
from .moves import memset as memset
from .moves import tensor_copy as tensor_copy
from .moves import tensor_copy_predicated as tensor_copy_predicated
from .products import nc_matmul as nc_matmul
from .products import nc_transpose as nc_transpose
from .searches import max8 as max8
from .searches import nc_find_index8 as nc_find_index8
from .searches import nc_match_replace8 as nc_match_replace8
from .searches import nc_n_gather as nc_n_gather

engine, reduce_cmd, nc_version = _enums.Engine, _enums.Command, _enums.Version
oob_mode, dge_mode, matmul_perf_mode = _enums.OobMode, _enums.DgeMode, _enums.PerfMode


def get_nc_version():
    return nc_version(_machine.machine.generation)
