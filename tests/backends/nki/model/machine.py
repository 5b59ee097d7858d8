"""The chip: its settings, its cores, and ``nki.jit``, which runs a kernel on them."""

import collections
import dataclasses
import functools
import inspect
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
    bools_as_bytes: bool = False  # as some versions of torch-neuronx pass them
    cautious: bool = False  # whether `Rule.CAUTION` holds
    launches: list = dataclasses.field(default_factory=list)  # the kernels' names
    programs: set = dataclasses.field(default_factory=set)  # what NKI would compile
    instructions: int = 0
    issued: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    loads: list = dataclasses.field(default_factory=list)  # of each core of each launch


class Core:
    """One run of a kernel's body."""

    def __init__(self, machine, number, shared):
        self.machine = machine
        self.number = number
        self.clock = 0
        self.accumulator = np.zeros(128, np.float32)
        self.accumulator_written = np.zeros(128, bool)
        self.vector_accumulator = np.zeros(128, np.float32)
        self.vector_reduction = None  # the operator and partitions that filled it
        self.stored = set()  # the shared allocations that it has written to
        self._shared = shared
        self._shared_count = 0
        self._tiles = []

    def allocate(self, shape, dtype, buffer, name):
        if buffer is Buffer.SHARED_HBM:
            return self._allocate_shared(shape, dtype, name)
        tensor = Tensor.allocate(np.empty(shape, NUMPY_DTYPES[dtype]), dtype, buffer)
        if buffer in ON_CHIP:
            self._tiles.append(tensor._allocation)
        return tensor

    def _allocate_shared(self, shape, dtype, name):
        if self.machine.cautious:
            require(name, Rule.CAUTION, "a shared tensor with no name")
            require(not self.clock, Rule.CAUTION, "a shared tensor allocated late")
        if self._shared_count == len(self._shared):
            taken = name and name in dict(self._shared)
            require(not taken, Rule.TYPES, "two shared tensors of one name")
            values = np.empty(shape, NUMPY_DTYPES[dtype])
            self._shared.append(
                (name, Tensor.allocate(values, dtype, Buffer.SHARED_HBM))
            )
        first_name, tensor = self._shared[self._shared_count]
        self._shared_count += 1
        same = (first_name, tensor.shape, tensor.dtype) == (name, shape, dtype)
        require(same, Rule.TYPES, "the cores disagree about a shared tensor")
        return tensor

    def check_stores(self):
        stored = len(self.stored) == len(self._shared) or not self.machine.cautious
        require(stored, Rule.CAUTION, "a core with no store to a shared tensor")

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
    def launch(*arguments, **keywords):
        if keywords:
            bound = inspect.signature(kernel).bind(*arguments, **keywords)
            bound.apply_defaults()
            arguments = bound.args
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
                core.check_stores()
                machine.instructions += core.clock
                machine.loads.append(core.clock)
        finally:
            core = None
    if isinstance(results, tuple):
        return tuple(map(_release, results))
    return _release(results)


def _admit(argument):
    if not isinstance(argument, np.ndarray):
        _check_constant(argument)
        return argument
    if argument.dtype == bool and machine.bools_as_bytes:
        argument = argument.view(np.uint8)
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
