"""Link a call's launches once, and start them again on other arrays.

Filling in the jobs takes far longer than a decoding step does on the GPU. Between the
layers of a model only their addresses differ, so only those are written anew.
"""

from collections.abc import Callable, Iterator
from ctypes import Structure, c_void_p, sizeof
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from portakern._contract.backend import Run, allocate
from portakern._contract.calls import Call, Results
from portakern._contract.fields import FIELDS, PATHS, options_set, replace
from portakern._contract.gpu_memory import (
    ALIGNMENT,
    GpuMemory,
    Started,
    memory_of,
    watched,
)
from portakern_cupy.runtime.gpu import Gpu, Hardware, gpu_at
from portakern_cupy.runtime.memory import CupyMemory
from portakern_cupy.runtime.queue import SLOT_BITS, Enqueue, Launch, LaunchQueue

MOST_PROGRAMS = 16  # for each form

_WORD = sizeof(c_void_p)


class _Linked(NamedTuple):
    function: Any
    grid: tuple[int]
    block: tuple[int]
    shared_bytes: int
    job: bytes
    dtype: np.dtype[np.void]  # CuPy refuses ctypes, but passes one element by value.
    pointers: list[tuple[int, int, int]]  # a word of the job, an array, an offset


class Program:
    """Every kernel is compiled first, so a call that declines has written nothing.

    Its arrays are numbered: the call's own, then new results, then workspaces.
    """

    def __init__(
        self, gpu: Gpu, queue: LaunchQueue, given: list[int], returned: Results
    ) -> None:
        addresses = *given, *queue.results, *queue.workspaces
        slots = {x >> SLOT_BITS: (number, x) for number, x in enumerate(addresses)}
        self.new = [*queue.results.values()]
        self.returned = [x and slots[x.address >> SLOT_BITS][0] for x in returned]
        self._gpu, self._workspaces = gpu, [*queue.workspaces.values()]
        self._launches = [_link(gpu, launch, slots) for launch in queue.launches]

    def launch(self, memory: GpuMemory, addresses: list[int]) -> None:
        """Start the kernels. `addresses` has all but those of the workspaces."""
        gpu = self._gpu
        if self._workspaces:
            _owner, places = memory.workspaces(gpu.index, self._workspaces)
            addresses += places
        handle = memory.stream(gpu.index)
        stream = None if handle is None else gpu.stream(handle)
        for function, grid, block, shared, template, dtype, pointers in self._launches:
            job = bytearray(template)
            words = memoryview(job).cast("Q")
            for word, number, offset in pointers:
                words[word] = addresses[number] + offset
            function(grid, block, (np.frombuffer(job, dtype),), shared, stream)


def _link(gpu: Gpu, launch: Launch, slots: dict[int, tuple[int, int]]) -> _Linked:
    kernel, blocks, threads, struct = launch
    job, (dtype, places) = bytes(struct), _layout(type(struct))
    words, pointers = memoryview(job).cast("Q"), []
    for word in places:
        if address := words[word]:
            number, start = slots[address >> SLOT_BITS]
            pointers.append((word, number, address - start))
    sizes = (blocks,), (threads,), kernel.shared_bytes
    return _Linked(gpu.load(kernel), *sizes, job, dtype, pointers)


@cache
def _layout(struct: type[Structure]) -> tuple[np.dtype[np.void], list[int]]:
    return np.dtype((np.void, sizeof(struct))), [x // _WORD for x in _pointers(struct)]


def _pointers(kind: Any) -> Iterator[int]:
    if kind is c_void_p:
        yield 0
    for name, part in getattr(kind, "_fields_", ()):
        yield from (getattr(kind, name).offset + x for x in _pointers(part))


class _Programs:
    """Runs the calls of one form. It holds no array, and threads can share it."""

    def __init__(self, prepare: Callable[[Hardware, Any], Enqueue], form: Call) -> None:
        # A form does not name its device, so preparing waits for a call.
        self._prepared = cache(lambda gpu: prepare(gpu.hardware, form))
        fields, paths, given = FIELDS[type(form)], PATHS[type(form)], options_set(form)
        self._names = [
            n for n, x in fields.items() if x.written or (x.axes and n in given)
        ]
        self._arrays = attrgetter(*(paths[n] for n in self._names))
        numbers = (paths[n] for n in given if not fields[n].axes)
        self._numbers = attrgetter("__class__", *numbers)
        self._found: Callable[..., list[Program]] = lru_cache(MOST_PROGRAMS)(
            lambda *_: []
        )

    def __call__(self, call: Call) -> Results:
        lender = memory_of(call.q)
        gpu = gpu_at((lender or CupyMemory).device(call.q))
        memory = lender or gpu.memory
        arrays, addresses = [], []
        layouts: list[Any] = []
        for array in self._arrays(call):
            if array is None:
                layouts.append(None)
                continue
            address, strides = memory.locate(array)
            arrays.append(array)
            addresses.append(address)
            layouts.append((array.shape, strides, array.dtype, address % ALIGNMENT))
        found = self._found(gpu, self._numbers(call), *layouts)
        with gpu.device:
            if not found:
                found.append(self._record(gpu, call, layouts))
            program, empty = found[0], partial(memory.empty, gpu.index)
            new = [allocate(empty, *result) for result in program.new]
            program.launch(memory, addresses + [memory.locate(x)[0] for x in new])
        if watched.starts is not None:
            watched.starts.append(
                Started(addresses, new, partial(program.launch, memory))
            )
        arrays += new
        return tuple([None if at is None else arrays[at] for at in program.returned])

    def _record(self, gpu: Gpu, call: Call, layouts: list[Any]) -> Program:
        queue, named = LaunchQueue(), zip(self._names, layouts, strict=True)
        given = {name: queue.stand_in(*layout) for name, layout in named if layout}
        returned = self._prepared(gpu)(queue, replace(call, **given))
        return Program(gpu, queue, [x.address for x in given.values()], returned)


def as_programs(prepare: Callable[[Hardware, Any], Enqueue]) -> Callable[[Any], Run]:
    return partial(_Programs, prepare)
