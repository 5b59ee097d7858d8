"""What differs under ``array.query-planning``, where arrays hold expressions."""

# mypy: allow-untyped-calls

from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat.dask.array
import dask.array as da
import numpy as np

from portakern._contract.dtypes import Array
from portakern._contract.namespaces import Namespace

# Dask decides this once, when dask.array is imported.
IS_ON = da.Array is not da.core.Array


class _Expressions(Namespace):
    """Supplies the functions that expressions lack."""

    def where(self, *arrays: Array) -> Array:
        return da.elemwise(np.where, *arrays)  # type: ignore[attr-defined]


NAMESPACE: Any = array_api_compat.dask.array
if IS_ON:
    NAMESPACE = _Expressions(NAMESPACE, "dask")


def settled(array: Array) -> Array:
    """Return an array whose name is that of its chunks, which planning may change."""
    return array.optimize() if IS_ON else array


def from_tasks(
    tasks: Mapping[Any, Any], keys: Sequence[Any], chunks: Any, meta: Array
) -> Array:
    """Make an expression of a whole graph, whose `keys` are the chunks."""
    rebuild, _ = da.empty(()).__dask_postpersist__()
    return rebuild(dict(tasks), meta, chunks, list(keys), keys[0][0])
