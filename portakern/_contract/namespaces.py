"""Find the functions that go with an array, as the array API standard spells them."""

from typing import Any

import array_api_compat
import numpy as np

from portakern._contract.dtypes import Array
from portakern._contract.shelter import import_whole

# Their functions are all there, and compilers can follow only real modules.
_COMPLETE = ("array_api_compat", "numpy", "cupy", "jax")


class Namespace:
    """Another library's functions. Asking for one that it lacks is a `TypeError`."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self.__name__ = module, name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__array_namespace_info__":
            raise AttributeError(name)
        if not hasattr(self._module, name):
            raise lacking(self.__name__, name)
        return getattr(self._module, name)


class _Mlx(Namespace):
    """MLX's arrays have no device, and its functions lack some of the keywords."""

    @property
    def bool(self) -> Any:
        return self._module.bool_

    def arange(self, *bounds: int, device: None = None) -> Array:
        # With its default of int32, larger offsets and bounds would wrap.
        return self._module.arange(*bounds, dtype=self._module.int64)

    def argsort(self, array: Array, axis: int, stable: Any) -> Array:
        # It is always stable. Its unsigned result could not be replaced with -1.
        return self._module.argsort(array, axis).astype(self._module.int64)

    def asarray(self, array: Array, device: None = None) -> Array:
        # Unless it is named, float64 becomes float32.
        return self._module.array(array, getattr(self, array.dtype.name))

    def astype(self, array: Array, dtype: Any, copy: Any = True) -> Array:
        return array.astype(dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any, device: None) -> Array:
        return self._module.zeros(shape, dtype)

    def full(self, shape: Any, value: float, dtype: Any, device: None) -> Array:
        return self._module.full(shape, value, dtype)


class _Ndonnx(Namespace):
    def take(self, array: Array, indices: Array, axis: int) -> Array:
        indices = self._module.astype(indices, self._module.int64)  # It takes no other.
        return self._module.take(array, indices, axis=axis)

    def take_along_axis(self, array: Array, indices: Array, axis: int) -> Array:
        # Its own does not broadcast the indices.
        shape = [*array.shape]
        shape[axis] = indices.shape[axis]
        indices = self._module.broadcast_to(indices, tuple(shape))
        return self._module.take_along_axis(array, indices, axis=axis)


_DIALECTS: dict[str, type[Namespace]] = {"mlx": _Mlx, "ndonnx": _Ndonnx}


def namespace_of(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        # Its first use imports all of NumPy. Other libraries' come with their adapters.
        import_whole("array_api_compat.numpy")
    try:
        module = array_api_compat.array_namespace(array)
        name = module.__name__.partition(".")[0]
    except AttributeError as error:
        raise lacking(type(array).__name__, error.name) from error
    if name in _COMPLETE:
        return module
    return _DIALECTS.get(name, Namespace)(module, name)


def lacking(library: str, feature: str | None) -> TypeError:
    return TypeError(
        f"{library} arrays cannot be used in this call: they lack {feature}, of the "
        "array API standard; convert them to NumPy arrays"
    )
