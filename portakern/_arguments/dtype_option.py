"""Check a ``dtype=`` argument, which is a name or any library's dtype."""

from collections.abc import Collection
from typing import Any

import numpy as np

from portakern._contract.dtypes import Array, dtype_name
from portakern._libraries import Library


def dtype_option(dtype: Any, choices: Collection[str]) -> str:
    name = dtype if type(dtype) is str and dtype in choices else _name(dtype)
    if name not in choices:
        raise TypeError(f"dtype must be one of {list(choices)}, got {dtype!r}")
    return name


def check_available(name: str, library: Library, like: Array) -> None:
    if library.dtype(name, like) is None:
        device = library.device(like)
        place = "" if device is None else f" on {device}"
        raise TypeError(f"dtype must be one that {library.name} has{place}, got {name}")


def _name(dtype: Any) -> str:
    if isinstance(dtype, (str, type, np.dtype)):
        try:
            return dtype_name(np.empty(0, dtype))
        except TypeError:
            pass
    return str(dtype).rpartition(".")[2]  # as in "torch.bfloat16"
