"""Allocations and the views of them that a kernel may take."""

import dataclasses
import enum
import math

import ml_dtypes
import numpy as np

from .errors import Rule, RuleError, require

FLOATS = ("float32", "bfloat16", "float16")
INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
NUMPY_DTYPES = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in (*FLOATS, *INTEGERS, "int64", "bool")
}

# An element's last writer. In shared HBM it is FIRST_CORE plus the core's number.
NOBODY, INSTRUCTION, MATMUL, FIRST_CORE = range(4)


class Buffer(enum.Enum):
    SBUF = enum.auto()
    PSUM = enum.auto()
    PRIVATE_HBM = enum.auto()
    SHARED_HBM = enum.auto()
    ARGUMENT = enum.auto()


ON_CHIP = (Buffer.SBUF, Buffer.PSUM)
HBM = (Buffer.PRIVATE_HBM, Buffer.SHARED_HBM, Buffer.ARGUMENT)


@dataclasses.dataclass(slots=True, eq=False)
class Allocation:
    buffer: Buffer
    partition_bytes: int
    address: int
    size: int
    complete: bool = False  # known to be wholly written, which saves looking
    first_use: int | None = None
    last_use: int | None = None


@dataclasses.dataclass(frozen=True)
class Gather:
    """The view that ``vector_select`` gives. Only DMA can read it."""

    table: "Tensor"
    rows: "Tensor"


class Tensor:
    """A view. Its contents cannot steer Python, so it offers no way to read them."""

    __slots__ = ("_allocation", "_start", "_values", "_writers", "dtype", "shape")

    def __init__(self, allocation, values, writers, dtype, start=0):
        self._allocation = allocation
        self._values = values
        self._writers = writers
        self._start = start
        self.dtype = dtype
        self.shape = values.shape

    @classmethod
    def allocate(cls, values, dtype, buffer):
        known = buffer is Buffer.ARGUMENT
        allocation = Allocation(
            buffer, values[0].nbytes, values.ctypes.data, values.size, known
        )
        writers = np.full(values.shape, INSTRUCTION if known else NOBODY, np.uint8)
        return cls(allocation, values, writers, dtype)

    @property
    def buffer(self):
        return self._allocation.buffer

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return self._values.size

    def __bool__(self):
        raise RuleError(Rule.OPERANDS, "a tensor cannot steer Python")

    def __getitem__(self, index):
        index = list(index) if isinstance(index, tuple) else [index]
        for at in [at for at, item in enumerate(index) if item is ...][:1]:
            index[at : at + 1] = [slice(None)] * (self.ndim + 1 - len(index))
        require(len(index) <= self.ndim, Rule.VIEWS, "too many indices")
        spans = [
            _span(item, size) for item, size in zip(index, self.shape, strict=False)
        ]
        on_chip = self.buffer in ON_CHIP
        if on_chip:
            require(spans[0].step == 1, Rule.VIEWS, "a stride across partitions")
        kept, rank = list(spans), self.ndim
        for axis in range(on_chip, len(index)):
            if type(index[axis]) is int and rank > 1 + on_chip:
                kept[axis], rank = index[axis], rank - 1
        kept = tuple(kept)
        start = self._start + spans[0].start if on_chip else 0
        values, writers = self._values[kept], self._writers[kept]
        return Tensor(self._allocation, values, writers, self.dtype, start)

    def slice(self, dim, start, end, step=1):
        return self[(*[slice(None)] * dim, slice(start, end, step))]

    def reshape_dim(self, dim, shape):
        rest = math.prod(size for size in shape if size != -1)
        shape = [self.shape[dim] // rest if size == -1 else size for size in shape]
        return self.reshape((*self.shape[:dim], *shape, *self.shape[dim + 1 :]))

    def reshape(self, shape):
        require(
            math.prod(shape) == self._values.size and min(shape) > 0,
            Rule.VIEWS,
            "a reshape must keep the size",
        )
        self._spare_partitions(shape[0] == self.shape[0] and len(shape) > 1)
        try:
            return self._map(lambda array: np.reshape(array, shape, copy=False))
        except ValueError:
            raise RuleError(Rule.VIEWS, "this reshape would copy") from None

    def permute(self, dims):
        self._spare_partitions(dims[0] == 0)
        return self._map(lambda array: array.transpose(dims))

    def expand_dim(self, dim):
        self._spare_partitions(dim > 0)
        return self._map(lambda array: np.expand_dims(array, dim))

    def broadcast(self, dim, size):
        self._spare_partitions(dim > 0)
        require(self.shape[dim] == 1, Rule.VIEWS, "only a size-1 axis broadcasts")
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return self._map(lambda array: np.broadcast_to(array, shape))

    def view(self, dtype):
        old, new = self._values.dtype, NUMPY_DTYPES[dtype]
        require(
            self._values.strides[-1] == old.itemsize or self.shape[-1] == 1,
            Rule.VIEWS,
            "reinterpreting needs a contiguous last axis",
        )
        if new.itemsize != old.itemsize:
            raise NotImplementedError("the model has only views of equal width")
        values = self._values.view(new)
        return Tensor(self._allocation, values, self._writers, dtype, self._start)

    def vector_select(self, dim, vector_offset):
        require(self.buffer in HBM, Rule.MEMORY, "rows are gathered from HBM")
        require(dim == 0, Rule.VIEWS, "rows are gathered along axis 0")
        return Gather(self, vector_offset)

    def _spare_partitions(self, spared):
        require(
            spared or self.buffer not in ON_CHIP,
            Rule.VIEWS,
            "a view cannot change the partition axis",
        )

    def _map(self, change):
        values, writers = change(self._values), change(self._writers)
        return Tensor(self._allocation, values, writers, self.dtype, self._start)


def _span(item, size):
    """Turn one index into a slice. Unlike NumPy's, it neither clamps nor wraps."""
    if type(item) is int:
        item = slice(item, item + 1)
    require(type(item) is slice, Rule.VIEWS, "an index must be an int or a slice")
    start = 0 if item.start is None else item.start
    stop = size if item.stop is None else item.stop
    step = 1 if item.step is None else item.step
    if not (0 <= start < stop <= size and step >= 1):
        raise RuleError(Rule.VIEWS, f"{item} is empty or outside an axis of {size}")
    return slice(start, stop, step)
