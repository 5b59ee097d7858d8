"""``nki.language``: dtypes, buffers, operator tokens and allocation."""

from . import machine as _machine
from .errors import Rule, require
from .operators import Operator
from .tensors import NUMPY_DTYPES, ON_CHIP, Buffer

float32, bfloat16, float16 = "float32", "bfloat16", "float16"
int8, int16, int32, bool_ = "int8", "int16", "int32", "bool"
uint8, uint16, uint32 = "uint8", "uint16", "uint32"

sbuf, psum = Buffer.SBUF, Buffer.PSUM
hbm = private_hbm = Buffer.PRIVATE_HBM
shared_hbm = Buffer.SHARED_HBM

# Tokens for ``op=``. They cannot be called: the forms that can are experimental.
globals().update(Operator.__members__)


def ndarray(shape, dtype, buffer=sbuf, name="", address=None):
    if address is not None:
        raise NotImplementedError("the model does not place tiles")
    require(type(buffer) is Buffer, Rule.OPERANDS, "a buffer is not a string")
    known = type(dtype) is str and dtype in NUMPY_DTYPES
    require(known, Rule.TYPES, f"NKI has no dtype {dtype!r}")
    sizes = all(type(size) is int and size > 0 for size in shape)
    require(sizes, Rule.TYPES, "a shape holds positive ints")
    if buffer in ON_CHIP:
        require(len(shape) >= 2, Rule.TYPES, "a tile has at least two axes")
        require(shape[0] <= 128, Rule.TYPES, "a tile has at most 128 partitions")
    return _machine.core.allocate(tuple(shape), dtype, buffer, name)


def ds(start, size):
    return slice(start, start + size)


def program_id(axis=0):
    require(axis == 0, Rule.OPERANDS, "the cores form one axis")
    return _machine.core.number


def num_programs(axes=0):
    require(axes == 0, Rule.OPERANDS, "the cores form one axis")
    return _machine.machine.cores
