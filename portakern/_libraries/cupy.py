"""The adapter for CuPy arrays."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import array_api_compat.cupy
import cupy
from numpy.typing import NDArray

from portakern._contract.calls import Call, Results
from portakern._contract.dtypes import Array
from portakern._contract.gpu_memory import is_captured
from portakern._dispatch import Route
from portakern._libraries.base import FLOAT8, Library, device_footprint
from portakern._libraries.numpy import numpy_dtype
from portakern._libraries.replays import replay
from portakern._portable import quantize


def _is_aligned(array: Array) -> bool:
    """A GPU faults on an element that is not aligned to its size, in any kernel."""
    bits = array.data.ptr
    for stride in array.strides:
        bits |= stride
    return bool(bits % array.itemsize == 0)


def _as_bytes(array: Array) -> Array:
    return array[..., None].view("uint8")


def _float8_bits(xp: Any, values: Array) -> Array:
    """Round float32 to nearest, with ties to even. Nothing may round to above 448."""
    magnitudes = xp.abs(values)
    bits = magnitudes.view("int32")
    # Twenty bits of the mantissa go, and the exponent's bias falls from 127 to 7.
    normal = ((bits + (2**19 - 1) + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = xp.astype(xp.round(magnitudes * 2**9), xp.int32)
    codes = xp.where(magnitudes < 2**-6, subnormal, normal)
    return xp.astype(xp.where(xp.signbit(values), codes + 128, codes), xp.uint8)


class CupyLibrary(Library):
    has_current_device = True
    module = cupy

    def call_on_views(self, function: Any, arguments: Any, options: Any) -> Any:
        if type(arguments[0]) is tuple:  # A merge is array code.
            return None
        return replay(self.module, function, arguments, options)

    def check(self, name: str, array: Array) -> int:
        return int(array.device.id)

    def is_plain(self, array: Array) -> bool:
        return False

    def plain(self, array: Array) -> Array:
        if _is_aligned(array):
            return array
        with array.device:
            return _as_bytes(array).copy().view(array.dtype)[..., 0]

    def for_temporaries(self) -> AbstractContextManager[Any]:
        if not is_captured(cupy.cuda.get_current_stream()):
            return nullcontext()
        return cupy.cuda.using_allocator(cupy.cuda.malloc_async)  # type: ignore[no-any-return]

    def dtype(self, name: str, like: Array) -> Any:
        return numpy_dtype(name)

    def from_host(self, array: NDArray[Any], like: Array) -> Array:
        with like.device:
            return self.xp.asarray(array)

    def host_view(self, array: Array) -> None:
        return None

    def to_host(self, array: Array) -> NDArray[Any]:
        values: NDArray[Any] = array.get()
        return values

    def footprint(self, array: Array) -> NDArray[Any]:
        return device_footprint(
            array.data.ptr, array.shape, array.strides, array.itemsize
        )

    def assign(self, out: Array, result: Array) -> None:
        if not _is_aligned(out):
            out, result = _as_bytes(out), _as_bytes(result)
        out[...] = result

    def native_backend(self, array: Array) -> str:
        return "cupy"

    def quantize(self, x: Array, dtype: str) -> Results:
        with x.device:
            if dtype != FLOAT8:
                return super().quantize(x, dtype)
            # CuPy can view bytes as float8, but can neither make nor copy it.
            with self.quietly():
                store = partial(_float8_bits, self.xp)
                bits, scale = quantize.in_blocks(self.xp, x, dtype, store)
        return bits.view(numpy_dtype(dtype)), scale

    def attempt(self, route: Route, call: Call, backend: str) -> Results:
        if backend != "portable":
            self.check_reach(call.q, backend)
        return route.execute(call, backend)


LIBRARY = CupyLibrary(array_api_compat.cupy)
