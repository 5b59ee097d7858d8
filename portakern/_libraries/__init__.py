"""One adapter per array library, found by the type of an array."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import array_api_compat
import numpy as np

from portakern._contract.dtypes import Array
from portakern._contract.namespaces import namespace_of
from portakern._contract.shelter import import_whole
from portakern._libraries.base import (
    Library,
    RecordingLibrary,
    is_compiling,
    loaded_torch,
)
from portakern._libraries.mlx import MlxLibrary
from portakern._libraries.numpy import LIBRARY as NUMPY
from portakern._libraries.numpy import NumpyLibrary

__all__ = [
    "NUMPY",
    "Library",
    "find_library",
    "is_symbolic",
    "library_of",
    "not_an_array",
]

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
# The name of a namespace -> what makes an adapter of it, if not `Library`.
_RECORDING: dict[str, Callable[[Any], Library]] = {
    "mlx": MlxLibrary,
    "ndonnx": partial(RecordingLibrary, read=methodcaller("unwrap_numpy")),
}

BY_TYPE: dict[type, Library] = {}


class _SparseLibrary(NumpyLibrary):
    def check(self, name: str, array: Array) -> str:
        raise TypeError(
            f"{name} must be a dense array, got a sparse one, whose library lacks "
            f"arange, argsort and take_along_axis; pass {name}.todense()"
        )


def library_of(name: str, array: Array) -> Library:
    """Return the adapter for the argument `name`, which must be an array."""
    library = find_library(array)
    if library is None:
        raise not_an_array(name, type(array))
    return library


def not_an_array(name: str, kind: type) -> TypeError:
    cure = ""
    if hasattr(kind, "toarray"):  # numpy.asarray would wrap it, and not convert it.
        cure = f", which is sparse; pass {name}.toarray()"
    elif hasattr(kind, "__array__"):
        cure = ", which has no __array_namespace__; convert it with numpy.asarray"
    elif hasattr(kind, "__len__"):
        cure = "; convert it with numpy.asarray"
    return TypeError(f"{name} must be an array, got {kind.__name__}{cure}")


def is_symbolic(size: Any, may_guard: bool = False) -> bool:
    """Say whether a compiler keeps a size open, so that it must not be compared.

    With `may_guard`, ``torch.compile`` may compare it: that check is then made again
    at each call. An exported program would instead have to declare the bound.
    """
    if not isinstance(size, int):
        return not isinstance(size, np.integer)
    if not is_compiling():
        return False
    # To code that it compiles, PyTorch shows symbols as ints.
    import torch
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if may_guard and not torch.compiler.is_exporting():
        return False
    return not has_static_value(size)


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
    torch = loaded_torch()
    if torch is not None and isinstance(value, torch.Tensor):
        # torch.compile can follow an import statement, but no other way to import.
        if not is_compiling():
            import_whole(f"{__name__}.torch.adapter")
        from portakern._libraries.torch.adapter import LIBRARY

        return LIBRARY
    if not array_api_compat.is_array_api_obj(value):
        return None
    if array_api_compat.is_pydata_sparse_array(value) and not _densifies(value):
        return _SparseLibrary(np)
    for base in type(value).__mro__:
        adapter = _ADAPTERS.get(base.__module__.partition(".")[0])
        # NumPy's mix-in of operators does not make a class convertible.
        if adapter is not None and (adapter != "numpy" or hasattr(value, "__array__")):
            library: Library = import_whole(f"{__name__}.{adapter}").LIBRARY
            return library
    xp = namespace_of(value)
    return _RECORDING.get(xp.__name__, Library)(xp)


def _densifies(sparse: Array) -> bool:
    """Say whether the user has told pydata/sparse to convert its arrays unasked."""
    try:
        np.asarray(sparse)
    except RuntimeError:
        return False
    return True
