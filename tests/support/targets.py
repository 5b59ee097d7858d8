"""A target is one back end on one kind of array. The shared suite runs on each."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

DTYPES = ("float32", "float64", "float16", "bfloat16")
OPERATIONS = (
    "rope",
    "attention",
    "attention_backward",
    "attention_weights",
    "lightning_indexer",
    "sparse_attention",
    "sparse_attention_backward",
)

NAMES = ["numba", "portable", "strict", "strict-device"]
FRAMEWORKS = ["torch", "torch-generic", "jax"]

_DLPACK_CPU, _DLPACK_OTHER = 1, 12


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # Named in every call, so it runs or raises: nothing falls back.
    put: Callable  # From NumPy, keeping strides where it can. It may copy.
    get: Callable  # Back to NumPy.
    dtypes: tuple[str, ...] = DTYPES
    operations: tuple[str, ...] = OPERATIONS
    eight_bits: tuple[str, ...] = ("int8", "float8_e4m3fn")
    float32_tolerance: float = 1e-5
    lacks: tuple[str, ...] = ()  # options that it declines
    slow: bool = False  # Fewer examples, and none of the largest cases.

    @property
    def in_host_memory(self):
        return self.backend != "cupy" and self.name != "strict-device"

    def run(self, function, *arguments, **options):
        """Make a public call with NumPy arrays in and out."""
        mains = arguments[:1] if function.__name__ == "rope" else arguments[:2]
        self.require(function, *(x.dtype.name for x in mains))
        if lacked := [name for name in self.lacks if _is_set(options.get(name))]:
            pytest.skip(f"{self.name} has no {lacked[0]}")
        arguments = self.put_all(arguments)
        options = {name: self.put_all(value) for name, value in options.items()}
        if function.__name__ != "attention_weights":  # It is always array code.
            options["backend"] = self.backend
        results = function(*arguments, **options)
        if isinstance(results, tuple):
            return tuple(self.fetch(x, like=arguments[0]) for x in results)
        return self.fetch(results, like=arguments[0])

    def put_all(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.put_all, value))
        return self.put(value) if type(value) is np.ndarray else value

    def fetch(self, result, like):
        assert type(result) is type(self.put(np.zeros(1, np.float32)))
        assert result.device == like.device
        return self.get(result)

    def require(self, function, *dtypes):
        """Skip what the target is known not to have."""
        if function.__name__.removeprefix("qk_norm_") not in self.operations:
            pytest.skip(f"{self.name} has no {function.__name__}")
        if not set(dtypes) <= {*self.dtypes, *self.eight_bits}:
            pytest.skip(f"{self.name} has only {', '.join(self.dtypes)}")

    def require_speed(self):
        if self.slow:
            pytest.skip(f"too large for {self.name}")


def _is_set(option):
    return isinstance(option, np.ndarray) or bool(option)


@contextmanager
def open_target(name):
    if name.startswith("strict"):
        with _strict(name) as target:
            yield target
    elif name.startswith("torch"):
        yield _torch(name)
    elif name == "jax":
        yield _jax()
    else:
        yield Target(name, name, put=np.asarray, get=np.asarray)


@contextmanager
def _strict(name):
    import array_api_strict as xp

    host = xp.Device("CPU_DEVICE")
    device = host if name == "strict" else xp.Device("device1")

    def put(array):
        # The standard has no half types. Small arguments may stay in NumPy.
        if array.dtype.name in ("float16", "bfloat16"):
            return array
        return xp.asarray(array, device=device)

    def get(array):
        return np.from_dlpack(xp.asarray(array, copy=True).to_device(host))

    # Like a real device, the second one must not let the library read its memory.
    def dlpack_device(array):
        return (_DLPACK_CPU if array.device == host else _DLPACK_OTHER), 0

    with mock.patch.object(type(xp.asarray(0)), "__dlpack_device__", dlpack_device):
        dtypes = "float32", "float64"
        yield Target(
            name, "portable", put, get, dtypes, eight_bits=("int8",), slow=True
        )


def _torch(name):
    """The generic target takes the route of devices with no kernels, such as MPS."""
    backend = "numba" if name == "torch" else "portable"
    return Target(name, backend, to_torch, from_torch, slow=True)


def to_torch(array):
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return to_torch(array.view(np.int8)).view(torch.float8_e4m3fn)
    flags = array.flags
    if min(array.strides, default=0) < 0 or not (flags.aligned and flags.writeable):
        array = array.copy()
    return torch.from_numpy(array)


def from_torch(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return from_torch(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    if tensor.dtype == torch.float8_e4m3fn:
        return from_torch(tensor.view(torch.int8)).view(ml_dtypes.float8_e4m3fn)
    return tensor.detach().numpy()


def _jax():
    import jax.numpy as jnp

    dtypes = ("float32", "float16", "bfloat16")
    return Target("jax", "numba", jnp.asarray, np.asarray, dtypes, slow=True)
