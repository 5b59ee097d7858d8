"""The chip: its settings, its cores, and ``nki.jit``, which runs a kernel on them."""

import dataclasses
import functools
import threading

import numpy as np
import threadpoolctl

from . import frameworks
from .errors import Rule, RuleError, require
from .tensors import NOBODY, NUMPY_DTYPES, ON_CHIP, Buffer, Tensor

KIB = 1024
SBUF_BYTES = {2: 192 * KIB, 3: 224 * KIB, 4: 256 * KIB}  # per partition
RESERVED_BYTES = 17 * KIB
BANK_BYTES, BANKS = 2 * KIB, 8


@dataclasses.dataclass
class Machine:
    """Settings cover what differs between chips and what AWS leaves unspecified."""

    generation: int = 3
    cores: int = 2
    maximum_drops_nan: bool = False
    sums_after_cast: bool = False
    launches: list = dataclasses.field(default_factory=list)  # the kernels' names
    programs: set = dataclasses.field(default_factory=set)  # what NKI would compile
    instructions: int = 0


class Core:
    """One run of a kernel's body."""

    def __init__(self, machine, number, shared):
        self.machine = machine
        self.number = number
        self.clock = 0
        self.accumulator = np.zeros(128, np.float32)
        self.accumulator_written = np.zeros(128, bool)
        self._shared = shared
        self._shared_count = 0
        self._tiles = []

    def allocate(self, shape, dtype, buffer):
        if buffer is Buffer.SHARED_HBM:
            return self._allocate_shared(shape, dtype)
        tensor = Tensor.allocate(np.empty(shape, NUMPY_DTYPES[dtype]), dtype, buffer)
        if buffer in ON_CHIP:
            self._tiles.append(tensor._allocation)
        return tensor

    def _allocate_shared(self, shape, dtype):
        if self._shared_count == len(self._shared):
            values = np.empty(shape, NUMPY_DTYPES[dtype])
            self._shared.append(Tensor.allocate(values, dtype, Buffer.SHARED_HBM))
        tensor = self._shared[self._shared_count]
        self._shared_count += 1
        same = tensor.shape == shape and tensor.dtype == dtype
        require(same, Rule.TYPES, "the cores disagree about a shared tensor")
        return tensor

    def check_capacity(self):
        """Count each tile from its first use to its last, as a compiler could."""
        usable = SBUF_BYTES[self.machine.generation] - RESERVED_BYTES
        for buffer, unit, limit, units in (
            (Buffer.SBUF, 1, usable, "bytes per partition"),
            (Buffer.PSUM, BANK_BYTES, BANKS, "banks"),
        ):
            changes = np.zeros(self.clock + 2, np.int64)
            for tile in self._tiles:
                if tile.buffer is buffer and tile.first_use is not None:
                    cost = -(-tile.partition_bytes // unit)
                    changes[tile.first_use] += cost
                    changes[tile.last_use + 1] -= cost
            peak = changes.cumsum().max()
            message = f"{buffer.name} holds {limit} {units}, not {peak}"
            require(peak <= limit, Rule.CAPACITY, message)


machine = Machine()
core = None  # the one whose body is running
_busy = threading.Lock()
_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def jit(kernel):
    @functools.wraps(kernel)
    def launch(*arguments):
        return frameworks.call(functools.partial(_run, kernel), arguments)

    return launch


def _run(kernel, arguments):
    global core
    arguments = [_admit(argument) for argument in arguments]
    shared = []
    # On tiles this small, BLAS threads only spin.
    with _busy, np.errstate(all="ignore"), _thread_pools().limit(limits=1):
        machine.launches.append(kernel.__name__)
        machine.programs.add((kernel.__name__, *map(_signature, arguments)))
        try:
            for number in range(machine.cores):
                core = Core(machine, number, shared)
                results = kernel(*arguments)
                core.check_capacity()
                machine.instructions += core.clock
        finally:
            core = None
    if isinstance(results, tuple):
        return tuple(map(_release, results))
    return _release(results)


def _admit(argument):
    if not isinstance(argument, np.ndarray):
        _check_constant(argument)
        return argument
    dtype = argument.dtype.name
    require(dtype in NUMPY_DTYPES, Rule.TYPES, f"NKI has no {dtype}")
    require(argument.ndim and argument.size, Rule.TYPES, "an empty or 0-d argument")
    dense = argument.flags.c_contiguous and argument.flags.aligned
    require(dense, Rule.VIEWS, "an argument must be dense and aligned")
    return Tensor.allocate(argument, dtype, Buffer.ARGUMENT)


def _check_constant(argument):
    if type(argument) is tuple:
        for item in argument:
            _check_constant(item)
    elif type(argument) not in (int, float, bool, str, type(None)):
        kind = type(argument).__name__
        raise RuleError(Rule.TYPES, f"a {kind} is not a compile-time constant")


def _signature(argument):
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    return argument


def _release(result):
    require(
        isinstance(result, Tensor) and result.buffer is Buffer.SHARED_HBM,
        Rule.TYPES,
        "a result must be a tensor in shared_hbm",
    )
    whole = result._values.base is None
    require(whole, Rule.TYPES, "a result must be an allocation, not a view of one")
    written = result._writers.min() != NOBODY
    require(written, Rule.UNWRITTEN, "a result has unwritten elements")
    return result._values
