"""Find the array-API functions for an array."""

from typing import Any

import array_api_compat
import numpy as np

from portakern._contract.dtypes import Array
from portakern._contract.shelter import import_whole


def array_namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        # Its first use imports all of NumPy. Other libraries' come with their adapters.
        import_whole("array_api_compat.numpy")
    return array_api_compat.array_namespace(array)
