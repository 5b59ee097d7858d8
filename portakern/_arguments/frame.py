"""Check array arguments, and move them into and out of the canonical layout."""

from functools import partial
from operator import itemgetter
from typing import Any, Literal, TypeAlias

import numpy as np

from portakern._arguments.batch_rows import with_batch_rows
from portakern._arguments.casts import in_dtype
from portakern._arguments.limits import check_axes, check_call, check_product
from portakern._arguments.placement import as_index, place
from portakern._contract.calls import Call
from portakern._contract.dtypes import FLOATS, INTEGERS, acc_dtype
from portakern._dispatch import MODULES
from portakern._libraries import NUMPY, not_an_array
from portakern._libraries.batching import prepare_batched
from portakern._libraries.numpy import as_numpy
from portakern._plans.tape import Operand, Plan, apply, type_name

Layout: TypeAlias = Literal["bhsd", "bshd"]
_LAYOUTS = {
    "bhsd": ("(*batch, heads, seq, dim)", "bshd"),
    "bshd": ("(*batch, seq, heads, dim)", "bhsd"),
}


class Frame:
    """The library, device, layout and batch axes that a call's first array sets.

    Arrays leave a frame as ``(*batch, heads, seq, dim)`` with at least one batch
    axis, whatever the caller's layout and rank.
    """

    def __init__(self, name: str, array: Any, layout: str, min_rank: int = 2) -> None:
        if layout not in ("bhsd", "bshd"):
            raise ValueError(f"layout must be 'bhsd' or 'bshd', got {layout!r}")
        self.given = array = _floats(name, _array(name, array))
        self.name, self.library, self.tape = name, array.library, array.tape
        self.dtype, self.acc_dtype = array.dtype, acc_dtype(array)
        self.rank: int = array.ndim
        axes, other = _LAYOUTS[layout]
        if self.rank < min_rank:
            raise ValueError(f"{name} must have shape {axes}, got {array.shape}")
        self._hint = f"; shapes were read as {axes}: did you mean layout={other!r}?"
        self.batch: tuple[int, ...] = array.shape[:-3]
        self.layout = layout
        self.seq_major = layout == "bshd" and self.rank > 2
        self._absent = max(4 - self.rank, 0)  # the batch axis, and even the head axis
        self.lead = self.enter(array)
        check_axes(name, self.lead.shape)
        check_product(name, "elements", *array.shape)
        argument = self.tape.arguments[name]
        if self.library.has_current_device:
            self.tape.around.append(partial(_on_device, argument.index))
        if argument.autocast:
            self.tape.around.append(self.library.outside_autocast)

    def layout_hint(self, cures: bool = True) -> str:
        """Suggest the other layout, if exchanging heads and tokens `cures` a fault."""
        return self._hint if self.rank > 2 and cures else ""

    def main(self, name: str, value: Any) -> Operand:
        """Check another float array of the first one's rank and batch axes."""
        return self.alike(name, _floats(name, self.sibling(name, value)))

    def alike(self, name: str, array: Operand) -> Operand:
        """Do that for a `sibling` of any dtype."""
        if array.ndim != self.rank or array.shape[:-3] != self.batch:
            raise ValueError(
                f"{name} must have {self.rank} axes and the batch axes {self.batch}, "
                f"as {self.name} has (they do not broadcast), got shape {array.shape}"
            )
        array = self.enter(array)
        check_axes(name, array.shape)
        return array

    def sibling(self, name: str, value: Any) -> Operand:
        """Check that an array is of the first one's library and device."""
        array, device = _array(name, value), self.given.device
        if array.library is not self.library:
            raise TypeError(
                f"{name} must be a {self.library.name} array, as {self.name} is, "
                f"got a {array.library.name} array"
            )
        if not (device is None or array.device is None or array.device == device):
            raise TypeError(
                f"{name} must be on {device}, as {self.name} is, got {array.device}"
            )
        return array

    def small(self, name: str, value: Any) -> Operand:
        """Check an argument that may also be a list or a NumPy array: see `place`."""
        if isinstance(value, Operand):
            return value if value.library is NUMPY else self.sibling(name, value)
        dtype, made = as_numpy(name, value).dtype.name, self.tape.step(np.array, value)
        return self.given.like(made, shape=(), dtype=dtype, library=NUMPY)

    def floats(self, name: str, value: Any) -> Operand:
        array = self.small(name, value)
        if array.kind is list and array.dtype in INTEGERS:
            return array.then(np.asarray, np.float64, dtype="float64")
        return _floats(name, array)

    def integers(self, name: str, value: Any) -> Operand:
        array = self.small(name, value)
        if array.kind is list and 0 in array.shape:
            return array.then(np.asarray, np.int64, dtype="int64")
        if array.dtype not in INTEGERS:
            raise TypeError(f"{name} must hold integers, got {array.dtype}; cast it")
        return array

    def place(self, array: Operand, addend: str = "") -> Operand:
        """Put a small argument on the call's device. `addend` names a mask or bias."""
        library = self.library
        if array.library is library or library.takes_host_arguments:
            return array
        return array.then(place, library, self.given, addend, library=library)

    def place_indices(self, array: Operand) -> Operand:
        if array.dtype not in ("int32", "int64"):
            array = array.then(as_index, array.library, dtype="int64")
        return self.place(array)

    def summable(self, array: Operand) -> Operand:
        """Place a float argument and give it the accumulation dtype."""
        return in_dtype(self.place(array), self.acc_dtype)

    def enter(self, array: Operand) -> Operand:
        # The swap comes last, where XLA can cancel it against the JAX adapter's.
        array = self.add_axes(array)
        return array.swap(-3, -2) if self.seq_major else array

    def leave(self, array: Operand) -> Operand:
        return self.drop_axes(array.swap(-3, -2) if self.seq_major else array)

    def add_axes(self, array: Operand) -> Operand:
        """Supply the batch axis and head axis that the caller left out."""
        return array.expand(self._absent)

    def drop_axes(self, array: Operand) -> Operand:
        return array.squeeze(self._absent)

    def caller_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Say what a canonical shape is in the caller's layout."""
        if self.seq_major:
            shape = (*shape[:-3], shape[-2], shape[-3], shape[-1])
        return shape[-self.rank :]

    def per_query(self, name: str, value: Any) -> Operand:
        """Check a float argument with one value per head and query, such as lse."""
        array, expected = self.floats(name, value), self.lead.shape[-self.rank : -1]
        if array.shape != expected:
            raise ValueError(
                f"{name} must have shape {expected}, which is (*batch, q_heads, q_len) "
                f"in either layout, got {array.shape}"
            )
        return self.add_axes(self.summable(array))

    def per_batch(self, name: str, array: Operand, *tail: int) -> Operand:
        """Check that an array broadcasts to ``(*batch, *tail)``: at that rank, or 0."""
        expected = (*self.batch, *tail)
        if array.ndim and not broadcasts(array.shape, expected):
            raise ValueError(
                f"{name} must have shape {expected}, where axes of size 1 broadcast, "
                f"got {array.shape}"
            )
        return array.expand(self.lead.ndim - 3 + len(tail) - array.ndim)

    def for_all_batches(self, array: Operand) -> Operand:
        return array.expand(self.lead.ndim - 3)

    def run(self, call: Call, backend: Any, count: int) -> list[Operand]:
        """Add the step that computes a call, and stand in for its first results."""
        if backend is not None and not isinstance(backend, str):
            raise TypeError(f"backend must be a name or None, got {type_name(backend)}")
        if backend is not None and backend not in MODULES:
            raise ValueError(f"backend must be one of {list(MODULES)}, got {backend!r}")
        run = prepare_batched(self.library, len(self.batch), backend)
        check_call(call, self.library, backend, count)
        results = apply(run, with_batch_rows(call, self.library))
        return [
            self.lead.like(apply(itemgetter(i), results), shape=(*shape,), dtype=dtype)
            for i, (shape, dtype, _) in enumerate(call.results[:count])
        ]


def _on_device(lead: int, plan: Plan, *values: Any) -> Any:
    with values[lead].device:
        return plan(*values)


def _array(name: str, value: Any) -> Operand:
    if not isinstance(value, Operand) or value.kind is list:
        raise not_an_array(name, list if isinstance(value, Operand) else type(value))
    return value


def _floats(name: str, array: Operand) -> Operand:
    if array.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype}; "
            "cast it to float32"
        )
    return array


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape, target, strict=False)
    return len(shape) == len(target) and all(one_of(n, 1, size) for n, size in pairs)


def one_of(size: Any, *choices: Any) -> bool:
    """Stand in for ``in``, to which torch.compile's symbols equal no plain int."""
    return any(size == choice for choice in choices)
