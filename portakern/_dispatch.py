"""Choose the back end for a call, and fall back when it declines."""

import sys
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from types import FrameType
from typing import cast

from portakern._contract.backend import Backend, DeclinedError, Operation, Run
from portakern._contract.calls import Call, Results
from portakern._contract.fields import Spec, form_of, options_set
from portakern._contract.shelter import import_whole

MODULES = {
    "numba": "portakern_numba",
    "cupy": "portakern_cupy",
    "nki": "portakern_nki",
    "portable": "portakern._portable",
}

# A backward pass reaches us through its framework.
_NOT_USERS = ("portakern.", "torch.", "jax.")
_reported: set[str] = set()


class BackendError(RuntimeError):
    """The back end named in ``backend=`` cannot run the call. Says why."""


class FallbackWarning(UserWarning):
    """The portable back end ran in place of a native one. Given once per reason."""


def available_backends() -> list[str]:
    """Return the names of the back ends that can run here.

    ``python -m portakern`` says why the others cannot.

    Examples
    --------
    >>> {"numba", "portable"} <= set(pk.available_backends())
    True
    """
    names = []
    for name in MODULES:
        try:
            load(name).describe()
        except DeclinedError:
            continue
        names.append(name)
    return names


@cache
def load(name: str) -> Backend:
    """Import a back end on first use, or decline."""
    try:
        return cast(Backend, import_whole(MODULES[name]))
    except (DeclinedError, MemoryError):
        raise
    except Exception as error:  # A changed or broken dependency may raise anything.
        raise DeclinedError(
            f"it cannot be imported ({type(error).__name__}: {error}); "
            "reinstall portakern and its dependencies"
        ) from error


def supports(name: str, operation: str, field: str) -> bool:
    """Say whether a back end takes a field that a call could do without."""
    try:
        return field in load(name).OPERATIONS[operation].fields.split()
    except (DeclinedError, KeyError):
        return False  # Running the call says why.


def find_operation(name: str, form: Call) -> Operation:
    """Decline a call that a back end would misread, or whose option it would ignore."""
    backend = load(name)
    if form.name not in backend.OPERATIONS:
        raise DeclinedError(f"it has no kernel for {form.name.replace('_', ' ')}")
    operation = backend.OPERATIONS[form.name]
    for field, value in options_set(form).items():
        if field not in operation.fields.split():
            raise DeclinedError(f"it does not support {field}")
        if isinstance(value, Spec) and value.dtype not in backend.DTYPES:
            raise DeclinedError(f"it does not support {field} in {value.dtype}")
    return operation


@lru_cache(maxsize=256)
def prepare(name: str, form: Call) -> Run:
    return find_operation(name, form).prepare(form)


class Route:
    """Takes calls of one form to a back end, which prepares when the first arrives."""

    def __init__(self, requested: str | None) -> None:
        self.requested = requested
        self._prepared: dict[str, Run] = {}

    def execute(self, call: Call, name: str) -> Results:
        """Run a call on one back end, whose own kind of array it must hold."""
        if (run := self._prepared.get(name)) is None:
            if name != "portable" and call.is_empty:
                load(name).describe()
                return self.execute(call, "portable")
            run = self._prepared[name] = prepare(name, form_of(call))
        return run(call)

    def dispatch(
        self,
        call: Call,
        native: str = "numba",
        attempt: Callable[["Route", Call, str], Results] | None = None,
    ) -> Results:
        """Attempt the requested back end, or else the native and the portable one."""
        name = self.requested or native
        try:
            if attempt is None and name in self._prepared:
                return self._prepared[name](call)
            return (attempt or Route.execute)(self, call, name)
        except DeclinedError as reason:
            message = f"the {name} back end cannot run {call.name}: {reason}"
            if self.requested:
                raise BackendError(message) from reason.__cause__
        warn_once(message)
        return (attempt or Route.execute)(self, call, "portable")


def warn_once(reason: str) -> None:
    """Say why the portable back end runs, unless that has been said."""
    if reason not in _reported:
        text = f"{reason}. Using the slower portable back end."
        warnings.warn(text, FallbackWarning, stacklevel=_caller_level())
        _reported.add(reason)


def _caller_level() -> int:
    """Find the stack level of the user's code, so that a warning points there."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_USERS):
        level, frame = level + 1, frame.f_back
    return level
