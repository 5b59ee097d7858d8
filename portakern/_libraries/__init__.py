"""One adapter per array library, found by the type of an array."""

import sys

import array_api_compat

from portakern._contract.dtypes import Array
from portakern._contract.shelter import import_whole
from portakern._libraries.base import Library
from portakern._libraries.numpy import LIBRARY as NUMPY

__all__ = ["NUMPY", "Library", "find_library", "library_of"]

# The package that defines an array's class -> the module that holds its LIBRARY.
# An adapter is imported only once its arrays turn up, so the caller has already
# paid for importing the library.
_ADAPTERS = {
    "numpy": "numpy",
    "cupy": "cupy",
    "jax": "jax.adapter",
    "jaxlib": "jax.adapter",
    "dask": "dask.adapter",
}

BY_TYPE: dict[type, Library] = {}


def library_of(name: str, array: Array) -> Library:
    """Return the adapter for the argument `name`, which must be an array."""
    library = find_library(array)
    if library is None:
        raise TypeError(
            f"{name} must be an array, got {type(array).__name__}; "
            "convert it with numpy.asarray"
        )
    return library


def find_library(value: object) -> Library | None:
    """Return the adapter for a value, or None if it is not an array."""
    kind = type(value)
    if kind in BY_TYPE:
        return BY_TYPE[kind]
    if kind in (list, tuple, int):
        return None
    library = _adapt(value)
    return None if library is None else BY_TYPE.setdefault(kind, library)


def _adapt(value: object) -> Library | None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        # torch.compile can follow an import statement, but no other way to import.
        if not torch.compiler.is_compiling():
            import_whole(f"{__name__}.torch.adapter")
        from portakern._libraries.torch.adapter import LIBRARY

        return LIBRARY
    if not array_api_compat.is_array_api_obj(value):
        return None
    for base in type(value).__mro__:
        adapter = _ADAPTERS.get(base.__module__.partition(".")[0])
        if adapter is not None:
            library: Library = import_whole(f"{__name__}.{adapter}").LIBRARY
            return library
    return Library(array_api_compat.array_namespace(value))
