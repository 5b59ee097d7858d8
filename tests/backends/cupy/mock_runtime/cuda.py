"""CUDA's runtime and driver, as CuPy's thin wrappers present them."""

# ruff: noqa: N802

import ctypes
import itertools
import json
import traceback
from collections import Counter
from typing import NamedTuple

_POISON = 0xFF
_ALIGNMENT = 512
_DEVICE_TO_HOST = 2
# An H100, by the numbers of cudaDeviceAttr.
_ATTRIBUTES = {1: 1024, 16: 132, 75: 9, 76: 0, 81: 228 * 1024, 97: 227 * 1024, 115: 1}
_DYNAMIC_SHARED_BYTES = 8  # among a function's attributes
_FIRST_STREAM = 16  # Lower numbers name the default streams.


class Launch(NamedTuple):
    name: str
    stream: int


class Cuda:
    """Each public method stands in for the function of its name.

    Work is done at once, unless its stream is capturing. An exception cannot pass
    through CuPy's C code, so it is kept in `faults`.
    """

    def __init__(self):
        self.notes_launches = self.emulates = True
        self.launches, self.faults = [], []
        self.calls = Counter()  # of those that allocate or wait
        self._handles = itertools.count(_FIRST_STREAM)
        self._objects, self._memory, self._captures, self._shared_bytes = {}, {}, {}, {}
        self._strict = set()

    def _new(self, value=None):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _enqueue(self, stream, work):
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def _allocate(self, size):
        buffer = ctypes.create_string_buffer(size + _ALIGNMENT)
        ctypes.memset(buffer, _POISON, len(buffer))
        address = -(-ctypes.addressof(buffer) // _ALIGNMENT) * _ALIGNMENT
        self._memory[address] = buffer
        return address

    def _wait(self):
        self.calls["wait"] += 1
        assert not self._captures, "a wait during a capture"

    def _fault(self):
        self.faults.append(traceback.format_exc())

    def _ensure_context(self): ...

    def getDevice(self):
        return 0

    def setDevice(self, device):
        assert device == 0

    def getDeviceCount(self):
        return 1

    def getDeviceProperties(self, device):
        return {"name": b"Mock H100"}

    def deviceGetAttribute(self, attribute, device):
        return _ATTRIBUTES.get(attribute, 0)

    def driverGetVersion(self):
        return 13000

    def memGetInfo(self):
        return 2**30, 2**30

    def pointerGetMemoryType(self, address):
        return 0  # It is asked only whether host memory is pinned.

    def malloc(self, size):
        self.calls["malloc"] += 1
        assert not self._strict, "cudaMalloc during a capture that forbids it"
        return self._allocate(size)

    def free(self, address):
        self._wait()
        del self._memory[address]

    def hostAlloc(self, size, flags):
        return self._allocate(size)

    def freeHost(self, address):
        del self._memory[address]

    def mallocAsync(self, size, stream):
        self.calls["malloc in graph" if stream in self._captures else "malloc"] += 1
        return self._allocate(size)

    def freeAsync(self, address, stream):
        if stream in self._captures:  # The graph keeps the address.
            self.calls["free in graph"] += 1
        else:
            del self._memory[address]

    def memcpy(self, target, source, size, kind):
        self._wait()
        ctypes.memmove(target, source, size)

    def memcpyAsync(self, target, source, size, kind, stream):
        self.calls["copy"] += 1
        if kind == _DEVICE_TO_HOST:  # It waits unless the host's memory is pinned.
            self._wait()
        self._enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def memsetAsync(self, address, byte, size, stream):
        self._enqueue(stream, lambda: ctypes.memset(address, byte, size))

    def deviceSynchronize(self):
        self._wait()

    def streamCreateWithFlags(self, flags):
        return self._new()

    def streamCreateWithPriority(self, flags, priority):
        return self._new()

    def streamDestroy(self, stream): ...

    def streamSynchronize(self, stream):
        self._wait()

    def streamIsCapturing(self, stream):
        return stream in self._captures

    def streamBeginCapture(self, stream, optional):
        self._captures[stream] = []
        given, mode = (ctypes.c_int * 2).from_address(optional)
        if given and mode != 2:  # cudaStreamCaptureModeRelaxed
            self._strict.add(stream)

    def streamEndCapture(self, stream):
        self._strict.discard(stream)
        return self._new(self._captures.pop(stream))

    def graphInstantiate(self, graph):
        return self._new(self._objects[graph])

    def graphLaunch(self, graph, stream):
        for work in self._objects[graph]:
            work()

    def graphDestroy(self, graph): ...

    def graphExecDestroy(self, graph): ...

    def eventCreateWithFlags(self, flags):
        return self._new()

    def eventRecord(self, event, stream): ...

    def eventQuery(self, event):
        return 0

    def eventSynchronize(self, event):
        self._wait()

    def eventElapsedTime(self, start, stop):
        return 1000.0

    def eventDestroy(self, event): ...

    def moduleLoadData(self, image):
        return self._new(json.loads(image))

    def moduleUnload(self, module): ...

    def moduleGetFunction(self, module, name):
        return self._new((self._objects[module], name))

    def funcSetAttribute(self, function, attribute, value):
        assert attribute == _DYNAMIC_SHARED_BYTES
        assert value <= _ATTRIBUTES[97]
        self._shared_bytes[self._objects[function]] = value

    def launchKernel(self, function, *geometry):
        if not self.notes_launches:
            return
        blocks, _, _, threads, _, _, shared_bytes, stream, arguments, _ = geometry
        source, name = kernel = self._objects[function]
        self.launches.append(Launch(name, stream))
        if not (source and self.emulates):  # CuPy's own have no source.
            return
        from tests.backends.cupy.emulator import build

        assert geometry[1:3] == geometry[4:6] == (1, 1)
        assert shared_bytes <= self._shared_bytes.get(kernel, 48 * 1024)
        first = ctypes.c_void_p.from_address(arguments).value
        job = ctypes.string_at(first, build.argument_bytes(source, name))
        rest = range(blocks), threads, job, shared_bytes, "ascending"
        self._enqueue(stream, lambda: build.launch(source, name, *rest))
