"""Remember the part of a plan that a form leaves open, such as ``kv_len``."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from portakern._contract.calls import KeyedCall
from portakern._contract.key_range import band_of

Plan = TypeVar("Plan")

MOST_PLANS = 32  # for each form


def memoise(
    form: KeyedCall, plan: Callable[..., Plan], *attributes: str
) -> Callable[[KeyedCall], Plan]:
    """Return a function of a call that gives ``plan(band, *its attributes)``.

    `plan` never sees the call, so it cannot depend on what the key leaves out. The
    band can depend on any number of the scoring, so the key holds them all.
    """
    # This shape decides kv_len, and takes less time to read than that property.
    shape = "kv.k.shape" if form.kv.block_table is None else "kv.block_table.shape"
    numbers = [f"scoring.{name}" for name in _open_numbers(form.scoring)]
    key_of = attrgetter(*attributes, shape, *numbers)
    plans: dict[tuple[Any, ...], Plan] = {}

    def find(call: KeyedCall) -> Plan:
        key = key_of(call)
        found = plans.get(key)
        if found is None:
            if len(plans) >= MOST_PLANS:
                plans.clear()  # One step, so threads need no lock.
            found = plans[key] = plan(band_of(call), *key[: len(attributes)])
        return found

    return find


def _open_numbers(record: Any) -> Iterator[str]:
    """Yield the dotted names of the numbers that a form leaves to its calls."""
    for name, value in record._asdict().items():
        if value is ...:
            yield name
        elif hasattr(value, "_asdict"):
            yield from (f"{name}.{inner}" for inner in _open_numbers(value))
