"""Find a GPU and compile kernels for it. No other module imports CuPy."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from portakern._contract.backend import DeclinedError
from portakern_cupy.runtime.memory import CupyMemory
from portakern_cupy.runtime.source import read_source

_INSTALL = "install it with pip install 'portakern[cuda12]' or 'portakern[cuda13]'"
_OLDEST_CAPABILITY = 70  # for __grid_constant__
_SHARED_BYTES_BY_DEFAULT = 48 * 1024
_MOST_STREAMS = 64


class Hardware(NamedTuple):
    """What the choice of tiles and grids depends on."""

    capability: int  # 90 for sm_90
    processors: int
    block_shared_bytes: int
    processor_shared_bytes: int


class Kernel(NamedTuple):
    """One instance of a kernel template."""

    file: str
    name: str  # with its template arguments
    shared_bytes: int = 0


class Gpu:
    """One device and the kernels loaded on it."""

    def __init__(self, cupy: Any, device: Any) -> None:
        if cupy.cuda.runtime.is_hip:
            raise DeclinedError("its kernels are for NVIDIA GPUs, and CuPy uses ROCm")
        attributes = device.attributes
        self.cupy, self.device, self.memory = cupy, device, CupyMemory(cupy)
        self.index: int = device.id
        self.stream = lru_cache(_MOST_STREAMS)(self._stream)
        self.hardware = Hardware(
            int(device.compute_capability),
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            attributes["MaxSharedMemoryPerMultiprocessor"],
        )
        if self.hardware.capability < _OLDEST_CAPABILITY:
            raise DeclinedError(
                f"it needs sm_{_OLDEST_CAPABILITY} or later, "
                f"and the GPU is sm_{self.hardware.capability}"
            )
        self._loaded: dict[Kernel, Any] = {}
        self._failures: dict[Kernel, str] = {}

    def _stream(self, handle: int) -> Any:
        """Present another library's stream to CuPy."""
        theirs = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        return self.cupy.cuda.Stream.from_external(theirs)

    def load(self, kernel: Kernel) -> Any:
        """Return a function that launches it. This device must be the current one."""
        if kernel in self._loaded:
            return self._loaded[kernel]
        if kernel in self._failures:
            raise DeclinedError(self._failures[kernel])
        try:
            module = self.cupy.RawModule(
                code=read_source(kernel.file), name_expressions=[kernel.name]
            )
            function = module.get_function(kernel.name)
        except self.cupy.cuda.compiler.CompileException as error:
            # Remembered, or each call would compile for seconds before falling back.
            self._failures[kernel] = f"NVRTC could not compile {kernel.name}: {error}"
            raise DeclinedError(self._failures[kernel]) from error
        except (ImportError, OSError, RuntimeError) as error:
            raise DeclinedError(
                f"CuPy could not build or load a kernel ({error}); "
                f"if NVRTC is missing, {_INSTALL}"
            ) from error
        if kernel.shared_bytes > _SHARED_BYTES_BY_DEFAULT:
            function.max_dynamic_shared_size_bytes = kernel.shared_bytes
        return self._loaded.setdefault(kernel, function.kernel)


_gpus: dict[int, Gpu] = {}


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeclinedError(f"CuPy cannot be imported ({error}); {_INSTALL}") from error
    return cupy


def gpu_at(index: int) -> Gpu:
    if index not in _gpus:
        cupy = import_cupy()
        _gpus.setdefault(index, Gpu(cupy, cupy.cuda.Device(index)))
    return _gpus[index]


def describe() -> str:
    """Name the current GPU, once a small kernel has been built for it."""
    cupy = import_cupy()
    try:
        device = cupy.cuda.Device()
        name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    except RuntimeError as error:
        raise DeclinedError(f"CuPy finds no usable GPU ({error})") from error
    gpu = gpu_at(device.id)
    gpu.load(Kernel("merge.cu", "merge_splits<float32>"))
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion(), 1000)
    versions = f"CuPy {cupy.__version__}, driver for CUDA {major}.{minor // 10}"
    return f"{name} (sm_{gpu.hardware.capability}), {versions}"
