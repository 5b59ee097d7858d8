"""Stand-ins for the few parts of CuPy that the adapter and the back end use."""

import itertools
from contextlib import contextmanager, nullcontext
from threading import get_ident
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import array_api_compat.numpy
import numpy as np

from portakern import _libraries
from portakern_cupy.runtime.gpu import Hardware
from tests.backends.cupy import toolkit
from tests.backends.cupy.emulator import build, memory
from tests.support.spies import forget_plans

GPUS = {
    "H100": Hardware(90, 132, 227 * 1024, 228 * 1024),
    "A100": Hardware(80, 108, 163 * 1024, 164 * 1024),
    "L4": Hardware(89, 58, 99 * 1024, 100 * 1024),
    "T4": Hardware(75, 40, 64 * 1024, 64 * 1024),
}
# So few that small calls reach both the large tiles and the splits.
FEW_PROCESSORS = 2


class Device:
    def __init__(self, hardware):
        self.id = 0
        self.entered = []
        self.compute_capability = str(hardware.capability)
        self.attributes = {
            "MultiProcessorCount": hardware.processors,
            "MaxSharedMemoryPerBlockOptin": hardware.block_shared_bytes,
            "MaxSharedMemoryPerMultiprocessor": hardware.processor_shared_bytes,
        }

    def __enter__(self):
        self.entered.append(get_ident())
        return self

    def __exit__(self, *details):
        self.entered.remove(get_ident())


class DeviceArray(np.ndarray):
    """Host memory with the attributes of a CuPy array."""

    device = None

    @property
    def data(self):
        return SimpleNamespace(
            ptr=self.ctypes.data, device_id=self.device and self.device.id
        )

    def get(self):
        return np.array(self)

    def __array_function__(self, function, types, arguments, options):
        return _on_device(
            super().__array_function__(function, types, arguments, options)
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if "out" in options:
            options["out"] = tuple(map(_for_cupy_kernel, options["out"]))
        inputs = map(_for_cupy_kernel, inputs)
        return _on_device(getattr(ufunc, method)(*inputs, **options))

    def __setitem__(self, index, value):
        _for_cupy_kernel(self)[index] = _for_cupy_kernel(value)

    def __getitem__(self, index):
        return _on_device(super().__getitem__(index))


def _for_cupy_kernel(value):
    """Unwrap an operand of CuPy's own array code, which assumes aligned elements."""
    if not isinstance(value, DeviceArray):
        return value
    steps = [step for step, n in zip(value.strides, value.shape, strict=True) if n > 1]
    if value.size and any(x % value.itemsize for x in (value.data.ptr, *steps)):
        raise build.KernelFaultError("misaligned access in one of CuPy's kernels")
    return np.asarray(value)


def _on_device(value):
    if isinstance(value, np.ndarray | np.generic) and type(value) is not DeviceArray:
        return np.asarray(value).view(DeviceArray)
    return value


class Namespace:
    """The array API on such arrays."""

    __name__ = "cupy"

    def __getattr__(self, name):
        member = getattr(array_api_compat.numpy, name)
        if isinstance(member, type) or not callable(member):
            return member

        def function(*arguments, device=None, **options):
            if name not in ("reshape", "broadcast_to", "permute_dims"):  # These view.
                arguments = map(_for_cupy_kernel, arguments)
            return _on_device(member(*arguments, **options))

        return function

    def asarray(self, values, dtype=None, device=None, copy=None):
        if isinstance(values, DeviceArray) and not copy:
            return _on_device(np.asarray(values, dtype))
        return _on_device(memory.copy_with_layout(np.array(values, dtype, order="C")))


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    source: str
    argument_bytes: int
    stream: object


class RawKernel:
    def __init__(self, machine, source, name):
        self._machine, self.source, self._name = machine, source, name
        self.max_dynamic_shared_size_bytes = 48 * 1024
        self.kernel = self

    def __call__(self, grid, block, arguments, shared_mem=0, stream=None):
        machine = self._machine
        (blocks,), (threads,), (struct,) = grid, block, arguments
        assert machine.current_device() == machine.device.id, (
            "the arrays' device must be made current"
        )
        assert type(struct) is np.ndarray
        assert struct.size == 1
        limit = self.max_dynamic_shared_size_bytes
        assert shared_mem <= limit <= machine.hardware.block_shared_bytes
        turn = next(machine.turns)
        order = machine.order or build.ORDERS[turn % len(build.ORDERS)]
        machine.launches.append(
            Launch(self._name, blocks, threads, self.source, struct.nbytes, stream)
        )
        if machine.dry:
            return
        source, ends = machine.edit(self.source), machine.ends or blocks
        watch = machine.watch_banks and "Tiling" in self._name
        rest = threads, struct.tobytes(), shared_mem, order, turn, watch
        if blocks <= 2 * ends:
            build.launch(source, self._name, range(blocks), *rest)
        else:
            build.launch(source, self._name, range(ends), *rest)
            build.launch(source, self._name, range(blocks - ends, blocks), *rest)


class Machine:
    """An emulated GPU. It is also what the back end gets in place of ``cupy``."""

    __version__ = "(emulated)"

    def __init__(self, hardware):
        self.hardware = hardware
        self.device = Device(hardware)
        self.current = 1  # Outside any ``with``, another device is the current one.
        self.order = None  # One of ORDERS. By default, launches take turns.
        self.edit = lambda source: source  # For planting faults.
        self.watch_banks = False  # Stop tiled kernels at any bank conflict. Slow.
        self.dry = False  # Only record launches, so that calls can be of any size.
        self.ends = None  # Run only this many blocks at each end of a grid.
        self.turns = itertools.count()
        self.launches = []
        self.allocations = []  # in bytes
        self.cuda = SimpleNamespace(
            Device=lambda *_: self.device,
            Stream=SimpleNamespace(from_external=lambda x: x.__cuda_stream__()[1]),
            get_current_stream=lambda *_: SimpleNamespace(
                ptr=0, synchronize=lambda: None
            ),
            alloc=self._alloc,
            compiler=SimpleNamespace(CompileException=SyntaxError),
            runtime=SimpleNamespace(
                is_hip=False,
                getDevice=self.current_device,
                driverGetVersion=lambda: 13000,
                getDeviceProperties=lambda _: {"name": b"Emulator"},
            ),
        )

    def RawModule(self, *, code, name_expressions):  # noqa: N802
        kernels = {name: RawKernel(self, code, name) for name in name_expressions}
        return SimpleNamespace(get_function=kernels.__getitem__)

    def empty(self, shape, dtype):
        assert self.current_device() == self.device.id, (
            "the arrays' device must be made current"
        )
        array = memory.empty(shape, dtype, poison=not self.dry)
        self.allocations.append(array.nbytes)
        return _on_device(array)

    def current_device(self):
        return self.device.id if get_ident() in self.device.entered else self.current

    def ndarray(self, shape, dtype):
        return self.empty(shape, dtype)

    def _alloc(self, size):
        array = self.empty((size,), np.uint8)
        return SimpleNamespace(ptr=array.ctypes.data, mem=array)

    def put(self, array):
        """Copy an array to the device, with its strides and alignment."""
        return _on_device(memory.copy_with_layout(np.asarray(array)))

    def untouched(self, shape, dtype):
        """Make an array of zeros that takes memory only where it is written."""
        return _on_device(memory.empty(shape, dtype, poison=False))

    def kernels(self):
        """Name the templates launched so far."""
        return [launch.name.partition("<")[0] for launch in self.launches]


@contextmanager
def emulate(gpu="H100", processors=FEW_PROCESSORS):
    """Send calls on arrays from `Machine.put` to the emulator."""
    toolkit.cuda_headers()
    toolkit.installed("cupy-cuda13x", "cupy")
    from portakern._libraries.cupy import CupyLibrary

    class Adapter(CupyLibrary):
        module = property(lambda _: machine)

        def for_temporaries(self):
            return nullcontext()

        def attempt(self, route, call, backend):
            """The portable back end takes these arrays for NumPy's."""
            return tuple(map(_on_device, super().attempt(route, call, backend)))

    machine = Machine(GPUS[gpu]._replace(processors=processors or GPUS[gpu].processors))
    with (
        mock.patch("portakern_cupy.runtime.gpu.import_cupy", return_value=machine),
        mock.patch("portakern_cupy.runtime.gpu._gpus", {}),
        mock.patch.object(DeviceArray, "device", machine.device),
        mock.patch.dict(_libraries.BY_TYPE, {DeviceArray: Adapter(Namespace())}),
    ):
        forget_plans()  # A replay does not know a real GPU's arrays from these.
        try:
            yield machine
        finally:
            forget_plans()  # They hold this machine and its adapter.
