"""What a back-end package offers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from portakern._contract.calls import Results
from portakern._contract.dtypes import Array

Run: TypeAlias = Callable[[Any], Results]


class DeclinedError(Exception):
    """A back end cannot run here, or cannot run this call, and wrote nothing.

    The message is the reason, with the cure where there is one.
    """


class Operation(NamedTuple):
    """One operation of a back end. Preparing and running may both decline.

    `prepare` takes a form (see `fields.form_of`) and does all that the form decides.
    What it returns runs any call of that form, on any thread, and keeps no array.
    """

    prepare: Callable[[Any], Run]
    fields: str  # the names of those it honours; a call that sets another is declined


class Backend(Protocol):
    """A back-end module. Importing it must succeed even without its dependencies."""

    OPERATIONS: Mapping[str, Operation]  # by the name of the call
    DTYPES: Collection[str]  # the stored dtypes that it can tell apart

    def describe(self) -> str:
        """Say in a line what the back end runs on here, or decline."""


class Exchange(NamedTuple):
    """Functions that share host memory with a tensor library. They trust their types.

    ``view(tensor, storage, storage_offset)`` returns a NumPy array that holds the
    storage, whose `len` counts bytes. It returns None if the tensor has no data,
    overruns the storage, or has a dtype that no call takes.

    ``adopt(array)`` returns a tensor that holds a new, writable NumPy array.
    """

    view: Callable[[Array, Any, int], Array | None]
    adopt: Callable[[Array], Array]


def allocate(
    empty: Callable[[tuple[int, ...], Any], Array],
    shape: tuple[int, ...],
    dtype: Any,
    seq_major: bool,
) -> Array:
    """Make a ``(batch, heads, seq, dim)`` result, contiguous in the caller's layout."""
    if not seq_major:
        return empty(shape, dtype)
    batch, heads, seq, dim = shape
    return empty((batch, seq, heads, dim), dtype).swapaxes(1, 2)
